"""How the benchmarks compile and time their programs."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp


def compile_all(lowered: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Compile in parallel, and finish before anything is timed."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda program: program.compile(), lowered))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds until the result of one call is ready, and that result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began, result


def timed_on_copy(program: Callable[..., Any], models: Any, *inputs: Any) -> tuple[float, Any]:
    """`timed` for a program that donates its inputs. Copying them is not counted."""
    return timed(program, models, *jax.block_until_ready(jax.tree.map(jnp.copy, inputs)))


def seconds_per_call(sample_seconds: float, function: Callable[..., Any], *arguments: Any) -> float:
    """The median of five samples. Each queues enough calls to hide the wait for the last."""

    def queue(calls: int) -> Any:
        for _ in range(calls - 1):
            function(*arguments)
        return function(*arguments)

    timed(queue, 1)
    calls = 1 + int(sample_seconds / timed(queue, 1)[0])
    return statistics.median(timed(queue, calls)[0] / calls for _ in range(5))


def take_turns(measure: Callable[[Any], Any], arms: Sequence[Any], repeats: int) -> list[list[Any]]:
    """Each arm's measurements. The order rotates, so that a drifting machine is fair to all."""
    results: list[list[Any]] = [[] for _ in arms]
    for repeat in range(repeats):
        for turn in range(len(arms)):
            index = (repeat + turn) % len(arms)
            results[index].append(measure(arms[index]))
    return results


def device_bandwidth(size: int, sample_seconds: float) -> float:
    """Bytes a second, reading an array of `size` bytes, which no cache should hold."""
    data = jax.random.bits(jax.random.key(4), (1024, size // 4096), jnp.uint32)
    return data.nbytes / seconds_per_call(sample_seconds, jax.jit(lambda x: x.max(axis=1)), data)
