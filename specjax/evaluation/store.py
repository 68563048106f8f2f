"""Results kept for the next run, each in a file named after everything that decided it."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from specjax.atomic import replacing
from specjax.errors import SpecjaxError

FORMAT = 1


def digest(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT, inputs], sort_keys=True).encode()).hexdigest()[:24]


def path_of(folder: Path, kind: str, *inputs: Any) -> Path:
    return folder / f"{kind}-{digest(*inputs)}.json"


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecjaxError(f"{folder}: {cause}. Name a folder as out.") from None


def read(path: Path) -> Any:
    """Read a stored result. None if it is missing or damaged, and has to be made again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read: {error.strerror}. Check it.") from None


def keep(path: Path, value: Any, indent: int | None = None) -> None:
    write(path, lambda file: file.write(f"{json.dumps(value, indent=indent)}\n".encode()))


def write(path: Path, fill: Callable[[BinaryIO], Any]) -> None:
    try:
        with replacing(path) as partial, partial.open("wb") as file:
            fill(file)
    except OSError as error:
        raise not_written(path, error) from None


def not_written(path: Path, error: OSError) -> SpecjaxError:
    return SpecjaxError(
        f"{path} cannot be written: {error.strerror}. Make room; the same command resumes."
    )
