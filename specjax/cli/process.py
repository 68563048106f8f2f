"""Settings of the whole process, which a command may change and the library never does."""

import contextlib
import ctypes
import importlib
import logging
import os
import sys
from typing import Any

from specjax.machine import FRACTION_VARIABLES

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_ALLOCATOR_VARIABLES = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR")


def take_memory_as_needed() -> None:
    """JAX would take 75% of a card at once, and never more. This must come before it starts."""
    if not any(name in os.environ for name in FRACTION_VARIABLES):
        os.environ[FRACTION_VARIABLES[0]] = "0.95"
        if not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
            os.environ[_ALLOCATOR_VARIABLES[0]] = "false"


def prepare_for_training() -> None:
    _keep_freed_memory()
    importlib.import_module("specjax.training.run")  # Orbax must create its logger first.
    for name in ("absl", "asyncio"):  # Orbax logs what it also raises.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        # Once a checkpoint's write has failed, each of its other writes fails in this way.
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook


def _keep_freed_memory() -> None:
    """glibc would return each pass's scratch memory, and a CPU pays a fifth to fault it in."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_ARENA_MAX, 1)  # A thread's own arena is unmapped whatever the threshold.
        library.mallopt(_M_TRIM_THRESHOLD, 2**30)
