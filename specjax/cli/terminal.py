"""Writing to a terminal, where a model's or a user's text must stay text."""

import sys
from typing import Any

from rich.console import Console

from specjax.pictures.glyphs import visible


def printable(text: str) -> str:
    """Spell out controls and what reorders text, except for tabs and new lines."""
    return visible(text, keep="\t\n")


def write(text: str) -> None:
    """Write to standard output and flush. A file or a pipe gets the text as it is."""
    _print(printable(text) if sys.stdout.isatty() else text)


def show(picture: Any) -> None:
    """Print one of `specjax.pictures`, in colour on a terminal."""
    console = Console(soft_wrap=True, force_jupyter=False)
    with console.capture() as drawn:
        console.print(picture)
    _print(drawn.get())


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
