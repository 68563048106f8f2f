"""Merges the partial softmaxes of a split-KV attention call."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import kernel_call

EMPTY = -1e30
"""The logarithm of a sum over no keys. It is finite so that nothing computes inf - inf."""

_ELEMENTS_PER_PROGRAM = 4096


def merge_splits(
    partial: Float[Array, "splits rows head_size"],
    log_totals: Float[Array, "splits rows"],
    dtype: DTypeLike,
    *,
    interpret: bool,
) -> Float[Array, "rows head_size"]:
    """The mean of `partial` over splits, weighted by `2 ** log_totals`.

    Where a total is `EMPTY`, `partial` is not read. A row of such splits alone comes out as zero.
    """
    splits, rows, head_size = partial.shape
    per_row = pl.next_power_of_2(splits) * pl.next_power_of_2(head_size)
    row_tile = max(1, _ELEMENTS_PER_PROGRAM // per_row)
    kernel = functools.partial(_kernel, row_tile=row_tile)
    grid, out = (pl.cdiv(rows, row_tile),), jax.ShapeDtypeStruct((rows, head_size), dtype)
    return kernel_call(kernel, "merge_splits", grid, out, interpret, warps=4)(partial, log_totals)


def _kernel(partial: Ref, log_totals: Ref, out: Ref, *, row_tile: int) -> None:
    splits, rows, head_size = partial.shape
    split = jnp.arange(pl.next_power_of_2(splits))[:, None]
    row = pl.program_id(0) * row_tile + jnp.arange(row_tile)
    channel = jnp.arange(pl.next_power_of_2(head_size))

    live = (split < splits) & (row < rows)[None, :]
    logs = memory.load(log_totals, (split, row[None, :]), live, EMPTY)
    live &= logs > EMPTY
    weights = jnp.exp2(logs - jnp.max(logs, axis=0)[None, :])
    weights /= jnp.sum(weights, axis=0)[None, :]

    index = (split[:, :, None], row[None, :, None], channel[None, None, :])
    parts = memory.load(partial, index, live[:, :, None] & (channel < head_size)[None, None, :])
    merged = jnp.sum(parts * weights[:, :, None], axis=0)
    wanted = (row < rows)[:, None] & (channel < head_size)[None, :]
    memory.store(out, (row[:, None], channel[None, :]), wanted, merged.astype(out.dtype))
