"""The tags around reasoning. Data may use any model's tags, and replies get the target's."""

import re
from typing import NamedTuple

from specjax.data.tally import BadRow


class Reasoning(NamedTuple):
    """`gap` precedes the answer. With a `switch`, the model thinks only if its prompt holds it."""

    opening: str
    closing: str
    gap: str
    switch: str = ""

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_off(self, prompt: str) -> bool:
        empty = rf"{re.escape(self.opening)}\s*{re.escape(self.closing)}\s*$"
        return self.switch not in prompt or bool(re.search(empty, prompt))

    def continuation(self, prompt: str, thought: str, answer: str) -> tuple[str, BadRow | None]:
        """Format the reply to a prompt, which may have opened the reasoning or turned it off."""
        if self.is_off(prompt):
            loss = BadRow("has reasoning", "which is left out because thinking is off.")
            return answer, loss if thought else None
        rest = f"{thought}\n{self.closing}{self.gap}{answer}"
        if self.is_open(prompt):
            return rest, None
        return f"{self.opening}\n{rest}" if thought else answer, None


THINK = Reasoning("<think>", "</think>", "\n\n")
CHANNEL = Reasoning("<|channel>thought", "<channel|>", "", switch="<|think|>")  # Gemma 4's


def split_thought(text: str) -> tuple[str, str]:
    """The block of reasoning that opens a reply, which may be unclosed, and what follows it."""
    if (marks := _opened_by(text)) is None:
        return "", text
    thought, _, answer = text.lstrip().removeprefix(marks.opening).partition(marks.closing)
    return thought.strip(), answer.lstrip("\n")


def is_unfinished(text: str) -> bool:
    return (marks := _opened_by(text)) is not None and marks.closing not in text


def _opened_by(text: str) -> Reasoning | None:
    return next((m for m in (THINK, CHANNEL) if text.lstrip().startswith(m.opening)), None)
