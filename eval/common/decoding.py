"""Prompts, drafters and arguments for the benchmarks that decode."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax import Engine, core
from specjax.core.tree import pick
from specjax.evaluation.prompt_sets import first_prompts, open_prompts
from specjax.serving import programs


class DecodeCall(NamedTuple):
    """The arguments of `programs.decode_program`."""

    models: programs.FlatModules
    sampler: core.Sampler
    stop: core.Stop
    state: core.State
    max_rounds: np.int32
    min_active: np.int32 = np.int32(1)


def prefilled(
    engine: Engine, prompt: Sequence[int], capacity: int, rounds: int, temperature: float = 0.0
) -> DecodeCall:
    """A call that runs `rounds` rounds after a prompt. No token ends the reply."""
    models = programs.FlatModules.of((engine.target, engine.drafter))
    sampler = core.Sampler.create(temperature=temperature)
    stop = core.Stop.create(engine.vocab_size, capacity)
    state = programs.prefill_program(models, sampler, stop, *programs.padded([prompt], 1, capacity))
    return DecodeCall(models, sampler, stop, state, np.int32(rounds))


def mixed_prompts(
    engine: Engine, files: Sequence[str], limit: int, max_new_tokens: int
) -> list[list[int]]:
    """The first prompt of each file, then the second of each, up to `limit` of each."""
    sets = first_prompts(engine, open_prompts(files), {"max_new_tokens": max_new_tokens}, limit)
    return [ids for some in itertools.zip_longest(*sets.values()) for ids in some if ids]


def with_lookup(drafter: str) -> dict[str, Any]:
    """The arguments of `with_drafter` that join a drafter with lookup, as the default is."""
    if drafter in ("auto", "lookup"):
        return {"drafter": drafter}
    return {"drafter": [drafter, "lookup"], "noise_aware": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KnownText:
    """A drafter that proposes chains from given texts, at no cost.

    A request's state is the index of its text, which prefill sets to the prompt's first token.
    """

    texts: Int[Array, "texts length"]
    nodes: int = dataclasses.field(metadata={"static": True})
    taps = ()

    def init_state(self, batch: int, capacity: int) -> Int[Array, " batch"]:
        return jnp.zeros(batch, jnp.int32)

    def observe(self, state: Array, target: Any, accepted: core.Accepted) -> Array:
        return jnp.where(accepted.start == 0, accepted.tokens[:, 0], state)

    def propose(self, state: Array, target: Any, cache: core.Cache, anchor: Array) -> core.Tree:
        tokens = pick(self.texts[state], cache.length[:, None] + jnp.arange(1 + self.nodes))
        return core.Tree.chain(tokens.at[:, 0].set(anchor))
