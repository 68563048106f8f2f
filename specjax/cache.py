"""What specjax keeps between runs, and how it stays within its limit.

The folder may hold other things too, so only files with the names that specjax gives are touched.
"""

import contextlib
import hashlib
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from pallas_kernels import cache_folder, make_writable
from specjax.atomic import replacing
from specjax.errors import SpecjaxError

LIMIT_VARIABLE, _DEFAULT_GIGABYTES = "SPECJAX_CACHE_GB", 20
FEATURES, ANSWERS = "features", "answers"
# What is made again when it is missing, by its path in the cache. The first kind is evicted first.
_REMADE = {
    FEATURES: r"store/[0-9a-f]{20}/features-[\d-]+\.vectors",
    "programs": (
        r"xla/([0-9a-f]{24}/)?[^/]+-[0-9a-f]{64}-(cache|atime)|programs/[0-9a-f]{24}\.program"
    ),
    "tokenizers": r"tokenizers/[0-9a-f]{24}\.tokenizer",
    "costs": r"costs/[0-9a-f]{24}\.json",
    "tuning": r"tuning/[0-9a-f]{24}[-0-9a-f]*\.(json|partial|mark|again|lock)",
    "kernels": r"kernels/\w+-[0-9a-f]{20}\.(so|sha256)",
}
KINDS = (*_REMADE, ANSWERS)


class Entry(NamedTuple):
    """A file, or for answers the rest of a store's folder."""

    kind: str
    path: Path
    size: int
    last_used: float


def digest(*facts: Any) -> str:
    """For the name of a file, from all that its content depends on."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def read(path: Path) -> bytes | None:
    """What `write` stored. None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None


def write(path: Path, content: bytes) -> None:
    """Store something that can be made again, if the cache takes it."""
    with contextlib.suppress(OSError):
        make_writable(path.parent)
        with replacing(path) as partial:
            partial.write_bytes(hashlib.sha256(content).digest() + content)


def limit() -> int:
    """In bytes. Answers do not count: they are small, take long to write, and are never evicted."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GIGABYTES)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return round(min(float(text), 1e9) * 1e9)
    raise SpecjaxError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}.")


def entries() -> list[Entry]:
    """In the order of eviction."""
    root, found = cache_folder(), []
    for kind, pattern in _REMADE.items():
        folders = re.findall(r"(?:^|\|)(\w+)/", pattern)
        for path in (p for name in folders for p in _within(root / name)):
            if re.fullmatch(pattern, path.relative_to(root).as_posix()):
                found += _entry(kind, path, [path])
    for folder in (lock.parent for lock in root.glob("store/*/store.json")):
        if re.fullmatch("[0-9a-f]{20}", folder.name):
            found += _entry(ANSWERS, folder, [*folder.glob("*.tokens"), *folder.glob("*.index")])
    return sorted(found, key=lambda entry: (KINDS.index(entry.kind), entry.last_used))


def trim(room: int = 0) -> None:
    """Evict what has gone unused the longest, until `room` more bytes fit within the limit."""
    remade = [entry for entry in entries() if entry.kind != ANSWERS]
    excess = sum(entry.size for entry in remade) + room - limit()
    for entry in remade:
        # A run that is past the limit by its own choice must not cost others their programs.
        if excess <= 0 or (entry.kind != FEATURES and room):
            return
        with contextlib.suppress(OSError):  # A cache may be read-only.
            excess -= entry.size if remove(entry) or entry.kind == FEATURES else 0


def remove(entry: Entry) -> bool:
    """False if a run is using it."""
    store = {ANSWERS: entry.path, FEATURES: entry.path.parent}.get(entry.kind)
    if store and _is_in_use(store):
        return False
    if entry.kind == ANSWERS:
        shutil.rmtree(entry.path)
    else:
        entry.path.unlink(missing_ok=True)
    return True


@contextlib.contextmanager
def in_use(store: Path) -> Iterator[None]:
    """Nothing in this store is removed meanwhile. The system ends the claim of a killed process."""
    path = store / f"use-{uuid.uuid4().hex}.lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Then nothing can be removed from it either.
            lock = filelock.FileLock(path).acquire()
            stack.callback(path.unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def _within(folder: Path) -> list[Path]:
    return [*folder.glob("*"), *folder.glob("*/*")]


def _is_in_use(store: Path) -> bool:
    for path in store.glob("use-*.lock"):
        try:
            filelock.FileLock(path).acquire(blocking=False).lock.release()
        except filelock.Timeout:
            return True
        path.unlink(missing_ok=True)
    return False


def _entry(kind: str, path: Path, files: list[Path]) -> list[Entry]:
    try:
        stats = [file.stat() for file in files]
    except FileNotFoundError:  # Another process has just removed it.
        return []
    used = max((max(stat.st_atime, stat.st_mtime) for stat in stats), default=0)
    return [Entry(kind, path, sum(stat.st_size for stat in stats), used)]
