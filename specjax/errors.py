"""The one exception that a user's mistake raises, and the phrases that its messages share."""

import difflib
from collections.abc import Collection, Sequence
from typing import Any


class SpecjaxError(ValueError):
    """A mistake in the input. The message names the cause and the remedy."""


def first_line(error: Exception) -> str:
    """Of another library's error, to quote as a cause."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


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
