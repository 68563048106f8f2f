"""Tokenization, chat templates and incremental detokenization."""

from specjax.text.stream import TextStream
from specjax.text.tokenizer import Prompt, TemplateRefusal, Tokenizer

__all__ = ["Prompt", "TemplateRefusal", "TextStream", "Tokenizer"]
