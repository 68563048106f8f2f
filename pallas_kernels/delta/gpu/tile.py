"""A tile of a tree's nodes inside a kernel: its place in the tree, and its convolution.

Mosaic has no gather. A tap's rows are picked by a product with a matrix of zeros and ones.
"""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.gpu.head import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    QUERIES,
    SIZE,
    VALUES,
    Head,
    either,
)
from pallas_kernels.delta.records import DeltaRule
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Ref, plgpu
from pallas_kernels.gpu.registers import Layouts, iota, load, per_column, store

NODES = 16
SQUARE = Layouts.of(NODES).left
"""For a square of nodes. Every warp holds all of it."""


def tree_operands(visibility: Visibility, taps: int) -> dict[str, Array]:
    """These depend on the tree alone, so XLA computes them once for all layers.

    `distances[b, tile, i, NODES + j]` is the number of steps from node `j` down to the tile's node
    `i % NODES`, or -1 if there is no such path. The columns before those are for the convolution's
    last inputs. `reach` is the first tile that a tile's taps read.
    """
    mask, depths, size, _ = visibility
    batch, nodes = depths.shape
    slot, spare = jnp.arange(NODES, dtype=jnp.int32), -nodes % NODES
    to_recent = jnp.where(slot < taps - 1, depths[..., None] + taps - 1 - slot, -1)
    to_nodes = jnp.where(mask, depths[..., None] - depths[:, None], -1)
    is_live = jnp.arange(nodes) < size[:, None]
    distances = jnp.where(is_live[..., None], jnp.concatenate([to_recent, to_nodes], axis=2), -1)
    distances = jnp.pad(distances, ((0, 0), (0, spare), (0, spare)), constant_values=-1)
    distances = distances.reshape(batch, -1, NODES, NODES + nodes + spare)
    is_read = (distances[..., NODES:] >= 0) & (distances[..., NODES:] < taps)
    tiles = jnp.arange(nodes + spare, dtype=jnp.int32) // NODES
    reach = jnp.min(jnp.where(is_read, tiles, tiles[-1]), axis=(2, 3))
    return {"distances": jnp.tile(distances, (1, 1, 2, 1)), "reach": reach, "size": size}


def rows_of(tile: Index) -> Any:
    return pl.ds(tile * NODES, NODES)


class Tile(Head):
    """Operands of products are split into `parts` bfloat16 values."""

    def __init__(
        self, refs: SimpleNamespace, rule: DeltaRule, card: Card, parts: int, index: Array
    ) -> None:
        super().__init__(refs, rule)
        self.card, self.parts, self.index = card, parts, index
        self.size = refs.size[refs.batch]

    def of(self, ref: Ref, tile: Index) -> Ref:
        """The head's part of a tile of `[batch, nodes, heads, channels]`."""
        return ref.at[self.refs.batch, rows_of(tile), self.refs.head]

    def distances(self, other: Index, rows: int, layout: Any) -> Int[Array, "rows others"]:
        """From the nodes of another tile, or with -1 from the convolution's last inputs."""
        own = self.refs.distances.at[self.refs.batch, self.index]
        return load(own.at[:rows, rows_of(other + 1)], layout)

    def inputs(self, tile: Index, columns: Any, layout: Any = MATRIX) -> Float[Array, "nodes _"]:
        """Projected rows, with zeros for padding."""
        x = load(self.projected.at[rows_of(tile), columns], layout)
        return jnp.where(iota(x.shape, 0, layout) < self.size - tile * NODES, x, 0)

    def scalars(self, part: int) -> Float[Array, " nodes"]:
        """A single column cannot be loaded, so it is picked from the square that ends with it."""
        column = self.column(part)
        first = (lax.div(column, 2) + 1) * 2 - NODES
        return column_of(self.inputs(self.index, pl.ds(first, NODES), SQUARE), column - first)

    def right_operand(self, x: Float[Array, "inner columns"], rows: int) -> list[Array]:
        """The parts of a `MATRIX`, for a product with so many rows."""
        right = Layouts.of(rows).right
        return [registers.relayout(x, MATRIX, right) for x in registers.parts(x, self.parts)]

    def store_terms(self) -> None:
        """Put the queries, the keys and the values in `refs.terms`, one below the other."""

        @pl.loop(QUERIES, VALUES + 1)
        def _(part: Array) -> None:
            x = jax.nn.silu(self._convolved(self.columns(part)))
            scale = jnp.where(part == QUERIES, jnp.float32(SIZE**-0.5), jnp.float32(1))
            x = either(part == VALUES, x, surround.unit_length(x) * scale)
            store(self.refs.terms.at[rows_of(part)], x)

    def _convolved(self, columns: Any) -> Float[Array, "nodes channels"]:
        taps, first = self.rule.taps, self.refs.reach[self.refs.batch, self.index]

        def gather(turn: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            """A turn fetches that tile, and takes in the one before it or else the last inputs."""
            held, picked = carry
            fetched = self.inputs(jnp.minimum(turn, self.index), columns)
            distances = self.distances(jnp.where(turn == first, -1, turn - 1), NODES, SQUARE)
            right = self.right_operand(held, NODES)
            return fetched, [
                registers.multiply(self.card, x, [ones_at(distances == taps - 1 - tap)], right)
                for tap, x in enumerate(picked)
            ]

        recent = registers.load_rows(self.recent.at[:, columns], 0, NODES, MATRIX)
        total = registers.full((NODES, SIZE), 0, MATRIX)
        _, picked = lax.fori_loop(first, self.index + 2, gather, (recent, [total] * taps))
        for tap, x in enumerate(picked):
            total += x * per_column(load(self.weights.convolution.at[tap, columns], PER_COLUMN), x)
        return total


def ones_at(mask: Bool[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    return jnp.where(mask, jnp.float32(1), jnp.float32(0)).astype(jnp.bfloat16)


def column_of(square: Float[Array, "nodes nodes"], column: Array) -> Float[Array, " nodes"]:
    picked = jnp.where(iota(square.shape, 1, SQUARE) == column, square, 0)
    return plgpu.layout_cast(picked.sum(axis=1), PER_ROW)
