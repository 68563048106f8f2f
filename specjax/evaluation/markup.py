"""Tables for a terminal, a page or a spreadsheet. Whatever a cell holds stays text there."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from specjax.pictures.glyphs import code_span, visible

Cells = Sequence[Sequence[str]]
"""A header row, and then the rows of values."""

_MARKUP = re.compile(r"[\\`*_<>&$~|#!@:^{]|\][(\[]|www\.", re.IGNORECASE)
# Where the comma is the decimal mark, a spreadsheet starts a cell after a semicolon too.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def shown(value: float | None, form: str, interval: Sequence[float] | None = None) -> str:
    bounds = f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else ""
    return "-" if value is None else f"{value:{form}}{bounds}"


def aligned(cells: Cells, labels: int = 1) -> str:
    """The first `labels` columns are flush left, and the others flush right."""
    rows = [list(map(visible, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust] * labels + [str.rjust] * (len(widths) - labels)
    return "\n".join(
        "  ".join(side(text, width) for side, text, width in zip(sides, row, widths, strict=True))
        for row in rows
    )


def markdown_table(cells: Cells) -> str:
    rows = [[literal(text).replace("|", "\\|") for text in row] for row in cells]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def literal(text: str) -> str:
    """Quote text as code if it looks like markup. Escapes would not stop links or maths."""
    return code_span(text) if _MARKUP.search(visible(text)) else visible(text)


def spreadsheet(rows: Iterable[Sequence[Any]]) -> bytes:
    """CSV, with the byte-order mark by which Excel knows UTF-8. None is an empty cell."""

    def cell(value: Any) -> Any:
        return _BEFORE_FORMULA.sub("'", visible(value)) if isinstance(value, str) else value

    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
    return text.getvalue().encode("utf-8-sig")
