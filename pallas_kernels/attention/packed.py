"""Attention for training: many blocks, each of which sees its own stretch of a shared context.

Where the scores are many, they exist only a tile at a time and the gradient computes them again.
Tiles that no block of a group sees are skipped, so blocks should be in the order of the context.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.numerics import einsum
from pallas_kernels.common.records import KeyValues, Packed, Visibility

_UNSEEN = -1e30
_TILES = 8  # at least, across a row and within the limit on scores
_WIDEST_TILE = 512


class _Asking(NamedTuple):
    """Queries, and the positions from `first` up to `end` that each sees."""

    queries: Float[Array, "batch kv_heads asking head_size"]
    first: Int[Array, "batch 1 asking 1"]
    end: Int[Array, "batch 1 asking 1"]


class _Softmax(NamedTuple):
    """The sums of weights and of weighted values, relative to a peak that has no gradient."""

    peak: Float[Array, "*queries 1"]
    total: Float[Array, "*queries 1"]
    mixed: Float[Array, "*queries head_size"]


def tree_attention(
    queries: Float[Array, "blocks asked heads head_size"],
    new: KeyValues,
    context: Packed,
    visibility: Visibility,
    scale: float,
    window: int | None,
) -> Float[Array, "blocks asked heads head_size"]:
    """See `api.tree_attention`."""
    (batch, kv_heads, _, size), asked = context.keys.shape, queries.shape[1]
    depths, sees = visibility.depths, visibility.mask[:, :asked]
    first = context.start.reshape(-1, 1)
    end = first + visibility.length[:, None]
    if window is not None:
        first = jnp.maximum(first, end + depths[:, :asked] - window + 1)
        sees &= depths[:, :asked, None] - depths[:, None, :] < window

    def by_head(x: Array, axis: int) -> Array:
        return jnp.moveaxis(x.reshape(batch, -1, *x.shape[1:]), axis + 1, 1)

    grouped = by_head(queries.reshape(*queries.shape[:2], kv_heads, -1, size), 2)
    shape = (len(queries), asked, grouped.shape[4])
    bounds = (jnp.broadcast_to(x[..., None], shape).reshape(batch, 1, -1, 1) for x in (first, end))
    asking = _Asking(grouped.reshape(batch, kv_heads, -1, size), *bounds)
    far = _Softmax(*(x.reshape(*grouped.shape[:5], -1) for x in _on(context, asking, scale)))

    scores = einsum("bhangd,bhatd->bhangt", grouped, by_head(new.keys, 1)) * scale
    scores = jnp.where(by_head(sees[:, None, :, None], 1), scores, _UNSEEN)
    peak = lax.stop_gradient(jnp.maximum(far.peak, scores.max(axis=-1, keepdims=True)))
    weights, fade = jnp.exp(scores - peak), jnp.exp(lax.stop_gradient(far.peak) - peak)
    near = einsum("bhangt,bhatd->bhangd", weights.astype(queries.dtype), by_head(new.values, 1))
    mixed = (far.mixed * fade + near) / (far.total * fade + weights.sum(axis=-1, keepdims=True))
    return jnp.moveaxis(mixed, 1, 3).reshape(queries.shape)


def _on(context: Packed, asking: _Asking, scale: float) -> _Softmax:
    rows = KeyValues(context.keys, context.values)
    (batch, heads, count, _), capacity = asking.queries.shape, rows.keys.shape[2]
    if batch * heads * count * capacity <= context.most_scores:
        return _whole(asking, rows, scale)
    width = min(1 << (capacity // _TILES).bit_length(), _WIDEST_TILE)
    groups = min(-(-batch * heads * count * width * _TILES // context.most_scores), count)

    def split(x: Array) -> Array:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, -count % groups), (0, 0)))
        return jnp.moveaxis(x.reshape(*x.shape[:2], groups, -1, x.shape[3]), 2, 0)

    # A tile may begin at any position.
    rows = KeyValues(*(jnp.pad(x, ((0, 0), (0, 0), (0, width), (0, 0))) for x in rows))
    found: Any = _tiled(_Asking(*map(split, asking)), rows, scale, width)
    joined = (jnp.moveaxis(x, 0, 2).reshape(batch, heads, -1, x.shape[-1]) for x in found)
    return _Softmax(*(x[:, :, :count] for x in joined))


def _scores(
    asking: _Asking, tile: KeyValues, start: Int[Array, ""] | int, scale: float
) -> Float[Array, "batch kv_heads asking width"]:
    places = start + jnp.arange(tile.keys.shape[2])
    scores = einsum("bhqd,bhtd->bhqt", asking.queries, tile.keys) * scale
    return jnp.where((places >= asking.first) & (places < asking.end), scores, -jnp.inf)


def _weigh(scores: Array, tile: KeyValues, least: Array | float) -> tuple[_Softmax, Array]:
    peak = jnp.maximum(least, scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    mixed = einsum("bhqt,bhtd->bhqd", weights.astype(tile.values.dtype), tile.values)
    return _Softmax(peak, weights.sum(axis=-1, keepdims=True), mixed), weights


def _pull(
    queries: Array, tile: KeyValues, weights: Array, slope: _Softmax, scale: float
) -> tuple[Array, KeyValues]:
    """The gradients of the queries and of a tile."""

    def onto_tile(narrow: Array, wide: Array) -> Array:
        # Left to itself, XLA on a CPU transposes the scores, which takes longer than the product.
        product = einsum("bhdq,bhqt->bhdt", narrow.swapaxes(2, 3), wide.astype(narrow.dtype))
        return lax.optimization_barrier(product).swapaxes(2, 3)

    by_mixed = slope.mixed.astype(queries.dtype)
    by_weights = einsum("bhqd,bhtd->bhqt", by_mixed, tile.values) + slope.total
    by_scores = (weights * by_weights * scale).astype(queries.dtype)
    by_tile = KeyValues(onto_tile(queries, by_scores), onto_tile(by_mixed, weights))
    return einsum("bhqt,bhtd->bhqd", by_scores, tile.keys), by_tile


def _as_inputs(by_queries: Array, by_rows: KeyValues, rows: KeyValues) -> tuple[tuple, KeyValues]:
    by_queries, *by_both = (x.astype(rows.keys.dtype) for x in (by_queries, *by_rows))
    return _Asking._make((by_queries, None, None)), KeyValues(*by_both)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _whole(asking: _Asking, rows: KeyValues, scale: float) -> _Softmax:
    return _whole_forward(asking, rows, scale)[0]


def _whole_forward(asking: _Asking, rows: KeyValues, scale: float) -> tuple[_Softmax, tuple]:
    found, weights = _weigh(_scores(asking, rows, 0, scale), rows, _UNSEEN)
    return found, (asking.queries, rows, weights)


def _whole_backward(scale: float, kept: tuple, slope: _Softmax) -> tuple[tuple, KeyValues]:
    return _as_inputs(*_pull(kept[0], kept[1], kept[2], slope, scale), kept[1])


def _span(asking: _Asking, width: int) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """The first position that any query sees, and the tiles from there to the last."""
    sees_any = asking.first < asking.end
    end = jnp.where(sees_any, asking.end, 0).max()
    first = jnp.where(sees_any, asking.first, end).min()
    return first, -((first - end) // width)


def _cut(rows: KeyValues, start: Int[Array, ""], width: int) -> KeyValues:
    return KeyValues(*(lax.dynamic_slice_in_dim(x, start, width, axis=2) for x in rows))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _tiled(groups: _Asking, rows: KeyValues, scale: float, width: int) -> _Softmax:
    """`groups` and the result have a first axis for the groups."""

    def attend(asking: _Asking) -> _Softmax:
        first, tiles = _span(asking, width)

        def absorb(index: Array, old: _Softmax) -> _Softmax:
            tile = _cut(rows, start := first + index * width, width)
            peak, total, mixed = _weigh(_scores(asking, tile, start, scale), tile, old.peak)[0]
            fade = jnp.exp(old.peak - peak)
            return _Softmax(peak, old.total * fade + total, old.mixed * fade + mixed)

        zeros = jnp.zeros(asking.queries.shape, jnp.float32)
        nothing = _Softmax(zeros[..., :1] + _UNSEEN, zeros[..., :1], zeros)
        return lax.fori_loop(0, tiles, absorb, nothing)

    return lax.map(attend, groups)


def _tiled_forward(
    groups: _Asking, rows: KeyValues, scale: float, width: int
) -> tuple[_Softmax, tuple]:
    found: Any = _tiled(groups, rows, scale, width)
    return found, (groups, rows, found.peak)


def _tiled_backward(
    scale: float, width: int, kept: tuple, slopes: _Softmax
) -> tuple[tuple, KeyValues]:
    groups, rows, peaks = kept

    def pull(by_rows: KeyValues, given: tuple[_Asking, Array, _Softmax]) -> tuple[KeyValues, Array]:
        asking, peak, slope = given
        first, tiles = _span(asking, width)

        def add(index: Array, sums: tuple[KeyValues, Array]) -> tuple[KeyValues, Array]:
            tile = _cut(rows, start := first + index * width, width)
            weights = jnp.exp(_scores(asking, tile, start, scale) - peak)
            by_queries, by_tile = _pull(asking.queries, tile, weights, slope, scale)
            by_rows = jax.tree.map(
                lambda whole, old, new: lax.dynamic_update_slice_in_dim(whole, old + new, start, 2),
                *(sums[0], _cut(sums[0], start, width), by_tile),
            )
            return by_rows, sums[1] + by_queries

        return lax.fori_loop(0, tiles, add, (by_rows, jnp.zeros_like(slope.mixed)))

    zeros = KeyValues(*(jnp.zeros(x.shape, jnp.float32) for x in rows))
    by_rows, by_queries = lax.scan(pull, zeros, (groups, peaks, slopes))
    return _as_inputs(by_queries, by_rows, rows)


_whole.defvjp(_whole_forward, _whole_backward)
_tiled.defvjp(_tiled_forward, _tiled_backward)
