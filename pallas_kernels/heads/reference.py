"""`rotary_heads` in plain `jax.numpy`: the specification, and the fallback on any device."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.numerics import rms_norm
from pallas_kernels.common.records import KeyValues, Norm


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
