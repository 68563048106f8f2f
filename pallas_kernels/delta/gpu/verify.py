"""TreeWY's verification in one launch, by the equations of `delta.xla`.

A program takes one head through the tree, a tile of nodes at a time. For a tile it finds what the
queries and keys recall of the earlier tiles' updates and of the committed state. Forward
substitution then solves the tile's own triangular block, and loses no digits on similar keys.
"""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.gpu import ancestors, twin
from pallas_kernels.delta.gpu.ancestors import PROBES, PRODUCT
from pallas_kernels.delta.gpu.head import (
    BETAS,
    GATES,
    KEYS,
    MATRIX,
    PER_COLUMN,
    QUERIES,
    SIZE,
    VALUES,
    settled_rows,
    suits,
)
from pallas_kernels.delta.gpu.step import results
from pallas_kernels.delta.gpu.tile import NODES, SQUARE, Tile, column_of, rows_of, tree_operands
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Ref, launch, plgpu, swizzled
from pallas_kernels.gpu.operation import Operation
from pallas_kernels.gpu.registers import iota, load, per_column, per_row, store


class Tiles(NamedTuple):
    """Products take `span` rows of the state at a time, and operands in `parts`."""

    span: int
    parts: int


def _recall(tile: Tile, span: int) -> None:
    """Replace the probes in `refs.terms` by what they recall from outside their tile.

    The weights within the tile stay in `refs.pairs[0]`.
    """
    refs = tile.refs
    begin = ancestors.with_channel_decay if tile.rule.per_channel else ancestors.with_scalar_decay
    walk = begin(tile)

    def add(sums: Array, left: Ref, right: Array) -> Array:
        lefts = registers.parts(load(left, PRODUCT.left), tile.parts)
        return registers.multiply(tile.card, sums, lefts, tile.right_operand(right, PROBES))

    def add_tile(turn: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        other = tile.index - turn
        weights, walked = walk.weigh(other, carry[1])
        store(refs.pairs.at[jnp.minimum(turn, 1)], weights)

        def add_updates(sums: Array) -> Array:
            return add(sums, refs.pairs.at[1], load(tile.of(refs.updates, other), MATRIX))

        return lax.cond(turn > 0, add_updates, lambda sums: sums, carry[0]), walked

    def add_state(turn: Array, sums: Array) -> Array:
        rows = pl.ds(turn * span, span)
        return add(sums, refs.terms.at[:PROBES, rows], settled_rows(refs, rows))

    sums = registers.full((PROBES, SIZE), 0, PRODUCT.sums)
    sums, walked = lax.fori_loop(0, tile.index + 1, add_tile, (sums, walk.carry))
    store(refs.terms.at[:PROBES], walk.faded(walked))
    store(refs.terms.at[:PROBES], lax.fori_loop(0, SIZE // span, add_state, sums))


def _solve(tile: Tile) -> tuple[Float[Array, "nodes values"], Float[Array, "nodes values"]]:
    """The tile's outputs and updates."""
    refs, beta = tile.refs, jax.nn.sigmoid(tile.scalars(BETAS))
    seen, recalled, values = (
        load(refs.terms.at[rows_of(part)], MATRIX) for part in (QUERIES, KEYS, VALUES)
    )
    on_queries, on_keys = (load(refs.pairs.at[0, rows_of(x)], SQUARE) for x in (QUERIES, KEYS))
    on_keys = jnp.where(iota(on_keys.shape, 0, SQUARE) > iota(on_keys.shape, 1, SQUARE), on_keys, 0)

    def substitute(node: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """The updates are final up to this node's."""
        outputs, updates = carry
        own = jnp.where(iota(updates.shape, 0, MATRIX) == node, updates, 0).sum(axis=0)
        own = per_column(own, updates)
        outputs += per_row(column_of(on_queries, node), own) * own
        return outputs, updates - per_row(beta * column_of(on_keys, node), own) * own

    live = jnp.minimum(tile.size - tile.index * NODES, NODES)
    return lax.fori_loop(0, live, substitute, (seen, per_row(beta, seen) * (values - recalled)))


def _body(refs: SimpleNamespace, rule: DeltaRule, card: Card, tiles: Tiles) -> None:
    count = refs.reach.shape[1]
    live = jnp.clip(lax.div(refs.size[refs.batch] + NODES - 1, NODES), 0, count)

    @pl.loop(0, live)
    def _(index: Array) -> None:
        tile = Tile(refs, rule, card, tiles.parts, index)
        tile.store_terms()
        store(tile.of(refs.keys, index), load(refs.terms.at[rows_of(KEYS)], MATRIX))
        _recall(tile, tiles.span)
        gates = tile.inputs(index, tile.columns(GATES))
        norm = per_column(load(refs.weights.norm, PER_COLUMN), gates)
        outputs, updates = _solve(tile)
        store(tile.of(refs.updates, index), updates)
        store(tile.of(refs.mixed, index), surround.gated_norm(outputs, gates, norm, rule))

    @pl.loop(live, count)
    def _(index: Array) -> None:
        zeros = registers.full((NODES, SIZE), 0, MATRIX)
        store(refs.mixed.at[refs.batch, rows_of(index), refs.head], zeros)


def _kernel(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    *,
    rule: DeltaRule,
    dtype: str,
    card: Card,
    tiles: Tiles,
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending]:
    (batch, nodes, _), projected = projected.shape, twin.in_tiles(projected, NODES)
    inputs = {"projected": projected, "weights": weights} | state._asdict()
    # One tile's keys and decays, or every tile's log-decays.
    staged = (2, NODES, SIZE) if rule.per_channel else (pl.cdiv(nodes, NODES), NODES)
    narrow = swizzled(jnp.float32, 32)  # A warp takes eight columns at a time.
    found = launch(
        functools.partial(_body, rule=rule, card=card, tiles=tiles),
        "delta_verify",
        card,
        {"batch": batch, "head": rule.heads},
        inputs | tree_operands(visibility, rule.taps),
        results(batch, projected.shape[1], rule, dtype),
        scratch={
            "terms": plgpu.SMEM((3 * NODES, SIZE), jnp.float32, transforms=narrow),
            "pairs": plgpu.SMEM((2, PROBES, NODES), jnp.float32),
            "staged": plgpu.SMEM(staged, jnp.float32),
        },
    )
    mixed = found.pop("mixed")[:, :nodes].reshape(batch, nodes, -1).astype(jnp.float32)
    return mixed, DeltaPending(projected, **found)


def _tiles(*_: Any, rule: DeltaRule, dtype: str, **__: Any) -> list[Tiles]:
    """Two parts keep 16 bits of mantissa, twice as many as a bfloat16 model's operands have."""
    return [Tiles(32, 3 if dtype == "float32" else 2)] if suits(rule) else []


_twin = functools.partial(twin.verify, tile=NODES)
verify = Operation("delta_verify", _twin, _kernel, _tiles, twin.example, twin.tolerance, twin.error)
