"""Tree attention in at most two launches: partial softmaxes over shares of the keys, and a merge.

The query heads that share a key head are folded into rows, node by node, so the cache is read
once for the whole group. The grid is static. Each program works out from its batch row's length
which key tiles its queries can see, and takes an equal share of those, so the cost follows the
length or the window and not the capacity.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.attention import reference
from pallas_kernels.attention.gpu.merge import EMPTY, merge_splits
from pallas_kernels.attention.gpu.tiles import LARGEST_HEAD_BYTES, Tiles, choose_tiles
from pallas_kernels.common.numerics import product_options
from pallas_kernels.common.records import KeyValues, Visibility
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_cards import current_card
from pallas_kernels.gpu.triton_launch import float32_shape, kernel_call

_WORD = 32


class _Operands(NamedTuple):
    """The kernel's inputs: arrays outside it, references inside."""

    queries: Ref
    new_keys: Ref
    new_values: Ref
    cached_keys: Ref
    cached_values: Ref
    mask_words: Ref
    reach: Ref
    depths: Ref
    size: Ref
    length: Ref


class _Softmax(NamedTuple):
    """The state of an online softmax in base 2: the sums are relative to `2 ** peak`."""

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]
    mixed: Float[Array, "rows channels"]


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
    window: int | None,
    *,
    interpret: bool,
) -> Float[Array, "batch asked heads head_size"]:
    """See `api.tree_attention`. Heads too large for any tile go to the reference."""
    batch, asked, heads, head_size = queries.shape
    _, kv_heads, capacity, _ = cache.keys.shape
    if head_size * queries.dtype.itemsize > LARGEST_HEAD_BYTES:
        return reference.tree_attention(queries, new, cache, visibility, scale, window)
    tiles = choose_tiles(
        current_card(),
        streams=batch * kv_heads,
        rows=asked * heads // kv_heads,
        keys=min(capacity, window or capacity) + new.keys.shape[2],
        head_size=head_size,
        itemsize=queries.dtype.itemsize,
    )
    return attend_in_tiles(queries, new, cache, visibility, scale, window, tiles, interpret)


