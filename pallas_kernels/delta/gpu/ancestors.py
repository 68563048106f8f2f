"""The weight of each ancestor's update for a node's query and for its key, which are its probes.

A tile visits itself and then the earlier tiles, last first. A node's path has rising indices, so
the decay since an ancestor is that of the ancestors already visited. No sum of log-decays is ever
subtracted from another, and no factor exceeds 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.delta.gpu.head import DECAYS, MATRIX, PER_COLUMN
from pallas_kernels.delta.gpu.tile import NODES, Tile, ones_at
from pallas_kernels.gpu.launch import plgpu
from pallas_kernels.gpu.registers import (
    Layouts,
    full,
    iota,
    load,
    multiply,
    parts,
    per_column,
    per_row,
    store,
)

PROBES = 2 * NODES
PRODUCT = Layouts.of(PROBES)
# Four neighbouring threads hold a row, so a sum over channels needs no shared memory.
_WHOLE_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((PROBES, 8), (8, 8), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class Walk(NamedTuple):
    """`weigh` takes a tile and the carry, and returns the weights of that tile and the next carry.

    `faded` turns the last carry into the probes times their decay since the committed state.
    """

    carry: Any
    weigh: Callable[[Array, Any], tuple[Float[Array, "probes nodes"], Any]]
    faded: Callable[[Any], Float[Array, "probes channels"]]


def with_scalar_decay(tile: Tile) -> Walk:
    """The decay between two nodes is one number, so the weights are matrix products.

    Every column of the carry is the sum of the log-decays visited. Also stores the tile's own.
    """
    refs, card, probes = tile.refs, tile.card, tile.refs.terms.at[:PROBES]
    bias = tile.weights.decay_bias[refs.head, 0]
    store(refs.staged.at[tile.index], tile.log_decay(tile.scalars(DECAYS) + bias))

    @pl.loop(0, NODES)
    def _(node: Array) -> None:
        place = refs.batch, tile.index * NODES + node, refs.head, 0
        refs.log_decay[place] = refs.staged[tile.index, node]

    def weigh(other: Array, visited: Array) -> tuple[Array, Array]:
        keys = parts(load(tile.of(refs.keys, other).T, PRODUCT.right), tile.parts)
        products = multiply(card, zeros, parts(load(probes, PRODUCT.left), tile.parts), keys)
        node, ancestor = (iota((NODES, NODES), axis, PRODUCT.right) for axis in (0, 1))
        log_decay = per_row(load(refs.staged.at[other], PRODUCT.right.reduce(1)), node)
        on_path = [ones_at(tile.distances(other, PROBES, PRODUCT.left) >= 0)]
        since = multiply(card, visited, on_path, parts(jnp.where(node > ancestor, log_decay, 0)))
        is_related = tile.distances(other, PROBES, PRODUCT.sums) >= 0
        weights = jnp.where(is_related, products * jnp.exp(since), 0)
        return weights, multiply(card, visited, on_path, parts(log_decay))

    def faded(visited: Array) -> Array:
        x = load(probes, PRODUCT.sums)
        return x * per_row(jnp.exp(visited.max(axis=1)), x)

    zeros = full((PROBES, NODES), 0, PRODUCT.sums)
    return Walk(zeros, weigh, faded)


def with_channel_decay(tile: Tile) -> Walk:
    """The decay lies inside the sum over channels, so the carry is the probes, fading node by node.

    A factor of the decay for each node would allow a matrix product, but it overflows under strong
    decay. Also stores the tile's log-decays.
    """
    refs, decay = tile.refs, tile.inputs(tile.index, tile.columns(DECAYS))
    decay += per_column(load(tile.weights.decay_bias.at[refs.head], PER_COLUMN), decay)
    store(tile.of(refs.log_decay, tile.index), tile.log_decay(decay))

    def weigh(other: Array, probes: Array) -> tuple[Array, Array]:
        keys, log_decay = (load(tile.of(ref, other), MATRIX) for ref in (refs.keys, refs.log_decay))
        distances = tile.distances(other, PROBES, _WHOLE_ROWS)
        store(refs.staged.at[0], keys)
        store(refs.staged.at[1], jnp.exp(log_decay))

        def visit(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (weights, probes), node = carry, NODES - 1 - turn
            key, decay = (
                per_column(load(refs.staged.at[kind, node], _WHOLE_ROWS.reduce(0)), probes)
                for kind in (0, 1)
            )
            is_related = (iota(weights.shape, 1, _WHOLE_ROWS) == node) & (distances >= 0)
            weights = jnp.where(is_related, per_row((probes * key).sum(axis=1), weights), weights)
            fades = per_row(jnp.where(is_related, 1, 0).max(axis=1), probes) > 0
            return weights, jnp.where(fades, probes * decay, probes)

        return lax.fori_loop(0, NODES, visit, (full((PROBES, NODES), 0, _WHOLE_ROWS), probes))

    return Walk(load(refs.terms.at[:PROBES], _WHOLE_ROWS), weigh, lambda probes: probes)
