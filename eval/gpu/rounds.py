"""Whole rounds of the decoding loop with random weights, for `gpu.py`.

A random drafter is never right, so these say what a round costs and not what it yields. One that
runs token by token takes as many passes as its nearly flat logits leave worthwhile.
"""

import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from eval.common.timing import time_rounds

from specjax.core import loop
from specjax.core.sampling import Sampler, Stop
from specjax.serving.programs import FlatModules, decode_program
from specjax.targets import Decoder


def round_arguments(target: Decoder, drafter: Any, context: int) -> tuple[Any, ...]:
    """Those of `decode_program` but the last, with `context` tokens cached and room for as many."""
    vocabulary = target.config.vocab_size
    prompt = jnp.asarray(np.random.default_rng(0).integers(0, vocabulary, (1, context), np.int32))
    state = loop.start(target, drafter, prompt, jnp.array([context]), 2 * context)
    state = state._replace(cache=state.cache._replace(length=state.prompt_length))
    return (
        FlatModules.of((target, drafter)),
        Sampler.create(),
        Stop.create(vocabulary, context),
        state,
    )


def lower_rounds(arguments: tuple[Any, ...]) -> jax.stages.Lowered:
    return decode_program.lower(*arguments, np.int32(1))


def seconds_per_round(program: Any, arguments: tuple[Any, ...], rounds: int) -> float:
    """The median of five calls, as an `Engine` makes them."""

    def sample() -> float:
        seconds, state = time_rounds(program, arguments, rounds)
        return seconds / int(state.round_count[0])

    return statistics.median([sample() for _ in range(6)][1:])
