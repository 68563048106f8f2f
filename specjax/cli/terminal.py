"""Writing to a terminal, where a model's or a user's text must stay text."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, except for tabs and new lines."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """To standard output, at once. A file or a pipe gets the text as it is."""
    text = printable(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class _EachWarningOnce(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        is_new = record.getMessage() not in self._seen
        self._seen.add(record.getMessage())
        return is_new


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    handler.addFilter(_EachWarningOnce())
    levels = {log: log.level for log in map(logging.getLogger, ("specjax", "pallas_kernels"))}
    for log in levels:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        for log, level in levels.items():
            log.removeHandler(handler)
            log.setLevel(level)


@contextlib.contextmanager
def progress_paused() -> Iterator[None]:
    log = logging.getLogger("specjax")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
