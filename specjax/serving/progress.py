"""A note that shows while someone at a terminal or in a notebook has to wait."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator

_TICK = 1.0  # seconds; a shorter wait shows nothing
_SHOWING = threading.Lock()  # Of nested waits, the outermost shows.


@contextlib.contextmanager
def waiting(note: Callable[[], str]) -> Iterator[None]:
    """The note stands at the cursor and is rubbed out, so it may interrupt streamed text."""
    stream, ended = sys.stderr, threading.Event()

    def tick() -> None:
        shown = ""
        with contextlib.suppress(OSError, ValueError):
            for ticks in itertools.count(1):
                is_over = ended.wait(_TICK)
                rubbed = "".join(each * len(shown) for each in "\b \b")
                shown = "" if is_over else f" [{note()}, {ticks * _TICK:.0f} s]"
                stream.write(rubbed + shown)
                stream.flush()
                if is_over:
                    return

    is_watched = hasattr(stream, "pub_thread") or (stream is not None and stream.isatty())
    if not (is_watched and _SHOWING.acquire(blocking=False)):  # Only Jupyter's has a `pub_thread`.
        yield
        return
    thread = threading.Thread(target=tick, name="specjax-progress", daemon=True)
    try:
        thread.start()
        yield
    finally:
        ended.set()
        _SHOWING.release()
        thread.join()
