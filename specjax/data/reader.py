"""The rows of a source, from files of any format."""

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.data.columnar import SIGNATURES, columnar_records
from specjax.data.decoding import Text
from specjax.data.json_files import json_records
from specjax.data.names import suffix_of
from specjax.data.rows import Layout, Row, row_of
from specjax.data.sources import data_files
from specjax.data.tables import table_records, text_records
from specjax.data.tally import BadRow, Tally
from specjax.errors import SpecjaxError

_READERS = {"txt": text_records, "csv": table_records, "tsv": table_records}
_MOST_BAD_AT_START = 1000
_USUAL = Layout(row_of)


def read_prompts(source: str | os.PathLike[str], tally: Tally | None = None) -> Iterator[Row]:
    """The rows of a file, a folder or a hub data set, in order.

    A bad row is an error, unless there is a tally to count it as dropped. Whether a good row is
    kept is for the caller to count.
    """
    yield from at_least_one(read_files(data_files(source), tally), os.fspath(source), tally)


def at_least_one(rows: Iterable[Row], source: str, tally: Tally | None) -> Iterator[Row]:
    found = False
    for row in rows:
        found = True
        yield row
    if not found and tally and tally.dropped:
        raise tally.nothing_kept(source)
    if not found:
        raise SpecjaxError(f"{source} holds no prompts. Write one on each line.")


def read_files(
    paths: Iterable[Path], tally: Tally | None, layout: Layout = _USUAL
) -> Iterator[Row]:
    for path in paths:
        found, first_error = False, None
        for count, (place, record) in enumerate(_records(path, layout), 1):
            place = f"{path}, {place}"
            try:
                if isinstance(record, BadRow):
                    raise record
                row = layout.row_of(record, place)
            except BadRow as fault:
                if tally is None:
                    raise fault.at(place) from None
                tally.drop(place, fault)
                first_error = first_error or fault.at(place)
                if not found and count == _MOST_BAD_AT_START:
                    raise SpecjaxError(
                        f"None of the first {count:,} rows can be read. {first_error}"
                    ) from None
            else:
                found = True
                yield row


def _records(path: Path, layout: Layout) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path.name) or ""
    try:
        with path.open("rb") as file:
            if (start := file.peek(8)).startswith(SIGNATURES):
                yield from columnar_records(path, start, layout)
                return
            text = Text(file, str(path), layout.longest_row)
            if suffix in ("parquet", "arrow", "feather"):
                raise SpecjaxError(
                    f"{path} is not a {suffix} file. Unpack it, or correct its extension."
                )
            yield from _READERS[suffix](text, layout) if suffix in _READERS else json_records(text)
            if text.damage:
                detail = f"as it is cut or damaged ({text.damage}). Download it again."
                yield "the rest", BadRow("cannot be read", detail)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecjaxError(
            f"{path} cannot be read: {cause}. Check the path and the file."
        ) from None
