"""The functional core inside a user's own `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from specjax import core
from specjax.core.tree import select_tree
from specjax.drafters import search


def padded(prompts):
    array = np.zeros((len(prompts), max(map(len, prompts))), np.int32)
    for row, prompt in zip(array, prompts, strict=True):
        row[: len(prompt)] = prompt
    return jnp.asarray(array), jnp.array([len(prompt) for prompt in prompts])


@functools.partial(jax.jit, static_argnames=("capacity", "chunk"))
def prefilled(target, drafter, sampler, stop, prompts, lengths, capacity, chunk=16):
    state = core.start(target, drafter, prompts, lengths, capacity)
    return core.prefill(target, drafter, sampler, stop, state, chunk)


generate = jax.jit(core.generate)
step = jax.jit(core.step)


def new_tokens(state, row=0):
    first, last = int(state.prompt_length[row]), int(state.cache.length[row])
    return np.asarray(state.tokens)[row, first : last + 1].tolist()


def rounds_of(state, row=0):
    return np.asarray(state.rounds)[row, : int(state.round_count[row])].tolist()


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def best_tree(anchor, logits, nodes, width, floor=-np.inf):
    """DDTree's tree for these logits."""
    found = search.independent(logits[:, :nodes], min(width or nodes, nodes))
    return select_tree(anchor, found, nodes, floor)[0]
