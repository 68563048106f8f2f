"""Writing files so that a kill or a full disk never leaves half of one, and reading them back."""

import json
import os
from pathlib import Path
from typing import Any

from specjax.atomic import replacing
from specjax.errors import SpecjaxError, check_format


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8", "backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON object whose `format` this release knows."""
    try:
        value = json.loads(path.read_bytes())
        found = value["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SpecjaxError(
            f"{path} is damaged or not specjax's ({error!r}). Restore it, or use another folder."
        ) from None
    check_format(path, found, version)
    return value


def write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Make `data` the file's content from `offset` on, durably."""
    if size_of(path) < offset:  # The gap would be filled with zeros.
        raise cut_short(path)
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def size_of(path: Path) -> int:
    """0 if there is no such file."""
    return path.stat().st_size if path.exists() else 0


def cut_short(path: Path) -> SpecjaxError:
    return SpecjaxError(
        f"{path} is cut or damaged. Restore it, or delete its folder to have it made again."
    )
