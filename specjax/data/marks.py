"""The delimiters that a chat template puts around turns, found by rendering a dummy chat."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.data.reasoning import CHANNEL, THINK, Reasoning
from specjax.text import TemplateRefusal, Tokenizer

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
ASKED, ANSWERED = "SpecjaxAsked", "SpecjaxAnswered"


class Marks(NamedTuple):
    handover: str = ""
    """The text between a user's message and the reply, in every turn."""
    cue: str = ""
    """The text that only a generation prompt adds to `handover`, such as an empty think block."""
    end_of_turn: str = ""
    """The tag that closes a reply, if one does."""
    start: str = ""
    """The BOS, if a chat begins with one."""
    opening: str = ""
    """The text that opens a chat, after the BOS."""
    reasoning: Reasoning = THINK


def find_marks(tokenizer: Tokenizer, template_kwargs: Mapping[str, Any]) -> Marks:
    if not tokenizer.has_template(template_kwargs):
        if template_kwargs:
            tokenizer.render(ASKED, template_kwargs)  # It raises, with the reason.
        return Marks()
    arguments = tuple(template_kwargs.items())
    try:
        hash(arguments)
    except TypeError:
        return _find.__wrapped__(tokenizer, arguments)
    return _find(tokenizer, arguments)


def turn_ends(tokenizer: Tokenizer, template_kwargs: Mapping[str, Any]) -> set[int]:
    """The token with which the template closes a reply, if it has one."""
    try:
        tag = find_marks(tokenizer, template_kwargs).end_of_turn
    except TemplateRefusal:  # It may still take a chat of the user's own.
        return set()
    return tokenizer.added_ids([tag] if tag else [])


@functools.lru_cache(maxsize=4)
def _find(tokenizer: Tokenizer, arguments: tuple[tuple[str, Any], ...]) -> Marks:
    asked, kwargs = [{"role": "user", "content": ASKED}], dict(arguments)
    try:
        prompt = tokenizer.render(asked, kwargs)
    except TemplateRefusal:
        # Some templates insist on a system turn. If that is not it, no row can pass.
        asked.insert(0, {"role": "system", "content": "."})
        prompt = tokenizer.render(asked, kwargs)
    try:
        chat = [*asked, {"role": "assistant", "content": ANSWERED}, asked[-1]]
        history = tokenizer.render(chat, kwargs)
    except TemplateRefusal:  # It takes single questions only.
        history = prompt
    before, _, after = prompt.partition(ASKED)
    between, _, closing = history.partition(ASKED)[2].partition(ANSWERED)
    same = sum(itertools.takewhile(bool, map(str.__eq__, after, between)))
    reasoning = CHANNEL if "<|turn>" in prompt else THINK
    handover = after[:same].partition(reasoning.opening)[0]
    handover = handover if handover.strip() else ""
    end_of_turn = tag[0] if (tag := TAG.match(closing.lstrip())) else ""
    # Some models open every turn with the token that they call BOS.
    bos = tokenizer.bos
    start = bos if before.startswith(bos) and bos not in handover else ""
    before = before.removeprefix(start).lstrip()
    opening = tag[0] if (tag := TAG.match(before)) else before.strip()
    return Marks(handover, after.removeprefix(handover), end_of_turn, start, opening, reasoning)
