"""A sum over rows and its gradient, with only a chunk of the rows in memory at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def chunked_sum(
    terms: Callable[[Any, Any, Any], tuple[Array, Any]],
    shared: Any,
    rows: Any,
    given: Any,
    chunk: int,
) -> tuple[Float[Array, ""], Any]:
    """`terms(shared, rows, given)`, summed over chunks of at most `chunk` rows.

    The result has gradients for `shared` and `rows`. They are taken with each chunk's value, so no
    chunk is kept or computed twice. Rows whose `given` is all zeros must add nothing.
    """
    count = -(-len(jax.tree.leaves(rows)[0]) // chunk)
    if count == 1:
        return terms(shared, rows, given)

    def split(array: Array) -> Array:
        padding = [(0, -len(array) % count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, -1, *array.shape[1:])

    inputs = shared, jax.tree.map(split, rows)
    fixed = lax.stop_gradient(inputs)
    each = functools.partial(jax.value_and_grad(terms, argnums=(0, 1), has_aux=True), fixed[0])

    def add(slope: Any, pieces: Any) -> tuple[Any, Any]:
        result, (shared_slope, row_slope) = each(*pieces)
        return jax.tree.map(jnp.add, slope, shared_slope), (result, row_slope)

    shared_slope, (results, row_slopes) = lax.scan(
        add, jax.tree.map(jnp.zeros_like, fixed[0]), (fixed[1], jax.tree.map(split, given))
    )
    total, extras = jax.tree.map(lambda x: x.sum(0), results)
    # Terms whose value is zero and whose gradients are the slopes.
    for slope, live, dead in zip(
        *map(jax.tree.leaves, ((shared_slope, row_slopes), inputs, fixed)), strict=True
    ):
        total += jnp.sum(slope * (live - dead))
    return total, extras
