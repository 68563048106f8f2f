"""How the benchmarks time a compiled call, and the device's memory."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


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


def device_bandwidth(size: int, sample_seconds: float) -> float:
    """Bytes a second, reading an array of `size` bytes, which no cache should hold."""
    data = jax.random.bits(jax.random.key(4), (1024, size // 4096), jnp.uint32)
    return data.nbytes / seconds_per_call(sample_seconds, jax.jit(lambda x: x.max(axis=1)), data)
