"""Whole rounds of the decoding loop with random weights, for `gpu.py`.

A random drafter is never right, so these say what a round costs and not what it yields.
"""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import Implementation
from specjax import loop
from specjax.drafters import Lookup, Plain, Union
from specjax.drafters.block_config import TargetSizes
from specjax.drafters.kinds import KINDS, read_drafter_config
from specjax.drafters.search import Search
from specjax.runner import Flat, decode_program
from specjax.sampling import Sampler, Stop
from specjax.settings import Settings
from specjax.targets import Decoder, build_target
from specjax.weights import Precision, RandomWeights

DRAFTERS = ("plain", "dflash", "ubtree+lookup")
_NODES, _BLOCK, _DRAFT_LAYERS = 63, 16, 5


def random_target(config: dict[str, Any], kernels: Implementation) -> Decoder:
    settings = Settings({"tie_word_embeddings": True, **config}, "the target")
    return build_target(settings, RandomWeights(Precision("bfloat16", kernels)))


def random_drafter(name: str, target: Decoder, shape: dict[str, Any]) -> Any:
    """As published: 5 layers of this `shape` and blocks of 16. Its trees have 63 nodes."""
    if name == "plain":
        return Plain()
    sizes = TargetSizes(target.config.hidden_size, target.config.vocab_size, len(target.layers))
    taps = sorted({len(target.layers) * index // _DRAFT_LAYERS for index in range(_DRAFT_LAYERS)})
    values = shape | {
        "vocab_size": target.config.vocab_size,
        "num_hidden_layers": len(taps),
        "block_size": _BLOCK,
        "dflash_config": {"block_size": _BLOCK, "mask_token_id": 0, "target_layer_ids": taps},
    }
    kind, search = KINDS[name.removesuffix("+lookup")], Search(_NODES)
    config = read_drafter_config(Settings(kind.configure(values, {}), "the drafter"), sizes)
    drafter = kind(RandomWeights(target.precision), config, search)
    drafter.tabulate(target, None)
    if name.endswith("+lookup"):
        return Union([drafter, Lookup(_NODES)], search, noise_aware=True)
    return drafter


def round_arguments(target: Decoder, drafter: Any, context: int) -> tuple[Any, ...]:
    """Those of `decode_program` but the last, with `context` tokens cached and room for as many."""
    vocabulary = target.config.vocab_size
    prompt = jnp.asarray(np.random.default_rng(0).integers(0, vocabulary, (1, context), np.int32))
    state = loop.start(target, drafter, prompt, jnp.array([context]), 2 * context)
    state = state._replace(cache=state.cache._replace(length=state.prompt_length))
    return Flat.of((target, drafter)), Sampler.create(), Stop.create(vocabulary, context), state


def lower_rounds(arguments: tuple[Any, ...]) -> jax.stages.Lowered:
    return decode_program.lower(*arguments, np.int32(1))


def seconds_per_round(program: Any, arguments: tuple[Any, ...], rounds: int) -> float:
    """The median of five calls, as an `Engine` makes them."""

    def sample() -> float:
        state = jax.block_until_ready(jax.tree.map(jnp.copy, arguments[-1]))
        began = time.perf_counter()
        done = int(program(*arguments[:-1], state, np.int32(rounds)).round_count[0])
        return (time.perf_counter() - began) / done

    return statistics.median([sample() for _ in range(6)][1:])
