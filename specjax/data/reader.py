"""The rows of a source, from files of any format."""

import contextlib
import logging
import os
import reprlib
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.data.columnar import SIGNATURES, columnar_records
from specjax.data.decoding import Text
from specjax.data.formats import format_of, text_records
from specjax.data.names import suffix_of
from specjax.data.reading import Reading
from specjax.data.rows import Layout, Row, unread_columns
from specjax.data.sources import data_files
from specjax.data.tally import BadRow, Tally
from specjax.errors import SpecjaxError, some_of

logger = logging.getLogger(__name__)

_MOST_BAD_AT_START = 1000
_LONGEST_PIPE = 2**30  # bytes, since it is copied to be read twice
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlist = 100, 3


def read_prompts(
    source: str | os.PathLike[str], tally: Tally | None = None, reading: Reading | None = None
) -> Iterator[Row]:
    """The rows of a file, a folder or a hub data set, in order.

    A bad row is an error, unless there is a tally to count it as dropped. Whether a good row is
    kept is for the caller to count.
    """
    rows = read_files(data_files(source), tally, Layout.of(reading or Reading()))
    yield from at_least_one(rows, os.fspath(source), tally)


def at_least_one(rows: Iterable[Row], source: str, tally: Tally | None) -> Iterator[Row]:
    found = False
    for row in rows:
        found = True
        yield row
    if not found and tally and tally.dropped:
        raise tally.nothing_kept(source)
    if not found:
        raise SpecjaxError(f"{source} holds no prompts. Write one on each line.")


def read_files(paths: Iterable[Path], tally: Tally | None, layout: Layout) -> Iterator[Row]:
    """Yield the files' rows. Logs how the first file is read, and any that is read differently."""
    said = set()
    for path in paths:
        found, first_error = False, None
        for count, (form, place, record) in enumerate(_records(path, layout), 1):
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
                continue
            if not found and (how := _describe(form, record, row)) not in said:
                said.add(how)
                logger.info("%s: %s. First prompt: %s", path, how, _BRIEF.repr(row.prompt))
            found = True
            yield row


def _describe(form: str, record: Any, row: Row) -> str:
    taken = f", with prompts from {', '.join(row.columns)}" if row.columns else ""
    unread = unread_columns(record, row)
    return f"read as {form}{taken}" + f", and without {some_of(unread, 8)}" * bool(unread)


def _records(path: Path, layout: Layout) -> Iterator[tuple[str, str, Any]]:
    """Yield the file's format, the place in the file and the value of each record."""
    suffix = suffix_of(path.name)
    try:
        with _opened(path) as file:
            if (start := file.peek(8)).startswith(SIGNATURES):
                yield from (("columns", *each) for each in columnar_records(path, start, layout))
                return
            text = Text(file, str(path), layout.reading.encoding, layout.longest_row)
            if suffix in ("parquet", "arrow", "feather"):
                raise SpecjaxError(
                    f"{path} is not a {suffix} file. Unpack it, or correct its extension."
                )
            form = format_of(text, suffix, layout)
            named = f"{form} in {text.encoding}"
            yield from ((named, *each) for each in text_records(text, form, layout))
            if text.damage:
                detail = f"as it is cut or damaged, or not in {text.encoding} ({text.damage})."
                yield named, "the rest", BadRow("cannot be read", detail)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecjaxError(
            f"{path} cannot be read: {cause}. Check the path and the file."
        ) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open a file as seekable bytes. A pipe is copied to a temporary file."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            while piece := file.read(2**20):
                if copy.write(piece) and copy.tell() > _LONGEST_PIPE:
                    raise SpecjaxError(f"{path} is a pipe of over 1 GiB. Save it as a file.")
            copy.seek(0)
            yield copy
