"""CSV and TSV as spreadsheets save them, and plain text, which may turn out to be such a table."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from specjax.data.decoding import LONGEST_ROW, Text, undecoded
from specjax.data.rows import Layout, key_of, with_chat_parsed
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MOST_TITLE_LINES = 20


def text_records(text: Text, layout: Layout) -> Iterator[tuple[str, Any]]:
    lines = text.lines()
    first = next(lines, "")
    lines = itertools.chain([first], lines)
    # Excel saves its tab-separated "Text" and "Unicode Text" as .txt too.
    is_header = _has_prompt(_cells(first, "\t"), layout) and ("\t" in first or text.wide)
    if is_header:
        yield from _table(lines, text.name, "\t", layout)
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", undecoded(line) or line.removesuffix("\n")


def table_records(text: Text, layout: Layout) -> Iterator[tuple[str, Any]]:
    return _table(text.lines(), text.name, _SEPARATORS, layout)


def _table(
    lines: Iterator[str], name: str, separators: str, layout: Layout
) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), layout.longest_row or LONGEST_ROW))
    top = list(itertools.islice(lines, _MOST_TITLE_LINES))
    if not "".join(top).strip():
        return
    above, separator, header = _header(top, name, separators, layout)
    ended = True

    def body() -> Iterator[str]:
        nonlocal ended
        for line in itertools.chain(top[above:], lines):
            ended = line.endswith("\n")
            yield line

    spaced = f"{separator} " in top[above - 1]  # Typed by hand, with a space after each separator.
    reader = csv.reader(body(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            last = above + reader.line_num
            fault = BadRow(
                "is cut or has a stray quote",
                f"which runs to line {last} ({error}). Quote the cell, and double its own quotes.",
            )
            # The quote may have swallowed any number of rows.
            if last > number and "end of data" not in str(error):
                raise fault.at(f"{name}, line {number}") from None
            yield f"line {number}", fault
            continue
        if cells is None:
            return
        # Joined files repeat their header.
        if any(map(str.strip, cells)) and list(map(key_of, cells)) != header:
            yield f"line {number}", _record(header, cells, ended)


def _header(
    top: list[str], name: str, separators: str, layout: Layout
) -> tuple[int, str, list[str]]:
    """The header's line, the separator and the columns. A title may stand above them."""
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', top[0], re.IGNORECASE):
        separators = declared[1]
    for number, line in enumerate(top, 1):
        readings = [(_cells(line, separator), separator) for separator in separators]
        if readings := [reading for reading in readings if _has_prompt(reading[0], layout)]:
            header, separator = max(readings, key=lambda reading: len(reading[0]))
            # Under a row that is as wide, it is a row of data that happens to say "text".
            titles = (_cells(title, separator) for title in top[bool(declared) : number - 1])
            if any(sum(map(bool, title)) >= max(len(header), 2) for title in titles):
                break
            layout.check_columns(header, f"{name}, line {number}")
            # With one column, a comma may well be unquoted: the separator was perhaps `;`.
            return number, separator if len(header) > 1 else _NO_SEPARATOR, header
    number, line = next(
        ((n, line) for n, line in enumerate(top, 1) if line.strip() and n > bool(declared)), (1, "")
    )
    raise SpecjaxError(
        f"{name}, line {number} names no column of prompts: {reprlib.repr(line.strip())}. Start "
        f"with a header that has one of {', '.join(layout.prompt_keys)}."
    )


def _cells(line: str, separator: str) -> list[str]:
    # No header is long, and a plain prompt may be past the csv module's limit.
    cells = next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True), [])
    return list(map(key_of, cells))


def _has_prompt(header: Iterable[str], layout: Layout) -> bool:
    return any(key in layout.prompt_keys for key in header)


def _record(header: list[str], cells: list[str], ended: bool) -> Any:
    count = f"with {len(cells)} for {len(header)} columns."
    if any(map(str.strip, cells[len(header) :])):
        return BadRow("has too many cells", f"{count} Quote a cell that holds the separator.")
    if len(cells) < len(header) and not ended:
        return BadRow("is cut short of its cells", f"{count} Complete it or remove it.")
    record = {key: cell or None for key, cell in itertools.zip_longest(header, cells) if key}
    return undecoded("".join(cells)) or with_chat_parsed(record)
