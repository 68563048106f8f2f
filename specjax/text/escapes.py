"""Keeps the special tokens that are spelled in messages from becoming tokens.

While the template runs, a word stands in for each character that could begin one, even with the
template's help. The text between the template's own special tokens then gets these back.
"""

import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any

import tokenizers

from specjax.text.tokenizer import Tokenizer

_STEM = f"q{secrets.token_hex(4)}q"
_WORD = re.compile(rf"{_STEM}(\d{{1,5}})q", re.IGNORECASE)


def hide_in_prompt(tokenizer: Tokenizer, prompt: Any) -> Any:
    """A text or messages. In the model's own turns, its marks of thoughts and calls stay."""
    if isinstance(prompt, str):
        return hide(tokenizer, prompt)
    hidden = hide(tokenizer, prompt)
    for turn, copy in zip(prompt, hidden, strict=True):
        is_own = isinstance(turn, Mapping) and turn.get("role") == "assistant"
        if is_own and isinstance(turn.get("content"), str):
            copy["content"] = _beginnings(tokenizer, keeps_marks=True).sub(_word, turn["content"])
    return hidden


def hide(tokenizer: Tokenizer, value: Any) -> Any:
    if isinstance(value, str | bytes | set):
        return _beginnings(tokenizer, keeps_marks=False).sub(_word, str(value))
    if isinstance(value, Mapping):
        return {hide(tokenizer, key): hide(tokenizer, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide(tokenizer, item) for item in value]
    return value


def tokenize(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """The ids of a text in which characters are hidden."""
    restored, special = _WORD.sub(_character, text), _special(tokenizer)
    whole = tokenizer.tokenize(restored, add_special_tokens=add_special_tokens)
    if special.findall(restored) == special.findall(text):
        return whole
    ids = whole[:1] if tokenizer.tokenize("", add_special_tokens=add_special_tokens) else []
    for index, piece in enumerate(special.split(text)):
        plain = _plain(tokenizer).encode(_WORD.sub(_character, piece), add_special_tokens=False)
        ids += tokenizer.tokenize(piece) if index % 2 else plain.ids
    return ids


def _word(found: re.Match[str]) -> str:
    return found["mark"] or f"{_STEM}{ord(found[0])}q"


def _character(found: re.Match[str]) -> str:
    return chr(int(found[1]))


def _any_of(texts: Any) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


@functools.lru_cache(maxsize=4)
def _special(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile(f"({_any_of(tokenizer.special_tokens)})")


@functools.lru_cache(maxsize=8)
def _beginnings(tokenizer: Tokenizer, *, keeps_marks: bool) -> re.Pattern[str]:
    """A token's first character, before its second or before what a template may cut out."""
    special = tokenizer.special_tokens
    kept = _any_of(text for text, shown in special.items() if shown and keeps_marks)
    firsts, pairs = (_any_of({text[:size] for text in special}) for size in (1, 2))
    cut = rf"\s*+(?:\Z|{kept}|</?think>)"
    return re.compile(f"(?P<mark>{kept})|(?={pairs})(?s:.)|(?:{firsts})(?={cut})")


@functools.lru_cache(maxsize=4)
def _plain(tokenizer: Tokenizer) -> Any:
    pipeline = tokenizers.Tokenizer.from_str(tokenizer.pipeline("split_special_tokens").to_str())
    pipeline.encode_special_tokens = True
    pipeline.no_padding()
    pipeline.no_truncation()
    return pipeline
