"""Parquet and Arrow files, a batch at a time."""

import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.data.rows import Layout, key_of, with_chat_parsed
from specjax.errors import SpecjaxError

PARQUET, ARROW_FILE, ARROW_STREAM = SIGNATURES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH_ROWS = 256


def columnar_records(path: Path, start: bytes, layout: Layout) -> Iterator[tuple[str, Any]]:
    import pyarrow  # Takes a while, so only when it is needed.

    count = 0
    try:
        for batch in _batches(path, start, layout):
            for offset in range(0, batch.num_rows, _BATCH_ROWS):
                for record in batch.slice(offset, _BATCH_ROWS).to_pylist():
                    count += 1
                    cells = {name: _without_nulls(cell) for name, cell in record.items()}
                    yield f"row {count}", with_chat_parsed(cells)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise SpecjaxError(
            f"{path} is cut or damaged at row {count + 1} ({error}). Download or write it again."
        ) from None


def _batches(path: Path, start: bytes, layout: Layout) -> Iterator[Any]:
    """Of the columns that matter: others may hold images or hidden states."""
    import pyarrow.ipc
    import pyarrow.parquet

    if start.startswith(PARQUET):
        # Without a buffer size, a whole row group is read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = _columns(file.schema_arrow.names, path, layout)
            yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        return
    with pyarrow.OSFile(str(path)) as source:
        if start.startswith(ARROW_FILE):
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(source)
        columns = _columns(reader.schema.names, path, layout)
        yield from (batch.select(columns) for batch in batches)


def _columns(names: list[str], path: Path, layout: Layout) -> list[str]:
    keys = list(map(key_of, names))
    if not any(key in layout.prompt_keys for key in keys):
        raise SpecjaxError(
            f"{path} has no column of prompts, only {reprlib.repr(names)}. Name it one of "
            f"{', '.join(layout.prompt_keys)}."
        )
    layout.check_columns(keys, str(path))
    return [name for name in names if key_of(name) in layout.known_keys]


def _without_nulls(value: Any) -> Any:
    """A struct has the fields of all rows, so one tool would show another's parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value
