"""Between text and tokens."""

from specjax.text.stream import TextStream
from specjax.text.tokenizer import Prompt, Tokenizer

__all__ = ["Prompt", "TextStream", "Tokenizer"]
