"""The log and the progress bars of a command, on standard error."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from specjax.cli.terminal import printable

_LINE_SECONDS = 30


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


class _Handler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # A progress bar stands in for it while it shows.
        super().emit(record)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float, str], None]]:
    """A bar for each stage on a terminal. A log file gets a line now and then."""
    from rich import progress

    tasks: dict[str, progress.TaskID] = {}
    said = -math.inf
    columns = progress.TextColumn("{task.fields[note]}", markup=False)
    bars = progress.Progress(
        *progress.Progress.get_default_columns(),
        columns,
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not sys.stderr.isatty(),
    )

    def report(stage: str, share: float, note: str) -> None:
        nonlocal said
        if stage not in tasks:
            tasks[stage], said = bars.add_task(stage, total=1, note=note), -math.inf
        bars.update(tasks[stage], completed=share, note=note)
        if bars.disable and (share >= 1 or time.monotonic() - said > _LINE_SECONDS):
            said = time.monotonic()
            logging.getLogger(__name__).info("%s: %.0f%%, %s", stage, 100 * share, note)

    with contextlib.nullcontext() if bars.disable else bars:
        yield report


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[None]:
    handler = _Handler()
    handler.setFormatter(_Formatter())
    handler.addFilter(_EachWarningOnce())
    levels = {log: log.level for log in map(logging.getLogger, ("specjax", "pallas_kernels"))}
    for log in levels:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False  # Orbax gives the root logger a handler, which would repeat it all.
    try:
        yield
    finally:
        for log, level in levels.items():
            log.removeHandler(handler)
            log.propagate = True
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
