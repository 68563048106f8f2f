"""Parts a reply into its reasoning, its content and its tool calls, while it is written."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from specjax.data.reasoning import CHANNEL, THINK, Reasoning
from specjax.server.calls import OPENINGS, ToolCall, Tools, parse_calls

_MARKS = THINK, CHANNEL
_BARE = re.compile(r"\s*+\[?\s*+(\{|\Z)")  # Some models mark their calls with nothing.


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class MessageReader:
    """The parts do not depend on how the text falls into pieces. Calls come with the last.

    `prompt` is the prompt's end, which may have opened the reasoning. With None there is none.
    """

    def __init__(self, prompt: str | None, tools: Tools, strict: Collection[str] = ()) -> None:
        self._tools, self._strict, self._held = tools, strict, ""
        self._thinking: Reasoning | None = next(
            (m for m in _MARKS if m.is_open(prompt or "")), None
        )
        self._may_think = prompt is not None and not self._thinking
        self._trims = bool(self._thinking)  # the white space with which a part begins
        self._has_content = self._is_calling = False

    def read(self, piece: str, *, is_last: bool) -> Delta:
        self._held += piece
        if self._may_think:
            start = self._held.lstrip()
            if marks := next((m for m in _MARKS if start.startswith(m.opening)), None):
                self._thinking, self._held, self._trims = marks, start[len(marks.opening) :], True
            elif not is_last and any(marks.opening.startswith(start) for marks in _MARKS):
                return Delta("", "", [])
            self._may_think = False
        reasoning = ""
        if self._thinking:
            reasoning, has_closed = self._until([self._thinking.closing], is_last)
            if not has_closed:
                return Delta(reasoning, "", [])
            self._held = self._held.lstrip().removeprefix(self._thinking.closing)
            self._thinking, self._trims = None, True
        return Delta(reasoning, *self._answer(is_last))

    def _answer(self, is_last: bool) -> tuple[str, list[ToolCall]]:
        content = ""
        if self._tools and not self._has_content and (bare := _BARE.match(self._held)):
            if not (bare[1] or is_last):
                return "", []
            self._is_calling = True
        if not self._is_calling:
            content, self._is_calling = self._until(OPENINGS if self._tools else (), is_last)
            self._has_content |= bool(content)
        if not (self._is_calling and is_last):
            return content, []
        held = self._held.lstrip() if self._trims else self._held
        rest, calls = parse_calls(held, self._tools, self._strict)
        return content + (
            "\n" + rest.lstrip() if calls and rest and self._has_content else rest
        ), calls

    def _until(self, marks: Sequence[str], is_last: bool) -> tuple[str, bool]:
        """Take the text that surely precedes any mark and the space before it. True at a mark."""
        text = self._held.lstrip() if self._trims else self._held
        places = [place for mark in marks if (place := text.find(mark)) >= 0]
        end = min(places, default=len(text))
        if marks and not (places or is_last):
            tails = range(max(len(text) - max(map(len, marks)), 0), len(text) + 1)
            end = next(at for at in tails if any(mark.startswith(text[at:]) for mark in marks))
        if places or (marks and not is_last):
            end = len(text[:end].rstrip())
        self._held, self._trims = text[end:], self._trims and not end
        return text[:end], bool(places)
