"""Writing files so that a kill or a full disk never leaves half of one, and reading them back."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.atomic import replacing
from specjax.errors import SpecjaxError
from specjax.mesh import agreed, check_same, gathered, once, together

PROBE = ".hosts"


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
    if found != version:
        raise SpecjaxError(f"{path} has format {found!r}, and this is {version}. Upgrade specjax.")
    return value


def write_at(path: Path, offset: int, data: bytes | memoryview) -> None:
    """Make `data` the file's content from `offset` on, durably."""
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def size_of(path: Path) -> int:
    """0 if there is no such file."""
    return path.stat().st_size if path.exists() else 0


def digest(paths: Sequence[Path], mesh: Mesh | None = None) -> str:
    """Identifies the files by their contents and their order. A mesh's processes share them out."""
    check_same([path.name for path in paths], "lists of a model's files", mesh)
    several = mesh is not None and mesh.is_multi_process
    rank, count = (jax.process_index(), jax.process_count()) if several else (0, 1)
    with together(mesh):
        own = [_file_digest(path) for path in paths[rank::count]]
    shares = gathered(own, mesh)
    parts = (shares[index % count][index // count] for index in range(len(paths)))
    return hashlib.sha256(bytes.fromhex("".join(parts))).hexdigest()


def check_shared(folder: Path, setting: str, mesh: Mesh | None) -> None:
    """Refuse a folder in which the other processes do not see what the first one writes."""
    if mesh is None or not mesh.is_multi_process:
        return
    word = agreed(secrets.token_hex(), mesh)
    probe = folder / PROBE / word
    once(lambda: probe.mkdir(parents=True), mesh)
    seen = gathered(probe.exists(), mesh)
    once(lambda: _remove_probe(probe), mesh)
    if not all(seen):
        raise SpecjaxError(
            f"Process {seen.index(False)} does not see what process 0 writes in {folder}. "
            f"Choose as {setting} a folder that all hosts share."
        )


def _remove_probe(probe: Path) -> None:
    probe.rmdir()
    with contextlib.suppress(OSError):  # Another run may have one there.
        probe.parent.rmdir()


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read: {error.strerror}. Check it.") from None