# Jitted so that a model's layers share one trace and one lowering of the kernel.
@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def attend_in_tiles(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
    window: int | None,
    tiles: Tiles,
    interpret: bool,
) -> Float[Array, "batch asked heads head_size"]:
    """`tree_attention` with the tiles given. Rows past the length or the size are never read."""
    batch, asked, heads, head_size = queries.shape
    _, kv_heads, nodes, _ = new.keys.shape
    mask, depths, size, length = visibility

    # These depend on the tree alone, so XLA computes them once for all the layers of a pass.
    if window is not None:
        mask &= depths[:, :, None] - depths[:, None, :] < window
    reach = jnp.max(jnp.where(mask, jnp.arange(1, nodes + 1), 0), axis=-1)
    operands = _Operands(queries, *new, *cache, _pack_bits(mask), reach, depths, size, length)

    # The result is rounded to the queries' type and widened again. The next product would round
    # it anyway, and XLA cancels the two casts, which saves a launch in every layer.
    partial_type = queries.dtype if tiles.splits == 1 else jnp.float32
    partials = jax.ShapeDtypeStruct((tiles.splits, *queries.shape), partial_type)
    out = [partials, float32_shape(tiles.splits, batch, asked, heads)]
    # Row tiles vary fastest: programs that read the same keys run together and share the L2.
    grid = (pl.cdiv(asked * heads // kv_heads, tiles.rows), tiles.splits, batch * kv_heads)
    kernel = functools.partial(_kernel, scale=scale, window=window, tiles=tiles)
    call = kernel_call(kernel, "tree_attention", grid, out, interpret, tiles.warps, tiles.stages)
    partial, log_totals = call(operands)
    mixed = partial.reshape(tiles.splits, -1, head_size)
    if tiles.splits > 1:
        log_totals = log_totals.reshape(tiles.splits, -1)
        mixed = merge_splits(mixed, log_totals, queries.dtype, interpret=interpret)
    return mixed.reshape(queries.shape).astype(jnp.float32)


def _pack_bits(mask: Bool[Array, "batch nodes nodes"]) -> Int[Array, "batch nodes words"]:
    """Column `j` becomes bit `j % 32` of word `j // 32`: one load per row, at any alignment."""
    batch, nodes, _ = mask.shape
    bits = jnp.pad(mask, ((0, 0), (0, 0), (0, -nodes % _WORD))).reshape(batch, nodes, -1, _WORD)
    return jnp.sum(bits.astype(jnp.int32) << jnp.arange(_WORD), axis=-1)


def _kernel(
    refs: _Operands, out: Ref, log_totals: Ref, *, scale: float, window: int | None, tiles: Tiles
) -> None:
    _, asked, heads, head_size = refs.queries.shape
    nodes = refs.new_keys.shape[2]
    _, kv_heads, capacity, _ = refs.cached_keys.shape
    group = heads // kv_heads
    split, stream = pl.program_id(1), pl.program_id(2)
    batch, kv_head = lax.div(stream, kv_heads), lax.rem(stream, kv_heads)
    row = pl.program_id(0) * tiles.rows + jnp.arange(tiles.rows)
    node, head = lax.div(row, group), kv_head * group + lax.rem(row, group)
    channel = jnp.arange(tiles.channels)[None, :]
    column = jnp.arange(tiles.keys)

    size = jnp.minimum(memory.load(refs.size, (batch,), None), nodes)
    length = memory.load(refs.length, (batch,), None)
    live = node < jnp.minimum(size, asked)

    def whole_heads(rows: Array) -> Array:
        return (
            rows[:, None] if head_size == tiles.channels else rows[:, None] & (channel < head_size)
        )

    query_index = (batch, node[:, None], head[:, None], channel)
    queries = memory.load(refs.queries, query_index, whole_heads(live))

    # These rows see positions `start:end` and nodes `:reach` at most; if all are padding, none.
    cached = jnp.minimum(length, capacity) if window is None else length
    start, end = jnp.int32(0), jnp.max(jnp.where(live, cached, 0))
    reach = jnp.minimum(jnp.max(memory.load(refs.reach, (batch, node), live)), size)
    oldest = None
    if window is not None:
        oldest = length + memory.load(refs.depths, (batch, node), live) - (window - 1)
        start = jnp.maximum(end - capacity, start)
        start = jnp.clip(jnp.min(jnp.where(live, oldest, length)), start, end)

    def read(ref: Ref, slot: Array, wanted: Array) -> Array:
        return memory.load(ref, (batch, kv_head, slot[:, None], channel), whole_heads(wanted))

    def attend_to_cache(tile: Array, softmax: _Softmax) -> _Softmax:
        slot = position = start + tile * tiles.keys + column
        wanted = position < end
        visible = wanted[None, :]
        if oldest is not None:
            visible &= position[None, :] >= oldest[:, None]
            slot = lax.rem(position, capacity)
        keys, values = read(refs.cached_keys, slot, wanted), read(refs.cached_values, slot, wanted)
        return _absorb(softmax, queries, keys, values, visible, scale)

    def attend_to_nodes(tile: Array, softmax: _Softmax) -> _Softmax:
        first = tile * tiles.keys
        slot = first + column
        words = jnp.zeros((tiles.rows, tiles.keys), jnp.int32)
        for offset in range(0, min(tiles.keys, nodes), _WORD):
            index = (batch, node, lax.div(first + offset, _WORD))
            word = memory.load(refs.mask_words, index, live & (first + offset < nodes))
            words = jnp.where(
                lax.div(column, _WORD)[None, :] == offset // _WORD, word[:, None], words
            )
        visible = (words >> (slot & (_WORD - 1))[None, :]) & 1 != 0
        keys, values = (read(ref, slot, slot < reach) for ref in (refs.new_keys, refs.new_values))
        return _absorb(softmax, queries, keys, values, visible, scale)

    # The cache's tiles and then the nodes' form one sequence, which is divided evenly among splits.
    cache_tiles = _ceil_div(end - start, tiles.keys)
    all_tiles = cache_tiles + _ceil_div(reach, tiles.keys)
    share = _ceil_div(all_tiles, tiles.splits)
    low, high = split * share, jnp.minimum((split + 1) * share, all_tiles)
    softmax = _Softmax(
        jnp.full(tiles.rows, EMPTY, jnp.float32),
        jnp.zeros(tiles.rows, jnp.float32),
        jnp.zeros((tiles.rows, tiles.channels), jnp.float32),
    )
    softmax = lax.fori_loop(low, jnp.minimum(high, cache_tiles), attend_to_cache, softmax)
    low, high = jnp.maximum(low - cache_tiles, 0), high - cache_tiles
    softmax = lax.fori_loop(low, high, attend_to_nodes, softmax)

    # The best key alone adds 1 to the total, so this changes only the rows that saw nothing.
    total = jnp.maximum(softmax.total, 0.5)
    mixed = (softmax.mixed * (1 / total)[:, None]).astype(out.dtype)
    log_total = softmax.peak + jnp.log2(total)
    memory.store(log_totals, (split, batch, node, head), node < asked, log_total)
    # A short text leaves most splits idle. The merge skips a split whose total is `EMPTY`.
    wanted = node < asked if tiles.splits == 1 else (node < asked) & (log_total > EMPTY)
    memory.store(out, (split, *query_index), whole_heads(wanted), mixed)


def _absorb(
    softmax: _Softmax,
    queries: Float[Array, "rows channels"],
    keys: Float[Array, "keys channels"],
    values: Float[Array, "keys channels"],
    visible: Bool[Array, "#rows keys"],
    scale: float,
) -> _Softmax:
    """Take one more tile of keys into the softmax."""
    product = functools.partial(lax.dot_general, **product_options(queries.dtype))
    scores = product(queries, keys, (((1,), (1,)), ((), ()))) * (scale * math.log2(math.e))
    scores = jnp.where(visible, scores, jnp.float32(-jnp.inf))
    peak = jnp.maximum(softmax.peak, jnp.max(scores, axis=1))
    weights, fade = jnp.exp2(scores - peak[:, None]), jnp.exp2(softmax.peak - peak)
    mixed = product(weights.astype(values.dtype), values, (((1,), (0,)), ((), ())))
    total = softmax.total * fade + jnp.sum(weights, axis=1)
    return _Softmax(peak, total, softmax.mixed * fade[:, None] + mixed)


def _ceil_div(count: Int[Array, ""], unit: int) -> Int[Array, ""]:
    """`count / unit`, rounded up, for a count that is not negative."""
    return lax.div(count + (unit - 1), unit)
