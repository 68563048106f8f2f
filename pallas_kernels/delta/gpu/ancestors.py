"""The weight of each ancestor's update for a node's key and for its query.

Each kind of decay has a function that returns the weights within one tile of nodes. In a tree of
several tiles it also stores them, along with the weights against every earlier tile. The weights
between unrelated nodes are zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.delta import xla
from pallas_kernels.delta.gpu.head import Head, tile_of
from pallas_kernels.delta.gpu.tiles import Launcher
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.triton_cards import padded


class Pairs(NamedTuple):
    """`fade` gives the decay from the committed state to each node, for a row of key channels."""

    on_keys: Float[Array, "tile tile"]
    on_queries: Float[Array, "tile tile"]
    fade: Callable[[Array], Array]


def store_sums(head: Head, node: Array) -> None:
    """Sum a scalar log-decay from the root to each node of a tile, in two parts."""
    width, zero = min(padded(head.nodes), 128), jnp.float32(0)

    def add_columns(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        other = tile_of(index, width, axis=1)
        related, parts = _related(head, node, other), xla.split_log_decay(head.log_decay(other))
        return tuple(
            total + jnp.sum(jnp.where(related, part, zero), axis=1, keepdims=True)
            for total, part in zip(sums, parts, strict=True)
        )

    sums = (jnp.zeros(node.shape, jnp.float32),) * 2
    sums = lax.fori_loop(0, -(-head.nodes // width), add_columns, sums)
    head.store(head.refs.coarse_sums, node, sums[0])
    head.store(head.refs.fine_sums, node, sums[1])


def with_scalar_decay(head: Head, launch: Launcher, index: Array) -> Pairs:
    """The decay between two nodes is one number, so the weights are matrix products."""
    refs, tile = head.refs, launch.tiles.nodes
    node, parts = tile_of(index, tile), (refs.coarse_sums, refs.fine_sums)

    def weigh(earlier: Array) -> tuple[Array, Array]:
        other = tile_of(earlier, tile, axis=1)
        coarse, fine = (head.load(part, node) - head.load(part, other) for part in parts)
        # Between unrelated nodes the gap can be large and positive, so the mask comes first.
        gap = jnp.where(_related(head, node, other), coarse + fine, jnp.float32(-jnp.inf))
        decay, keys = jnp.exp(gap), head.load(refs.keys, tile_of(earlier, tile))
        return (
            decay * launch.product(head.load(refs.keys, node), keys, (1, 1)),
            decay * launch.product(head.load(refs.queries, node), keys, (1, 1)),
        )

    if head.nodes <= tile:
        own = weigh(index)
    else:
        lax.fori_loop(0, index + 1, lambda other, _: _store(head, node, other, *weigh(other)), None)
        launch.barrier()
        own = load(head, index, index, tile)
    fade = jnp.exp(head.load(parts[0], node) + head.load(parts[1], node))
    return Pairs(*own, lambda _: fade)


def with_channel_decay(head: Head, launch: Launcher, index: Array) -> Pairs:
    """The decay lies inside the sum over channels, so each node walks up its path.

    A factor of the decay for each node would allow a matrix product, but it overflows under strong
    decay. The walk needs none, and takes as many steps as the tile is deep.
    """
    refs, tile = head.refs, launch.tiles.nodes
    node, zeros = tile_of(index, tile), jnp.zeros((tile, tile), jnp.float32)
    live = node < head.size
    keys, queries = head.load(refs.keys, node), head.load(refs.queries, node)
    lax.fori_loop(0, index + 1, lambda other, _: _store(head, node, other, zeros, zeros), None)
    launch.barrier()

    def climb(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        above, gap = carry
        parent = memory.load(refs.parents, (head.batch, above), above >= 0, -1)
        faded, log_decay = head.load(refs.keys, above), head.load(refs.log_decay, above)
        faded *= jnp.exp(gap)
        place = (head.batch, node, head.head, jnp.maximum(above, 0)), above >= 0
        memory.store(refs.on_keys, *place, jnp.sum(keys * faded, axis=1, keepdims=True))
        memory.store(refs.on_queries, *place, jnp.sum(queries * faded, axis=1, keepdims=True))
        return parent, gap + log_decay

    steps = jnp.max(memory.load(refs.depths, (head.batch, node), live, -1)) + 1
    start = jnp.where(live, node, jnp.int32(-1)), jnp.zeros_like(keys)
    head.store(refs.fades, node, jnp.exp(lax.fori_loop(0, steps, climb, start)[1]))
    launch.barrier()
    return Pairs(*load(head, index, index, tile), lambda row: head.load(refs.fades, node, row))


def load(head: Head, index: Array, earlier: Array, tile: int) -> tuple[Array, Array]:
    """The stored weights of one tile against another."""
    place = tile_of(index, tile), tile_of(earlier, tile, axis=1)
    return head.load(head.refs.on_keys, *place), head.load(head.refs.on_queries, *place)


def _store(head: Head, node: Array, earlier: Array, on_keys: Array, on_queries: Array) -> None:
    other = tile_of(earlier, len(node), axis=1)
    head.store(head.refs.on_keys, node, on_keys, other)
    head.store(head.refs.on_queries, node, on_queries, other)


def _related(head: Head, node: Array, other: Array) -> Array:
    """Whether each of a row of `other` nodes lies on the path to each of a column of nodes."""
    live = (node < head.size) & (other < head.size)
    return memory.load(head.refs.mask, (head.batch, node, other), live) != 0
