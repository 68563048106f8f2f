"""Keeps verdicts between runs, and the marks that tell of a kernel that ended its process."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from pallas_kernels.common.cache import cache_folder, make_writable
from pallas_kernels.tuning.verdicts import XLA, Verdict, from_json

FORMAT = 1
_PACKAGES = (
    *("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin"),
    *("nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"),
)
_COMPILING = "-c-"  # in the name of a mark
_NO_LOCKS = (OSError, NotImplementedError)  # A cache may be read-only, or its disk lack locks.


@functools.cache
def versions() -> dict[str, str]:
    """Of the installed packages that compile a kernel."""
    found = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


@functools.cache
def source_digest() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest([path.read_bytes() for path in paths])


def setting_of(device: Any) -> str:
    """A digest of all that a verdict depends on beside the operation."""
    card = [
        getattr(device, name, 0) for name in ("device_kind", "compute_capability", "core_count")
    ]
    libraries = device.client.platform_version, versions(), os.environ.get("XLA_FLAGS")
    return digest([FORMAT, card, libraries, source_digest()])


def digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class Record:
    """The files of one check. A process that checks `afresh` leaves marks of its own kind."""

    def __init__(self, key: str, candidates: Sequence[str], *, afresh: bool) -> None:
        self._folder, self._key, self._candidates = cache_folder("tuning"), key, candidates
        self._suffix = ".again" if afresh else ".mark"
        self._heeded = (".again",) if afresh else (".mark", ".again")

    def read(self) -> Verdict | None:
        """None if the file is missing, damaged or of another format."""
        try:
            stored = json.loads((self._folder / f"{self._key}.json").read_bytes())
            verdict = from_json(stored["verdict"]) if stored["format"] == FORMAT else None
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return None
        names = {trial.name for trial in verdict.trials} if verdict else set()
        is_whole = verdict and not verdict.unchecked and XLA in names
        return verdict if is_whole and names <= {XLA, *self._candidates} else None

    def write(self, verdict: Verdict) -> None:
        """It also clears the name of each candidate that has now come through."""
        partial = self._folder / f"{self._key}-{uuid.uuid4().hex}.partial"
        with contextlib.suppress(OSError):
            make_writable(self._folder)
            try:
                partial.write_text(json.dumps({"format": FORMAT, "verdict": verdict}))
                partial.replace(self._folder / f"{self._key}.json")
            finally:
                partial.unlink(missing_ok=True)
            for trial in verdict.trials:
                if trial.name != XLA and not trial.problem:
                    for mark in self._abandoned(trial.name, (".mark",)):
                        _remove(mark)

    def fatal(self) -> list[str]:
        """The candidates under which a process has ended: once as they ran, or twice before.

        Compiling takes most of a check's time, so that is where an unrelated signal would arrive.
        """

        def is_fatal(marks: list[Path]) -> bool:
            return len(marks) > 1 or any(_COMPILING not in mark.name for mark in marks)

        return [name for name in self._candidates if is_fatal(self._abandoned(name, self._heeded))]

    @contextlib.contextmanager
    def marked(self, name: str, *, compiling: bool = False) -> Iterator[Callable[[], None]]:
        """The mark stays if the process ends meanwhile, or if what this yields is called.

        Its lock, which the system takes from a dead process, shows others that the check goes on.
        """
        stem = f"{self._stem(name)}{_COMPILING if compiling else '-'}{uuid.uuid4().hex}"
        mark = self._folder / f"{stem}{self._suffix}"
        lock, kept = filelock.FileLock(mark.with_suffix(".lock")), []
        try:
            with contextlib.suppress(*_NO_LOCKS):
                make_writable(self._folder)
                lock.acquire()
                mark.touch()
            yield lambda: kept.append(mark)
        finally:
            if not kept:
                _remove(mark)
            lock.release()

    def _stem(self, name: str) -> str:
        return f"{self._key}-{self._candidates.index(name)}"

    def _abandoned(self, name: str, suffixes: Sequence[str]) -> list[Path]:
        found = []
        for suffix in suffixes:
            for mark in self._folder.glob(f"{self._stem(name)}-*{suffix}"):
                # The wait outlasts another process's look at the same mark.
                lock = filelock.FileLock(mark.with_suffix(".lock"), timeout=0.1)
                with contextlib.suppress(*_NO_LOCKS, filelock.Timeout), lock:
                    found += [mark] * mark.exists()
        return found


def _remove(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink(missing_ok=True)
        mark.with_suffix(".lock").unlink(missing_ok=True)
