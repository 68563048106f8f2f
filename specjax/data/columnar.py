"""Parquet and Arrow files, a batch at a time."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.data.columns import NESTED_KEYS
from specjax.data.rows import Layout, key_of, with_chat_parsed
from specjax.errors import SpecjaxError

PARQUET, ARROW_FILE, ARROW_STREAM = SIGNATURES = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_BATCH_ROWS = 256


def columnar_records(path: Path, start: bytes, layout: Layout) -> Iterator[tuple[str, Any]]:
    import pyarrow  # The import is slow.

    count = 0
    try:
        for names, batch in _batches(path, start, layout):
            types = {field.name: field.type for field in batch.schema}
            for offset in range(0, batch.num_rows, _BATCH_ROWS):
                for record in batch.slice(offset, _BATCH_ROWS).to_pylist():
                    cells = {name: _plain(cell, types[name]) for name, cell in record.items()}
                    count += 1
                    yield f"row {count}", with_chat_parsed(dict.fromkeys(names) | cells)
    except (pyarrow.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise SpecjaxError(
            f"{path} is cut or damaged at row {count + 1} ({error}). Download or write it again."
        ) from None


def _batches(path: Path, start: bytes, layout: Layout) -> Iterator[tuple[list[str], Any]]:
    """Yield all column names with each batch. Only known columns are read, to save memory."""
    import pyarrow.ipc
    import pyarrow.parquet

    if start.startswith(PARQUET):
        # Without a buffer size, a whole row group is read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            columns = _columns(names := file.schema_arrow.names, path, layout)
            batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            yield from ((names, batch) for batch in batches)
        return
    with pyarrow.OSFile(str(path)) as source:
        if start.startswith(ARROW_FILE):
            reader = pyarrow.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(source)
        columns = _columns(names := reader.schema.names, path, layout)
        yield from ((names, batch.select(columns)) for batch in batches)


def _columns(names: list[str], path: Path, layout: Layout) -> list[str]:
    keys = list(map(key_of, names))
    if not any(key in (*layout.prompt_keys, *NESTED_KEYS) for key in keys):
        raise SpecjaxError(
            f"{path} has no column of prompts, only {reprlib.repr(names)}. Name it one of "
            f"{', '.join(layout.prompt_keys)}, or pass --prompt-column."
        )
    layout.check_columns(keys, str(path))
    return [name for name in names if key_of(name) in layout.known_keys]


def _plain(value: Any, kind: Any) -> Any:
    """Convert a value of this Arrow type to what a JSON file would hold."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, dict) and hasattr(kind, "fields"):
        # A struct has the fields of all rows, so one tool would show another's parameters.
        present = (field for field in kind.fields if value[field.name] is not None)
        return {field.name: _plain(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_plain(item, getattr(kind, "value_type", None)) for item in value]
    return value
