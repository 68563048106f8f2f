"""Settings of the whole process, which a command may change and the library never does."""

import contextlib
import ctypes
import importlib
import logging

import jax

from pallas_kernels import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_compiled_programs() -> None:
    """On a GPU, where compiling takes longest."""
    if jax.default_backend() != "cpu" and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))


def prepare_for_training() -> None:
    _keep_freed_memory()
    importlib.import_module("specjax.training")  # Orbax must come first, to create its logger.
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it also raises.


def _keep_freed_memory() -> None:
    """glibc would return each pass's scratch memory, and a CPU pays a fifth to fault it in."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_MAX, 0)
        library.mallopt(_M_TRIM_THRESHOLD, 2**30)
