"""Tree attention in two launches: partial softmaxes over shares of the keys, and XLA's merge.

The query heads that share a key head are folded into rows, so the cache is read once for the whole
group. The grid is static. Each program works out from its batch row's length which tiles of keys
exist, and takes an equal share of those, so the cost follows the length and not the capacity.

The cache's full tiles are streamed. Its last one and the nodes' pass through registers, where the
rows that do not exist become zeros: a weight of zero would not cancel a NaN.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from pallas_kernels.attention import reference
from pallas_kernels.attention.gpu.tiles import Tiles, choose_tiles
from pallas_kernels.common.records import KeyValues, Visibility
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Ref, Stream, launch, plgpu, stream, swizzled
from pallas_kernels.gpu.operation import Operation, random_like, with_rows
from pallas_kernels.gpu.registers import Layouts, iota, per_row

_EMPTY = -1e30  # the logarithm of a sum over no keys, finite so that nothing computes inf - inf
_PIECE = 16  # the rows in which a tree that is smaller than a tile is copied
_RUN = 64  # the channels that are in registers at once


class _Softmax(NamedTuple):
    """The state of an online softmax in base 2: the sums are relative to `2 ** peak`."""

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]
    mixed: Float[Array, "rows channels"]


def _kernel(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    *,
    scale: float,
    window: int | None,
    card: Card,
    tiles: Tiles,
) -> Float[Array, "batch asked heads head_size"]:
    (batch, asked, heads, size), (_, kv_heads, nodes, _) = queries.shape, new.keys.shape
    group, (mask, depths, live, length) = heads // kv_heads, visibility
    rows, count = group * asked, pl.cdiv(group * asked, tiles.rows)

    def by_row(x: Array) -> Array:
        """From nodes to rows. It depends on the tree alone, so XLA shares it among the layers."""
        x = jnp.tile(x[:, :asked].astype(jnp.int32), (1, group, 1))
        return jnp.pad(x, ((0, 0), (0, count * tiles.rows - rows), (0, 0)))

    if window is not None:
        mask &= depths[:, :, None] - depths[:, None, :] < window
    folded = queries.swapaxes(1, 2).reshape(batch, kv_heads, rows, size)
    inputs = {
        "queries": registers.padded_rows(folded, tiles.rows),
        "new": [
            registers.padded_rows(x, tiles.keys if nodes > tiles.keys else _PIECE)
            for x in new
            if x.shape[3]
        ],
        "cache": [x for x in cache if x.shape[3]],
        "mask": by_row(jnp.pad(mask, ((0, 0), (0, 0), (0, -nodes % tiles.keys)))),
        "ages": None if window is None else by_row(window - depths[..., None])[..., 0],
        "size": jnp.minimum(live, nodes),
        "length": length,
    }
    shape = (tiles.splits, batch, kv_heads, count * tiles.rows)
    outputs = {
        "partial": jax.ShapeDtypeStruct((*shape, size), queries.dtype),
        "log_totals": jax.ShapeDtypeStruct(shape, jnp.float32),
    }
    # Row tiles vary fastest: programs that read the same keys run together and share the L2.
    grid = {"stream": batch * kv_heads, "split": tiles.splits, "tile": count}
    held = plgpu.SMEM((tiles.rows, size), queries.dtype, transforms=swizzled(queries.dtype))
    body = functools.partial(_program, scale=scale * math.log2(math.e), card=card, tiles=tiles)
    found = launch(body, "tree_attention", card, grid, inputs, outputs, scratch={"held": held})
    mixed = _merged(found["partial"][..., :rows, :], found["log_totals"][..., :rows])
    return mixed.reshape(batch, heads, asked, size).swapaxes(1, 2)


def _merged(
    partial: Float[Array, "splits *rows head_size"], log_totals: Float[Array, "splits *rows"]
) -> Float[Array, "*rows head_size"]:
    """Unrolled, so that XLA makes one launch of it and of what follows up to the next product."""
    # The zeros make each weight belong to one channel. XLA would find a row's in another launch.
    logs = list(log_totals[..., None] + 0 * partial)
    peak = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    terms = (weight * part for weight, part in zip(weights, partial, strict=True))
    return functools.reduce(jnp.add, terms) / functools.reduce(jnp.add, weights)


def _program(refs: SimpleNamespace, *, scale: float, card: Card, tiles: Tiles) -> None:
    _, kv_heads, capacity, size = refs.cache[0].shape
    dtype, shape = refs.held.dtype, (tiles.rows, tiles.keys)
    layouts, runs = Layouts.shared(card, tiles.rows, dtype), range(0, size, _RUN)
    at = batch, _ = lax.div(refs.stream, kv_heads), lax.rem(refs.stream, kv_heads)
    own, nodes = pl.ds(refs.tile * tiles.rows, tiles.rows), refs.size[batch]
    length = jnp.where(nodes > 0, refs.length[batch], 0)
    cached = jnp.minimum(length, capacity)

    def copy_rows(source: Ref, first: Index, end: Index, buffer: Ref) -> None:
        stored, piece = source.shape[2], buffer.shape[0]
        piece = _PIECE if registers.FEW_ROWS < stored < piece else piece
        layout = Layouts.of(piece).sums
        for row, channel in itertools.product(range(0, buffer.shape[0], piece), runs):
            run, start = pl.ds(channel, _RUN), jnp.minimum(first + row, stored - piece)
            tile = registers.load_rows(source.at[*at, :, run], start, piece, layout)
            tile = jnp.where(
                first + row + iota(tile.shape, 0, layout) < end, tile, jnp.zeros_like(tile)
            )
            registers.store(buffer.at[pl.ds(row, piece), run], tile)

    def sees_cache(first: Array) -> Bool[Array, "rows keys"]:
        slot = first + iota(shape, 1, layouts.sums)
        if refs.ages is None:
            return slot < cached
        age = lax.rem(length + capacity - 1, capacity) + 1 - slot
        oldest = registers.load(refs.ages.at[batch, own], layouts.sums.reduce(1))
        return (slot < cached) & (jnp.where(age > 0, age, age + capacity) < per_row(oldest, slot))

    def absorb(softmax: _Softmax, buffers: Sequence[Ref], sees: Array) -> _Softmax:
        multiply = functools.partial(registers.multiply_shared, card)
        scores, span = (
            registers.full(shape, 0, layouts.sums),
            size if size * dtype.itemsize <= 256 else _RUN,
        )
        for run in (pl.ds(channel, span) for channel in range(0, size, span)):
            queries = plgpu.load(refs.held.at[:, run], layout=layouts.left)
            scores = multiply(scores, queries, buffers[0].at[:, run], transposed=True)
        scores = jnp.where(sees, scores * scale, 2 * _EMPTY)
        peak = jnp.maximum(softmax.peak, scores.max(axis=1))
        weights, fade = jnp.exp2(scores - per_row(peak, scores)), jnp.exp2(softmax.peak - peak)
        left = registers.relayout(weights.astype(dtype), layouts.sums, layouts.left)
        faded = softmax.mixed * per_row(fade, softmax.mixed)
        mixed = multiply(faded, left, buffers[-1], transposed=False)
        return _Softmax(peak, softmax.total * fade + weights.sum(axis=1), mixed)

    # The full tiles, the last one and the nodes' form a sequence, which the splits share evenly.
    full = lax.div(cached, tiles.keys)
    every = full + 1 + lax.div(nodes + tiles.keys - 1, tiles.keys)
    share = lax.div(every + tiles.splits - 1, tiles.splits)
    low, high = refs.split * share, jnp.minimum((refs.split + 1) * share, every)

    def absorb_full(step: Array, buffers: Sequence[Ref], softmax: _Softmax) -> _Softmax:
        return absorb(softmax, buffers, sees_cache((low + step) * tiles.keys))

    def absorb_copy(index: Array, softmax: _Softmax, *buffers: Ref) -> _Softmax:
        slot = jnp.minimum(full * tiles.keys, capacity - tiles.keys)  # It may overlap a full tile.
        node = jnp.maximum(index - full - 1, 0) * tiles.keys
        for old, fresh, buffer in zip(refs.cache, refs.new, buffers, strict=True):
            pl.when(index == full)(functools.partial(copy_rows, old, slot, cached, buffer))
            pl.when(index > full)(functools.partial(copy_rows, fresh, node, nodes, buffer))
        if card.has_wgmma:
            plgpu.commit_smem()
        unseen = jnp.where(index == full, full * tiles.keys, capacity)  # the first such slot
        in_cache = sees_cache(slot) & (slot + iota(shape, 1, layouts.sums) >= unseen)
        related = registers.load(refs.mask.at[batch, own, pl.ds(node, tiles.keys)], layouts.sums)
        return absorb(softmax, buffers, in_cache | (related * jnp.int32(index > full) != 0))

    def absorb_rest(index: Array, softmax: _Softmax) -> _Softmax:
        buffer = plgpu.SMEM((tiles.keys, size), dtype, transforms=swizzled(dtype))
        body = functools.partial(absorb_copy, index, softmax)
        return pl.run_scoped(body, *[buffer] * len(refs.cache))

    copy_rows(refs.queries, own.start, refs.queries.shape[2], refs.held)
    peak, total = (registers.full((tiles.rows,), x, layouts.sums.reduce(1)) for x in (_EMPTY, 0))
    softmax = _Softmax(peak, total, registers.full((tiles.rows, size), 0, layouts.sums))
    streams = [
        Stream(ref, (tiles.keys, size), lambda step: (*at, (low + step) * tiles.keys, 0))
        for ref in refs.cache
    ]
    steps = jnp.maximum(jnp.minimum(high, full) - low, 0)
    softmax = stream(card, streams, steps, tiles.stages, absorb_full, softmax)
    peak, total, mixed = lax.fori_loop(jnp.maximum(low, full), high, absorb_rest, softmax)
    # The best key alone adds 1 to the total, so this changes only the rows that saw nothing.
    total = jnp.maximum(total, 0.5)
    registers.store(refs.partial.at[refs.split, *at, own], mixed * per_row(1 / total, mixed))
    registers.store(refs.log_totals.at[refs.split, *at, own], peak + jnp.log2(total))


def _twin(
    queries: Array, new: KeyValues, cache: KeyValues, seen: Visibility, **named: Any
) -> Array:
    return reference.tree_attention(queries, new.with_values(), cache.with_values(), seen, **named)


def _example(
    key: Array,
    queries: Any,
    new: KeyValues,
    cache: KeyValues,
    *_: Any,
    window: int | None,
    **__: Any,
) -> Any:
    """A binary tree, after caches that are half full on average, or rings that have wrapped."""
    batch, capacity, nodes = cache.keys.shape[0], cache.keys.shape[2], new.keys.shape[2]
    mask = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        mask[node] |= mask[(node - 1) // 2]
    masks, depths = (
        jnp.repeat(jnp.asarray(x)[None], batch, 0) for x in (mask, mask.sum(1, "i4") - 1)
    )
    lengths = jax.random.randint(key, (batch,), capacity // 4, 3 * capacity // 4)
    lengths += capacity * (window == capacity)
    queries, new, cache = random_like(key, (queries, new, cache))
    # Sharp scores, so that a result depends on single keys and does not vanish in their mean.
    return 3 * queries, new, cache, Visibility(masks, depths, jnp.full(batch, nodes), lengths)


def _checked_at(queries: Any, new: KeyValues, cache: KeyValues, seen: Any) -> tuple[Any, ...]:
    """The twin holds all scores at once, for which a long cache would leave no room."""
    return queries, new, with_rows(cache, 8192), seen


def _tolerance(queries: Any, *_: Any, **__: Any) -> float:
    return 5e-5 if queries.dtype == jnp.float32 else 2e-2  # TF32 would miss the first by far.


attention = Operation(
    "tree_attention", _twin, _kernel, choose_tiles, _example, _tolerance, checked_at=_checked_at
)
