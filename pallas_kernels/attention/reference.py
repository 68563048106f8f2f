"""Attention and cache writes in plain `jax.numpy`: the specification, and the fallback."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.numerics import einsum
from pallas_kernels.common.records import KeyValues, Visibility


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

    # The cache and the new rows are multiplied separately: joining them would copy the cache.
    grouped = queries.reshape(batch, asked, kv_heads, -1, head_size)
    scores = [einsum("bnhgd,bhtd->bhngt", grouped, rows.keys) for rows in (cache, new)]
    scores = jnp.where(sees, jnp.concatenate(scores, axis=-1) * scale, -1e30)
    on_cache, on_new = jnp.split(jax.nn.softmax(scores).astype(queries.dtype), [capacity], axis=-1)
    mixed = einsum("bhngt,bhtd->bhngd", on_cache, cache.values)
    mixed += einsum("bhngt,bhtd->bhngd", on_new, new.values)
    return mixed.swapaxes(1, 2).reshape(queries.shape)


def append_rows(
    caches: Any,
    new: Any,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    ring: bool,
) -> Any:
    def write(old: Array, fresh: Array) -> Array:
        (batch, kv_heads, capacity, _), steps = old.shape, jnp.arange(rows.shape[1])
        slots, kept = start[:, None] + steps, steps < count[:, None]
        if ring:
            slots, kept = slots % capacity, kept & (steps >= count[:, None] - capacity)
        # Steps that are not kept get slots past the cache's end, where writes are dropped.
        slots = jnp.where(kept, slots, capacity + steps)
        row, head = jnp.arange(batch)[:, None, None], jnp.arange(kv_heads)[None, :, None]
        chosen = fresh.at[row, head, rows[:, None]].get(mode="clip")
        return old.at[row, head, slots[:, None]].set(chosen, mode="drop", unique_indices=True)

    return jax.tree.map(write, caches, new)
