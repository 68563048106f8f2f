"""Checks a user's own drafter up front, since JAX's errors inside the loop are hard to read."""

from typing import Any

import jax
import jax.numpy as jnp

from specjax.core.tree import Tree
from specjax.errors import SpecjaxError
from specjax.settings import is_whole
from specjax.targets import Decoder

# These differ from each other, so that no axis passes for the batch by chance.
_BATCH, _CAPACITY = 3, 64


def check_own_drafter(drafter: Any, target: Decoder, most_nodes: int) -> Any:
    """Return the drafter if its shapes fit the `Drafter` protocol. Nothing is compiled."""

    def error(problem: str) -> SpecjaxError:
        name = getattr(drafter, "__name__", type(drafter).__name__)
        return SpecjaxError(f"The drafter {name} {problem}. See docs/extending.md.")

    if any(leaf is drafter for leaf in jax.tree.leaves(drafter)):
        raise error("is not a pytree: pass an instance of a subclass of nnx.Module")
    nodes, layers = getattr(drafter, "nodes", None), len(target.config.layers)
    if not is_whole(nodes, 0, most_nodes):
        raise error(f"needs `nodes`, its drafts in a round, from 0 to {most_nodes}")
    if not isinstance(drafter.taps, tuple) or not all(
        is_whole(tap, 0, layers - 1) for tap in drafter.taps
    ):
        raise error(f"needs `taps` to be a tuple of layers from 0 to {layers - 1}")

    def first_tree(drafter: Any, target: Decoder) -> Any:
        state = drafter.init_state(_BATCH, _CAPACITY)
        if any(jnp.shape(array)[:1] != (_BATCH,) for array in jax.tree.leaves(state)):
            raise error("needs the batch as the first axis of every array of its state")
        cache = target.init_cache(_BATCH, _CAPACITY)
        return drafter.propose(state, target, cache, cache.length)

    tree, rows = jax.eval_shape(first_tree, drafter, target), (_BATCH, drafter.nodes + 1)
    expected = [(shape, jnp.int32) for shape in (rows, rows, (_BATCH,))]
    if not isinstance(tree, Tree) or [(array.shape, array.dtype) for array in tree] != expected:
        raise error(
            f"must propose a Tree of int32 arrays: tokens and parents [batch, {rows[1]}], for the "
            "anchor and its `nodes`, and size [batch]"
        )
    return drafter
