"""Compiles candidates beside XLA, runs each under a mark, and times those that are right."""

import concurrent.futures
import contextlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from pallas_kernels.tuning.store import Record
from pallas_kernels.tuning.verdicts import XLA, Trial

Clock = Callable[[], float]
Submit = Callable[..., concurrent.futures.Future]

_SAMPLES = 5
PATIENCE = 120.0  # The seconds after which a call on the card is taken to hang.


@runtime_checkable
class Contest(Protocol):
    """Ways to compute one thing, by their names. Its methods are called outside any trace."""

    def prepare(self) -> None:
        """Make the inputs, while the programs compile."""
        ...

    def compile(self, name: str) -> Any: ...

    def run(self, program: Any) -> Any: ...

    def compare(self, actual: Any, wanted: Any) -> tuple[float, float]:
        """The error, and the largest that rounding explains."""
        ...

    def seconds(self, program: Any, clock: Clock) -> float: ...


class LostCardError(RuntimeError):
    """A kernel has left the card unusable for this process."""


def hold(
    contest: Contest, names: Sequence[str], record: Record, submit: Submit, clock: Clock
) -> list[Trial]:
    """Each candidate's trial, and then XLA's. It raises whatever is no candidate's own fault.

    The work is done through `submit`, and this thread only waits, so that Ctrl-C ends the marks.
    """
    trials = {name: Trial(name) for name in (*names, XLA)}

    def attempt(name: str, failure: str, work: Callable[..., Any], *arguments: Any) -> Any:
        if name == XLA:
            return submit(work, *arguments).result()
        with record.marked(name) as keep_mark:
            future = submit(work, *arguments)
            hangs = not concurrent.futures.wait([future], PATIENCE).done
            if hangs or (future.exception() and submit(probe_card).exception()):
                keep_mark()
                raise LostCardError(f"{name} {'hangs' if hangs else 'has broken the CUDA context'}")
        return outcome(name, failure, future)

    def outcome(name: str, failure: str, future: concurrent.futures.Future) -> Any:
        if (error := future.exception()) and name != XLA and not is_out_of_memory(error):
            trials[name] = trials[name]._replace(problem=f"{failure} ({summary(error)})")
            return None
        return future.result()

    def right() -> list[str]:
        return [name for name, trial in trials.items() if not trial.problem]

    with contextlib.ExitStack() as stack:
        for name in names:  # Some mistakes abort the compiler.
            stack.enter_context(record.marked(name, compiling=True))
        prepared, futures = submit(contest.prepare), {n: submit(contest.compile, n) for n in trials}
        concurrent.futures.wait([prepared, *futures.values()])
    prepared.result()
    programs = {name: outcome(name, "does not compile", x) for name, x in futures.items()}

    wanted = attempt(XLA, "", contest.run, programs[XLA])
    for name in right()[:-1]:
        actual = attempt(name, "raises an error", contest.run, programs[name])
        if not trials[name].problem:
            error, limit = map(float, submit(contest.compare, actual, wanted).result())
            problem = f"disagrees with XLA (by {error:.2g}, where rounding explains {limit:.2g})"
            trials[name] = Trial(name, error, None, None if error <= limit else problem)
    actual = wanted = None

    samples: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(_SAMPLES):  # They take turns, as a card's speed drifts.
        for name in right():
            timing = contest.seconds, programs[name], clock
            samples[name].append(attempt(name, "raises an error", *timing))
    for name in right():
        trials[name] = trials[name]._replace(seconds=float(statistics.median(samples[name])))
    return list(trials.values())


def timed(clock: Clock, program: Any, *arguments: Any) -> float:
    began = clock()
    jax.block_until_ready(program(*arguments))
    return clock() - began


def probe_card() -> None:
    """After an illegal access, every later call fails too."""
    np.asarray(jax.numpy.arange(4) + 1)


def require_memory(device: Any, size: int) -> None:
    """XLA's allocator would wait, and print its whole state, before it gave up."""
    found = device.memory_stats() or {}
    if found.get("bytes_limit") and size > found["bytes_limit"] - found.get("bytes_in_use", 0):
        raise MemoryError(f"the check needs {size / 1e9:.1f} GB of free memory")


def working_bytes(program: Any) -> int:
    sizes = program.memory_analysis()
    return sizes.output_size_in_bytes + sizes.temp_size_in_bytes if sizes else 0


def is_out_of_memory(error: BaseException) -> bool:
    """A kernel that wants too much shared memory is at fault itself."""
    text = str(error).lower().replace("_", " ")
    is_said = "out of memory" in text or "resource exhausted" in text
    return isinstance(error, MemoryError) or (is_said and "shared memory" not in text)


def summary(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
