"""Every operation in plain `jax.numpy`: the specification, and the fallback on any device.

The contracts are in `ops`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.records import KeyValues, Norm, Visibility

_MANY_ROWS = 128


def rms_norm(x: Float[Array, "*rows width"], norm: Norm) -> Float[Array, "*rows width"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.eps) * norm.weight


def activate(gate: Float[Array, "*shape"], gelu: bool) -> Float[Array, "*shape"]:
    return jax.nn.gelu(gate, approximate=True) if gelu else jax.nn.silu(gate)


def linear(
    x: Float[Array, "batch nodes inputs"],
    weight: Float[Array, "rows inputs"],
    norm: Norm | None,
    bias: Float[Array, " kept"] | None,
    gated: bool,
    residual: Float[Array, "batch nodes outputs"] | None,
    skipped: int = 0,
    gelu: bool = False,
) -> Float[Array, "batch nodes outputs"]:
    if norm is not None:
        x = rms_norm(x, norm)
    # XLA copies a slice of the weight, which pays only for many inputs, as in training.
    if x.shape[0] * x.shape[1] >= _MANY_ROWS:
        weight, skipped = weight[skipped:], 0
    y = _product(x.astype(weight.dtype), weight)[..., skipped:]
    if bias is not None:
        y += bias
    if gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = activate(gate, gelu) * up
    return y if residual is None else residual + y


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
            # XLA fails on a GPU if the rest is concatenated too, and on a CPU it gets an update in
            # place wrong.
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


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
    window: int | None,
) -> Float[Array, "batch asked heads head_size"]:
    batch, asked, _, head_size = queries.shape
    _, kv_heads, capacity, _ = cache.keys.shape
    depths, length = visibility.depths, visibility.length[:, None, None]

    sees_cache = jnp.broadcast_to(jnp.arange(capacity) < length, (batch, asked, capacity))
    sees_new = visibility.mask[:, :asked]
    if window is not None:
        age = (length - 1 - jnp.arange(capacity)) % capacity + 1
        sees_cache &= age + depths[:, :asked, None] < window
        sees_new &= depths[:, :asked, None] - depths[:, None, :] < window
    sees = jnp.concatenate([sees_cache, sees_new], axis=-1)[:, None, :, None]

    # The cache and the new rows are multiplied apart, because joining them would copy the cache.
    grouped = queries.reshape(batch, asked, kv_heads, -1, head_size)
    scores = [einsum("bnhgd,bhtd->bhngt", grouped, rows.keys) for rows in (cache, new)]
    scores = jnp.where(sees, jnp.concatenate(scores, axis=-1) * scale, -1e30)
    on_cache, on_new = jnp.split(jax.nn.softmax(scores).astype(queries.dtype), [capacity], axis=-1)
    mixed = einsum("bhngt,bhtd->bhngd", on_cache, cache.values)
    mixed += einsum("bhngt,bhtd->bhngd", on_new, new.values)
    return mixed.swapaxes(1, 2).reshape(queries.shape)


def append_rows(
    cache: KeyValues,
    new: KeyValues,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    ring: bool,
) -> KeyValues:
    batch, kv_heads, capacity, _ = cache.keys.shape
    steps = jnp.arange(rows.shape[1])
    slots, kept = start[:, None] + steps, steps < count[:, None]
    if ring:
        slots, kept = slots % capacity, kept & (steps >= count[:, None] - capacity)
    # The other steps aim beyond the cache and are dropped.
    slots = jnp.where(kept, slots, capacity + steps)
    row, head = jnp.arange(batch)[:, None, None], jnp.arange(kv_heads)[None, :, None]

    def write(old: Array, fresh: Array) -> Array:
        chosen = fresh.at[row, head, rows[:, None]].get(mode="clip")
        return old.at[row, head, slots[:, None]].set(chosen, mode="drop", unique_indices=True)

    return KeyValues(write(cache.keys, new.keys), write(cache.values, new.values))


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
) -> Float[Array, " rows"]:
    falling = jnp.sort(scores, axis=-1, descending=True)
    kth = jnp.take_along_axis(falling, jnp.clip(top_k - 1, 0, scores.shape[1] - 1)[:, None], axis=1)
    kept = (top_k[:, None] == 0) | (falling >= kth)
    probabilities = jax.nn.softmax(jnp.where(kept, falling, -jnp.inf))
    mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
    kept &= (top_p[:, None] >= 1) | (mass_before < top_p[:, None])
    cutoff = jnp.min(jnp.where(kept, falling, falling[:, :1]), axis=-1)
    return jnp.where((top_k > 0) | (top_p < 1), cutoff, -jnp.inf)


def einsum(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left, right, **product_options(left.dtype))


def product_options(dtype: DTypeLike) -> dict[str, Any]:
    """For a product summed in float32. Float32 operands stay float32 on a GPU, never TF32."""
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return {"precision": precision, "preferred_element_type": jnp.float32}


def _product(x: Array, weight: Array) -> Array:
    def direct(x: Array, weight: Array) -> Array:
        return einsum("bni,oi->bno", x, weight)

    def doubled(x: Array, weight: Array) -> Array:
        return direct(jnp.pad(x, ((0, 0), (0, 1), (0, 0))), weight)[:, :1]

    if x.shape[:2] == (1, 1) and x.dtype == jnp.bfloat16:
        # XLA's CPU product of exactly one bfloat16 row is several times slower than that of two.
        return lax.platform_dependent(x, weight, cpu=doubled, default=direct)
    return direct(x, weight)
