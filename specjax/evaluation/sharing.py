"""One copy of a drafter's weights for all its budgets, where each would load its own."""

import jax
import jax.numpy as jnp

from specjax.engine import Engine


def sharing_weights(engine: Engine, earlier: Engine) -> Engine:
    """The same engine, holding those arrays of `earlier`'s drafter that equal its own."""
    (own, structure), theirs = jax.tree.flatten(engine.drafter), jax.tree.leaves(earlier.drafter)
    if not own or len(own) != len(theirs):
        return engine
    leaves = [
        old if jax.typeof(old) == jax.typeof(new) and jnp.array_equal(old, new) else new
        for old, new in zip(theirs, own, strict=True)
    ]
    return Engine(engine.model, jax.tree.unflatten(structure, leaves), engine.origin)
