"""A reply's text, coloured by the round that produced it."""

import html
from collections.abc import Sequence

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from specjax.pictures.glyphs import inert, visible
from specjax.pictures.plots import COLOURS

_PAGE_COLOURS = COLOURS[:4]
# These come from the terminal's own palette, so that they suit its background.
_TERMINAL_COLOURS = ("blue", "red", "green", "magenta")


class Rounds:
    """`pieces` is the text of prefill and then of each round, and `counts` their tokens."""

    def __init__(self, pieces: Sequence[str], counts: Sequence[int]) -> None:
        self._rounds = [
            (number - 1, visible(piece, keep="\t\n"), count)
            for number, (piece, count) in enumerate(zip(pieces, counts, strict=True))
            if piece
        ]

    def html(self, caption: str) -> str:
        """The tints are translucent, to suit any page, and deeper where a round gave more."""
        spans = []
        for place, (number, piece, count) in enumerate(self._rounds):
            tint = f"{_PAGE_COLOURS[place % len(_PAGE_COLOURS)]}{min(36 * count - 12, 132):02x}"
            name = "Prefill" if number < 0 else f"Round {number}"
            spans.append(
                f'<span title="{name}: {count} token{"s" * (count != 1)}" '
                f'style="background:{tint};border-radius:3px">{html.escape(piece)}</span>'
            )
        return inert(
            '<div style="white-space:pre-wrap;overflow-wrap:anywhere;unicode-bidi:plaintext;'
            f'line-height:1.6">{"".join(spans)}</div>'
            f'<div style="opacity:0.7;font-size:85%;margin-top:0.5em">{html.escape(caption)}</div>'
        )

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without colours, a bar stands between rounds."""
        is_plain = console.no_color or console.color_system is None
        bar = ("|" if options.ascii_only else "│") * is_plain
        yield Text(bar).join(
            Text(piece, _TERMINAL_COLOURS[place % len(_TERMINAL_COLOURS)] + " bold" * (count > 1))
            for place, (_, piece, count) in enumerate(self._rounds)
        )
