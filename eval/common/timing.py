"""How the benchmarks time a compiled call, and the device's memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def seconds_per_call(sample_seconds: float, function: Callable[..., Any], *arguments: Any) -> float:
    """The median of five samples. Each queues enough calls to hide the wait for the last."""

    def sample(calls: int) -> float:
        began, result = time.perf_counter(), None
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - began) / calls

    sample(1)
    calls = 1 + int(sample_seconds / sample(1))
    return statistics.median(sample(calls) for _ in range(5))


def time_rounds(program: Any, arguments: tuple[Any, ...], rounds: int) -> tuple[float, Any]:
    """The seconds of one call of `decode_program`, on a copy of the state, and the state after."""
    *others, state = arguments
    state, limit = jax.block_until_ready(jax.tree.map(jnp.copy, state)), np.int32(rounds)
    began = time.perf_counter()
    state = program(*others, state, limit)
    state.round_count.block_until_ready()
    return time.perf_counter() - began, state


def device_bandwidth(size: int, sample_seconds: float) -> float:
    """Bytes a second, reading an array of `size` bytes, which no cache should hold."""
    data = jax.random.bits(jax.random.key(4), (1024, size // 4096), jnp.uint32)
    return data.nbytes / seconds_per_call(sample_seconds, jax.jit(lambda x: x.max(axis=1)), data)
