"""How the benchmarks compile and time their programs."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from specjax.doctor.timing import timed


def compile_all(lowered: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Compile in parallel, and finish before anything is timed."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda program: program.compile(), lowered))


def timed_on_copy(program: Callable[..., Any], models: Any, *inputs: Any) -> tuple[float, Any]:
    """`timed` for a program that donates its inputs. Copying them is not counted."""
    return timed(program, models, *jax.block_until_ready(jax.tree.map(jnp.copy, inputs)))


def take_turns(measure: Callable[[Any], Any], arms: Sequence[Any], repeats: int) -> list[list[Any]]:
    """Each arm's measurements. The order rotates, so that a drifting machine is fair to all."""
    results: list[list[Any]] = [[] for _ in arms]
    for repeat in range(repeats):
        for turn in range(len(arms)):
            index = (repeat + turn) % len(arms)
            results[index].append(measure(arms[index]))
    return results
