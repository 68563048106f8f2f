"""Timers for programs that run on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds until the result of one call is ready, and that result."""
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began, result


def seconds_per_call(sample_seconds: float, function: Callable[..., Any], *arguments: Any) -> float:
    """The median of five samples. Each queues enough calls to hide the wait for the last."""

    def queue(calls: int) -> Any:
        for _ in range(calls - 1):
            function(*arguments)
        return function(*arguments)

    timed(queue, 1)
    calls = 1 + int(sample_seconds / timed(queue, 1)[0])
    return statistics.median(timed(queue, calls)[0] / calls for _ in range(5))
