"""Whether `minutes` can give a useful drafter, at the speed that this device has now."""

import math
import time

import jax
import jax.numpy as jnp

from specjax.errors import SpecjaxError
from specjax.targets import DecoderConfig
from specjax.training.estimate import drafter_size
from specjax.training.plan import Plan

# The least answer tokens and anchors that are of use, from scratch and from a trained drafter.
_FROM_SCRATCH, _FROM_INIT = (16_000, 6_000), (3_000, 1_500)
_EFFICIENCY = 0.5  # of a run's products, against one large product


def minutes_needed(
    plan: Plan, target: DecoderConfig, speed: float, *, is_warm: bool, answered: int, columns: int
) -> float:
    """At `speed` operations a second, for a store that has `answered` so many tokens already."""
    (tokens, anchors), drafter = _FROM_INIT if is_warm else _FROM_SCRATCH, plan.drafter(target)
    answering = 2 * target.active_parameter_count() * max(tokens - answered, 0)
    weights = drafter_size(plan, target) + columns * target.hidden_size
    training = 6 * weights * (plan.unroll or drafter.block_size) * anchors
    return (answering + training) / (_EFFICIENCY * speed) / 60


def check_minutes(minutes: float, needed: float, *, is_warm: bool) -> None:
    if minutes < needed:
        least = math.ceil(needed)
        raise SpecjaxError(
            f"{minutes:g} minutes are too few to {'tune' if is_warm else 'train'} this drafter. At "
            f"the speed that this device has now it needs {least}, and gains much from more. Give "
            f"--minutes {least} or more; --steps has no such limit."
        )


def measured_speed(precision: str) -> float:
    """Operations a second in a large product, on a machine that may be busy with other work."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    square, x = jax.jit(lambda x: x @ x), jnp.zeros((size, size), precision)
    square(x).block_until_ready()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < 0.3:
        square(x).block_until_ready()
        calls += 1
    return 2 * size**3 * calls / (time.perf_counter() - began)
