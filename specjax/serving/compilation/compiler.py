"""Compiles each program once for each shape, and runs one at a time, whatever the thread."""

import collections
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from pallas_kernels import current_tuner, using_tuner
from specjax.core.budget import Budget
from specjax.core.loop import State
from specjax.serving.compilation import store
from specjax.serving.progress import waiting
from specjax.serving.state import BatchState, FlatModules

logger = logging.getLogger(__name__)

Seconds = collections.defaultdict[str, float]
"""Where time went: "compile", "prefill" and "decode"."""


class Call(NamedTuple):
    """A jitted program with its arguments, or their shapes. One with a `title` is slow to compile.

    `finish` compiles the lowered program in its own way.
    """

    program: Any
    arguments: tuple[Any, ...]
    static: dict[str, Any] = {}  # noqa: RUF012
    title: str = ""
    finish: Callable[[Any], Any] | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        shape = sum(map(_shape_of, self.arguments), ())
        return self.program, shape, *self.static.values()


class Compiler:
    """If it `tunes`, tracing times a GPU's kernels, and so waits for the card to be free."""

    def __init__(self, models: FlatModules, *, tunes: bool) -> None:
        self.lock = threading.RLock()
        self.executables: dict[tuple[Any, ...], Any] = {}
        self._models, self._tunes = models, tunes
        self._compiling: dict[tuple[Any, ...], threading.Lock] = {}
        self._planned: set[Any] = set()
        self._ahead: threading.Thread | None = None

    @property
    def stores(self) -> bool:
        """Whether its programs are read from the store, if that has them."""
        return store.path_of(lambda: self._facts) is not None

    def compile(self, seconds: Seconds, call: Call) -> Any:
        if (executable := self.executables.get(call.key)) is None:
            with _timed(seconds, "compile"), waiting(lambda: f"compiling {call.title}".strip()):
                executable = self._find(call, logger.info)
        return executable

    def run(self, seconds: Seconds, phase: str, call: Call) -> Any:
        """Compile a program if need be, and run it to its end."""
        executable = self.compile(seconds, call)
        with self.lock, _timed(seconds, phase):
            result = executable(*call.arguments)
            jax.tree.leaves(result)[0].block_until_ready()
        return result

    def compiled(self, program: Any) -> list[tuple[Any, ...]]:
        """The shape and then the static arguments of each of a program's compilations."""
        return [key[1:] for key in list(self.executables) if key[0] is program]

    def compile_ahead(self, name: Any, calls: Callable[[], list[Call]]) -> None:
        """Compile in the background, once for each `name`. What fails is left to its first use."""
        if name in self._planned:
            return
        self._planned.add(name)
        device, tuner, earlier = (
            jax.config.values["jax_default_device"],
            current_tuner(),
            self._ahead,
        )

        def work() -> None:
            if earlier:
                earlier.join()
            with contextlib.suppress(Exception), jax.default_device(device), using_tuner(tuner):
                for call in calls():
                    if threading.main_thread().is_alive():
                        self._find(call, logger.debug)

        # It is no daemon, since XLA crashes if Python ends in the middle of a compilation.
        self._ahead = threading.Thread(target=work, name="specjax-compile", daemon=False)
        self._ahead.start()

    def wait(self) -> None:
        """Until nothing compiles in the background."""
        if self._ahead:
            self._ahead.join()

    def _find(self, call: Call, log: Callable[..., None]) -> Any:
        key, lower = call.key, functools.partial(call.program.lower, *call.arguments, **call.static)
        lowered = None
        if self._tunes and key not in self.executables:
            with self.lock:  # It is never taken while a key's is held.
                lowered = lower()
        with self._compiling.setdefault(key, threading.Lock()):
            if key in self.executables:
                return self.executables[key]
            path = store.path_of(lambda: self._facts, call.program.__name__, key[1:])
            if not (executable := path and store.read(path)):
                if call.title:
                    log("Compiling %s", call.title)
                with store.keeping_programs():
                    lowered = lowered or lower()
                    if path:
                        executable = store.compile_and_write(path, lowered)
                    else:
                        executable = call.finish(lowered) if call.finish else lowered.compile()
            self.executables[key] = executable
            return executable

    @functools.cached_property
    def _facts(self) -> str | None:
        return store.describe(self._models.modules())


def _shape_of(argument: Any) -> tuple[int, ...]:
    """As much of it as can differ between the calls of one program."""
    match argument:
        case BatchState():
            return argument.state.tokens.shape
        case State():
            return argument.tokens.shape
        case Budget():
            return (argument.room,)
    return getattr(argument, "shape", ())


@contextlib.contextmanager
def _timed(seconds: Seconds, phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - began
