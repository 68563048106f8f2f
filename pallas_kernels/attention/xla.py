"""Attention in plain XLA whose cost follows the longest row's length, and not the capacity."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from pallas_kernels.attention import reference
from pallas_kernels.common.numerics import einsum
from pallas_kernels.common.records import KeyValues, Visibility

_CHUNK = 512
LEAST_ROWS = 2 * _CHUNK
"""Up to this capacity, reading the whole cache costs less than compiling a loop."""

_Softmax = tuple[Array, Array, Array]  # the peak, and the sums of weights and of weighted values


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
) -> Float[Array, "batch asked heads head_size"]:
    """See `api.tree_attention`. The cache must hold at least one chunk."""
    batch, asked, _, head_size = queries.shape
    _, kv_heads, capacity, _ = cache.keys.shape
    grouped = queries.reshape(batch, asked, kv_heads, -1, head_size)

    def absorb(softmax: _Softmax, rows: KeyValues, sees: Bool[Array, "batch _ _"]) -> _Softmax:
        scores = einsum("bnhgd,bhtd->bhngt", grouped, rows.keys) * scale
        scores = jnp.where(sees[:, None, :, None], scores, -jnp.inf)
        peak = jnp.maximum(softmax[0], scores.max(axis=-1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(softmax[0] - peak)
        mixed = einsum("bhngt,bhtd->bhngd", weights.astype(queries.dtype), rows.values)
        return peak, softmax[1] * fade + weights.sum(-1, keepdims=True), softmax[2] * fade + mixed

    def absorb_chunk(index: Array, softmax: _Softmax) -> _Softmax:
        start = jnp.minimum(index * _CHUNK, capacity - _CHUNK)  # The last may overlap another.
        slots = start + jnp.arange(_CHUNK)
        sees = (slots >= index * _CHUNK) & (slots < visibility.length[:, None, None])
        # Without the barrier, XLA's CPU backend may convert a whole bfloat16 cache to float32.
        whole, _ = lax.optimization_barrier((cache, index))
        rows = KeyValues(*(lax.dynamic_slice_in_dim(x, start, _CHUNK, axis=2) for x in whole))
        return absorb(softmax, rows, sees)

    zeros = jnp.zeros(grouped.swapaxes(1, 2).shape, jnp.float32)
    softmax = zeros[..., :1] - 1e30, zeros[..., :1], zeros
    chunks = -(-jnp.minimum(visibility.length.max(), capacity) // _CHUNK)
    softmax = lax.fori_loop(0, chunks, absorb_chunk, softmax)
    _, total, mixed = absorb(softmax, new, visibility.mask[:, :asked])
    # The best key alone adds 1 to the total, so this changes only the queries that saw nothing.
    return (mixed / jnp.maximum(total, 0.5)).swapaxes(1, 2).reshape(queries.shape)


@tree_attention.defjvp
def _derivative(scale: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Use the reference's derivative: JAX cannot transpose a loop of unknown length."""
    whole = functools.partial(reference.tree_attention, visibility=primals[3], scale=scale)
    return jax.jvp(functools.partial(whole, window=None), primals[:3], tangents[:3])
