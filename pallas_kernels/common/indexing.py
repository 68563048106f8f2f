"""Gathering along the second axis, with indices for each batch row."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped


def pick(
    array: Shaped[Array, "batch rows *rest"], rows: Int[Array, "batch picked"]
) -> Shaped[Array, "batch picked *rest"]:
    """`array[b, rows[b]]` for each batch row `b`, with indices clipped to the range."""
    return array.at[jnp.arange(len(array))[:, None], jnp.maximum(rows, 0)].get(mode="clip")
