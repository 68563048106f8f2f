"""Detects a text file's format from its content, and parses its records."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from specjax.data.decoding import Text, undecoded
from specjax.data.json_files import json_records
from specjax.data.rows import Layout
from specjax.data.tables import MOST_TITLE_LINES, find_header, is_name, table_records
from specjax.errors import SpecjaxError

_OPENS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:|\s*\[\s*\n\s*"')


def format_of(text: Text, suffix: str | None, layout: Layout) -> str:
    """Return one of `reading.FORMATS`."""
    if layout.reading.data_format:
        return layout.reading.data_format
    if suffix not in ("txt", "csv", "tsv"):
        return "json"
    top = text.top(MOST_TITLE_LINES)
    if _OPENS_JSON.match("".join(top)):
        return "json"
    if suffix != "txt" or _is_table(top, text.name, layout):
        return "csv"
    lines = [line for line in top if line.strip()]
    return "json" if lines and all(map(_is_json_prompt, lines)) else "lines"


def text_records(text: Text, form: str, layout: Layout) -> Iterator[tuple[str, Any]]:
    """Each row's place and value. The value of a row that cannot be parsed is a `BadRow`."""
    if form != "lines":
        return json_records(text) if form == "json" else table_records(text, layout)
    lines = ((number, line) for number, line in enumerate(text.lines(), 1) if line.strip())
    return ((f"line {n}", undecoded(line) or line.rstrip(" \t\n")) for n, line in lines)


def _is_table(top: Sequence[str], name: str, layout: Layout) -> bool:
    """Whether a .txt file is a table, as Excel saves, or prompts such as "Question, please"."""
    header = find_header(top, layout)
    if header is None or not all(map(is_name, header.names)):
        return False
    above = [line for line in top[: header.line - 1] if line.strip()]
    # A spreadsheet pads a title to the table's width, and a person leaves a line after it.
    is_apart = not top[header.line - 2].strip() and len(above) <= 3
    if above and not is_apart and not all(line.endswith(f"{header.separator}\n") for line in above):
        return False
    is_first = not above
    if len(header.columns) == 1:
        return is_first
    rows = csv.reader(top[header.line :], delimiter=header.separator)
    widths = [len(cells) == len(header.columns) for cells in rows if cells]
    if header.separator == "\t" or (widths and all(widths[:-1]) and any(widths)):
        return True
    if is_first:
        raise SpecjaxError(
            f"{name}, line {header.line} may be a table's header or a prompt. Pass --data-format "
            "csv or --data-format lines."
        )
    return False


def _is_json_prompt(line: str) -> bool:
    """Whether the line is a JSON string or a list, such as token ids."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, str) or (isinstance(value, list) and bool(value))
