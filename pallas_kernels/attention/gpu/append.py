"""Writes a path's keys and values into the cache in one launch, in place."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.common.records import KeyValues
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import kernel_call

_STEPS_PER_PROGRAM = 8


@functools.partial(jax.jit, static_argnames=("ring", "interpret"))
def append_rows(
    cache: KeyValues,
    new: KeyValues,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    ring: bool,
    *,
    interpret: bool,
) -> KeyValues:
    """See `api.append_rows`."""
    (batch, kv_heads, capacity, _), path = cache.keys.shape, rows.shape[1]
    tile = min(pl.next_power_of_2(path), _STEPS_PER_PROGRAM)

    def kernel(_: Ref, new: KeyValues, start: Ref, rows: Ref, count: Ref, *out: Ref) -> None:
        head, row = pl.program_id(1), pl.program_id(2)
        step = (pl.program_id(0) * tile + jnp.arange(tile))[:, None]
        end, slot = memory.load(count, (row,), None), memory.load(start, (row,), None) + step
        kept = (step < jnp.minimum(end, path)) & (
            step >= end - capacity if ring else slot < capacity
        )
        if ring:  # The interpreter writes masked lanes back, so each needs a slot of its own.
            slot = jnp.where(kept, lax.rem(slot, capacity), capacity + step)
        node = jnp.clip(memory.load(rows, (row, step), kept), 0, new.keys.shape[2] - 1)
        for source, target in zip(new, out, strict=True):
            channel = jnp.arange(pl.next_power_of_2(target.shape[3]))[None, :]
            live = kept & (channel < target.shape[3])
            fresh = memory.load(source, (row, head, node, channel), live)
            memory.store(target, (row, head, slot, channel), live, fresh.astype(target.dtype))

    grid, warps = (pl.cdiv(path, tile), kv_heads, batch), 4 if tile > 1 else 1
    out = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in cache]
    call = kernel_call(kernel, "append_rows", grid, out, interpret, warps, aliases={0: 0, 1: 1})
    return KeyValues(*call(cache, new, start, rows, count))
