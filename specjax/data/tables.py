"""CSV and TSV as spreadsheets save them and as people type them."""

import csv
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from specjax.data.decoding import LONGEST_ROW, Text, undecoded
from specjax.data.rows import Layout, key_of, with_chat_parsed
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

MOST_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"


class Header(NamedTuple):
    line: int  # counted from 1
    separator: str
    columns: list[str]

    @property
    def names(self) -> list[str]:
        return [column for column in self.columns if column]


def find_header(top: Sequence[str], layout: Layout) -> Header | None:
    """The line that names a column of prompts. A title may stand above it."""
    declared = _declared_separator(top)
    found, lines = None, [(n, line) for n, line in enumerate(top, 1) if n > bool(declared)]
    for number, line in lines:
        readings = [Header(number, each, _cells(line, each)) for each in declared or _SEPARATORS]
        readings = [each for each in readings if set(each.columns) & set(layout.prompt_keys)]
        header = max(readings, key=lambda each: len(each.columns), default=None)
        if found and header and _is_title(found, header):
            found = header
        elif found and line.strip(f"{_SEPARATORS} \n"):
            # A line padded with empty cells may be a title, so the search goes on past a subtitle.
            filled = sum(map(bool, _cells(line, found.separator)))
            if len(found.names) == len(found.columns) or filled > 1:
                break
        elif header and not found:
            # Below a row that is as wide, this line is data that happens to say "text".
            titles = [_cells(title, header.separator) for n, title in lines if n < number]
            if any(sum(map(bool, title)) >= max(len(header.columns), 2) for title in titles):
                return None
            if any("".join(title).endswith("?") for title in titles):  # These are prompts.
                return None
            found = header
    return found


def table_records(text: Text, layout: Layout) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), layout.longest_row or LONGEST_ROW))
    lines = text.lines()
    top = list(itertools.islice(lines, MOST_TITLE_LINES))
    if not "".join(top).strip():
        return
    if (header := find_header(top, layout)) is None:
        raise _no_header(top, text.name, layout)
    above, separator, columns = header
    layout.check_columns(columns, f"{text.name}, line {above}")
    # With one column, a comma may well be unquoted: the separator was perhaps `;`.
    separator = separator if len(columns) > 1 else _NO_SEPARATOR
    raw: list[str] = []  # the lines of the row being read

    def body() -> Iterator[str]:
        for line in itertools.chain(top[above:], lines):
            raw.append(line)
            yield line

    spaced = f"{separator} " in top[above - 1]  # Typed by hand, with a space after each separator.
    reader = csv.reader(body(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        raw.clear()
        number = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fault = BadRow(
                "is cut or has a stray quote",
                f"which runs to line {above + reader.line_num} ({error}). Quote the cell, and "
                "double its own quotes.",
            )
            if raw[1:]:  # The quote may have swallowed any number of rows.
                raise fault.at(f"{text.name}, line {number}") from None
            if separator not in ("\t", _NO_SEPARATOR) or "end of data" in str(error):
                yield f"line {number}", fault
                continue
            cells = raw[0].removesuffix("\n").split(separator)  # Such files often quote nothing.
        if cells is None:
            return
        if not layout.reading.prompt_column and _are_rows(raw, separator, len(columns)):
            raise SpecjaxError(
                f"{text.name}, line {number} seems to have a stray quote, which joins the rows up "
                f"to line {above + reader.line_num} into one cell. Double it and quote its cell, "
                "or pass --prompt-column if the cells are right as they stand."
            )
        # Joined files repeat their header, and one copied from a chat ends with a code fence.
        if any(map(str.strip, cells)) and list(map(key_of, cells)) not in (columns, ["```"]):
            is_settled = spaced or layout.reading.prompt_column
            split = None if is_settled else _split_prompt(header, cells, "".join(raw), layout)
            yield f"line {number}", split or _record(columns, cells, raw[-1].endswith("\n"))


def _declared_separator(top: Sequence[str]) -> str | None:
    found = re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\s*', "".join(top[:1]), re.IGNORECASE)
    return found and found[1]


def _is_title(upper: Header, lower: Header) -> bool:
    """Whether a line that names a column, such as `Input,,`, only heads the true header."""
    if len(upper.names) == len(upper.columns) > 1:
        return False
    are_names = all(map(is_name, lower.names))
    return are_names and (len(lower.names) > len(upper.names) or len(lower.columns) == 1)


def is_name(cell: str) -> bool:
    """Whether a cell reads like a column's name, and not like a sentence."""
    return len(cell.split()) <= 3 and not cell.endswith((".", "?", "!"))


def _no_header(top: Sequence[str], name: str, layout: Layout) -> SpecjaxError:
    first = bool(_declared_separator(top))
    number, line = next(((n, x) for n, x in enumerate(top, 1) if x.strip() and n > first), (1, ""))
    return SpecjaxError(
        f"{name}, line {number} names no column of prompts: {reprlib.repr(line.strip())}. Start "
        f"with a header that has one of {', '.join(layout.prompt_keys)}. Or pass --prompt-column "
        "NAME, or --data-format lines if each line is a prompt."
    )


def _cells(line: str, separator: str) -> list[str]:
    # No header is long, and a plain prompt may be past the csv module's limit.
    cells = next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True), [])
    return list(map(key_of, cells))


def _are_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether each line of what was read as one row would be a full row by itself."""
    if len(lines) < 3 or width < 2:
        return False
    rows = (line.rstrip("\n").split(separator) for line in lines)
    full = sum(len(row) == width and all(cell[:1].strip() for cell in row) for row in rows)
    return full >= 0.9 * len(lines)


def _split_prompt(header: Header, cells: list[str], raw: str, layout: Layout) -> BadRow | None:
    """The fault of a row whose prompt seems to go on in the next cell, past an unquoted comma."""
    if header.separator not in ",;" or len(cells) > len(header.columns):
        return None
    for column, cell, following in zip(header.columns, cells, cells[1:], strict=False):
        joined = f"{cell}{header.separator}{following}"
        goes_on = re.search(r"[^\s.?!:]$", cell) and re.match(r" +\S", following)
        is_in_number = cell[-1:].isdigit() and re.match(r"\d{3} \w", following)
        if column in layout.prompt_keys and (goes_on or is_in_number) and joined in raw:
            return BadRow(
                "may have a prompt that is cut at a separator",
                f"in {reprlib.repr(joined)}. Quote the prompt, or pass --prompt-column {column} "
                "if the cells are right as they stand.",
            )
    return None


def _record(header: list[str], cells: list[str], ended: bool) -> Any:
    count = f"with {len(cells)} for {len(header)} columns."
    if any(map(str.strip, cells[len(header) :])):
        return BadRow("has too many cells", f"{count} Quote a cell that holds the separator.")
    if len(cells) < len(header) and not ended:
        return BadRow("is cut short of its cells", f"{count} Complete it or remove it.")
    record = {key: cell or None for key, cell in itertools.zip_longest(header, cells) if key}
    return undecoded("".join(cells)) or with_chat_parsed(record)
