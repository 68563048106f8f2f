"""The one exception that a user's mistake raises, and the phrases that its messages share."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any


class SpecjaxError(ValueError):
    """A mistake in the input. The message names the cause and the remedy."""


class NotFiniteError(SpecjaxError):
    """The target gave logits from which no token can be chosen. `reply` is what came until then."""

    def __init__(self, reply: Any = None) -> None:
        self.reply = reply
        super().__init__(
            "The target's logits are not finite, so it has no text to give. Its weights are "
            "probably damaged or have diverged: download it again, or use an earlier checkpoint."
        )


def first_line(error: Exception) -> str:
    """Of another library's error, to quote as a cause."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def cause_of(error: Exception) -> str | None:
    """One line on a mistake or on a want of disk or memory. None for a fault in specjax itself."""
    if isinstance(error, SpecjaxError):
        return str(error)
    if isinstance(error, OSError):
        subject = error.filename or "Reading or writing"
        return f"{subject}: {error.strerror or first_line(error)}. Make room, or mend the path."
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return (
            f"Memory ran out ({first_line(error)}). Lower the batch size, the nodes or the "
            "lengths, or choose a smaller model."
        )
    return None


def some_of(names: Sequence[str], most: int) -> str:
    """The first few, and the number of the rest."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def suggestion(name: str, known: Collection[str], otherwise: str = "") -> str:
    """The closest known name. If none is close, `otherwise`, or else all of them."""
    if close := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {close[0]}?"
    return otherwise or f"Choose from {', '.join(known)}."


def check_format(source: Any, found: Any, known: int) -> None:
    """Refuse a file that another release of specjax wrote."""
    if found != known:
        raise SpecjaxError(f"{source} has format {found!r}, and this is {known}. Upgrade specjax.")
