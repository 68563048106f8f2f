"""Heads in plain `jax.numpy`: the specification, and the fallback on any device."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.numerics import rms_norm
from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.heads.records import HeadLayout, HeadNorms, Heads


def split_heads(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    layout: HeadLayout,
    norms: HeadNorms,
    rotary: Callable[..., tuple[Array, KeyValues]],
) -> Heads:
    """What follows the product in `api.project_heads`. `rotary` stands for `rotary_heads`."""
    (heads, kv_heads, head_size), rows, gates = layout[:3], projected.shape[:2], None
    if layout.gated and heads:
        pairs, rest = jnp.split(projected, [2 * heads * head_size], axis=-1)
        queries, gates = jnp.unstack(pairs.reshape(*rows, heads, 2, head_size), axis=3)
        projected = jnp.concatenate([queries.reshape(*rows, -1), rest], axis=-1)
    if layout.keys_as_values and kv_heads:
        projected = jnp.concatenate([projected, projected[..., -kv_heads * head_size :]], axis=-1)
    named = dict(zip(("query_norm", "key_norm", "value_norm"), norms, strict=True))
    queries, new = rotary(projected, cos, sin, **named, kv_heads=kv_heads, head_size=head_size)
    return Heads(queries, new, gates)


def rotary_heads(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    query_norm: Norm | None,
    key_norm: Norm | None,
    value_norm: Norm | None,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike,
) -> tuple[Float[Array, "batch nodes heads head_size"], KeyValues]:
    # XLA takes a sine for cheap and would compute it again for each head, but never a quotient.
    one = cos * 0 + 1
    cos, sin = cos / one, sin / one

    def rotate(x: Array, norm: Norm | None) -> Array:
        if norm is not None:
            x = rms_norm(x, norm)
        first, second = jnp.split(x[..., : 2 * cos.shape[-1]], 2, axis=-1)
        c, s = cos[:, :, None], sin[:, :, None]
        turned = jnp.concatenate([first * c - second * s, second * c + first * s], axis=-1)
        if rest := head_size - turned.shape[-1]:
            # Pad and select, because XLA fails on a GPU if the unrotated channels are concatenated
            # too, and miscompiles an in-place update on a CPU.
            padded = jnp.pad(turned, [(0, 0)] * 3 + [(0, rest)])
            turned = jnp.where(jnp.arange(head_size) < turned.shape[-1], padded, x)
        return turned.astype(dtype)

    every = projected.reshape(*projected.shape[:2], -1, head_size)
    heads = every.shape[2] - 2 * kv_heads
    queries, keys, values = jnp.split(every, [heads, heads + kv_heads], axis=2)
    if value_norm is not None:
        values = rms_norm(values, value_norm)
    new = KeyValues(rotate(keys, key_norm).swapaxes(1, 2), values.astype(dtype).swapaxes(1, 2))
    return rotate(queries, query_norm), new
