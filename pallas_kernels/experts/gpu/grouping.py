"""Copies rows into tiles that have one expert each, and sums each row's results, with no sort.

A pick's slot follows from two counts: the picks of lower experts, and the earlier picks of its own.
Free slots are never written. Their products are garbage that nothing reads.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.experts.gpu import vectors
from pallas_kernels.experts.records import Picks, Rules
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Ref, launch, plgpu

_LARGEST_SCAN = 2048


class Groups(NamedTuple):
    """The normed rows in tiles, each tile's expert, and each pick's slot.

    An idle tile has the absent expert, and a pick of that expert has slot 0.
    """

    rows: Float[Array, "tiles places hidden"]
    experts: Int[Array, " tiles"]
    slots: Int[Array, "rows picks"]


def group(
    x: Float[Array, "rows hidden"],
    norm_weight: Float[Array, " hidden"],
    chosen: Int[Array, "rows picks"],
    dtype: Any,
    places: int,
    rules: Rules,
    card: Card,
    early: bool,
) -> Groups:
    """Program `i` places the picks of row `i`, and labels the tiles of expert `i`."""
    (rows, picks), total, absent = chosen.shape, chosen.size, rules.absent
    tiles = min(total, total // places + absent)

    def first_tile(expert: Array, lower_picks: Array) -> Array:
        """Reserve enough for any routing: a tile per pick, or one spare tile per expert."""
        return lower_picks if tiles == total else lax.div(lower_picks, places) + expert

    def place_row(refs: SimpleNamespace, row: Array) -> None:
        numbers = [row * picks + rank for rank in range(picks)]
        experts = [refs.chosen[number] for number in numbers]
        bounds = [expert * total for expert in experts]
        bounds += [bound + number for bound, number in zip(bounds, numbers, strict=True)]
        counts = _count_below(refs.chosen, bounds)
        normed = vectors.load_normed(refs.x.at[row], refs.norm, rules.eps)
        for rank, expert in enumerate(experts):
            slot = first_tile(expert, counts[rank]) * places + counts[picks + rank] - counts[rank]
            refs.slots[row, rank] = jnp.where(expert < absent, slot, 0)
            pl.when(expert < absent)(lambda at=slot: registers.store(refs.rows.at[at], normed))

    def label_tiles(refs: SimpleNamespace, expert: Array) -> None:
        lower, upper = _count_below(refs.chosen, [expert * total, (expert + 1) * total])
        start = first_tile(expert, lower)
        busy_end = start + lax.div(upper - lower + places - 1, places)

        @pl.loop(start, jnp.where(expert == absent - 1, tiles, first_tile(expert + 1, upper)))
        def _(tile: Array) -> None:
            refs.experts[tile] = jnp.where(tile < busy_end, expert, absent)

    def body(refs: SimpleNamespace) -> None:
        vectors.await_inputs(card, early)
        pl.when(refs.program < rows)(lambda: place_row(refs, refs.program))
        pl.when(refs.program < absent)(lambda: label_tiles(refs, refs.program))

    inputs = {"x": x, "norm": norm_weight, "chosen": chosen.ravel()}
    outputs = {
        "rows": jax.ShapeDtypeStruct((tiles * places, x.shape[1]), dtype),
        "experts": jax.ShapeDtypeStruct((tiles,), jnp.int32),
        "slots": jax.ShapeDtypeStruct(chosen.shape, jnp.int32),
    }
    found = launch(body, "experts_group", card, {"program": max(rows, absent)}, inputs, outputs)
    return Groups(found["rows"].reshape(tiles, places, -1), found["experts"], found["slots"])


def _count_below(chosen: Ref, bounds: Sequence[Int[Array, ""]]) -> list[Int[Array, ""]]:
    """For each bound, how many picks have a smaller key: `expert * all picks + own number`."""
    (total,) = chosen.shape
    scan = min(1 << total.bit_length() - 1, _LARGEST_SCAN)
    is_short = scan < vectors.THREADS
    layout = vectors.in_each_warp(scan) if is_short else plgpu.Layout.WG_STRIDED((scan,), 1)

    def count(step: Array, counts: list[Array]) -> list[Array]:
        # The last scan ends with the array, and leaves out what the one before it has counted.
        first = jnp.minimum(step * scan, total - scan)
        number = first + plgpu.layout_cast(lax.iota(jnp.int32, scan), layout)
        keys = registers.load(chosen.at[pl.ds(first, scan)], layout) * total + number
        keys = jnp.where(number < step * scan, jnp.iinfo(jnp.int32).max, keys)
        below = (jnp.sum((keys < bound).astype(jnp.int32)) for bound in bounds)
        return [before + more for before, more in zip(counts, below, strict=True)]

    return lax.fori_loop(0, pl.cdiv(total, scan), count, [jnp.int32(0)] * len(bounds))


def combine(
    x: Float[Array, "rows hidden"],
    results: Float[Array, "tiles places hidden"],
    picks: Picks,
    slots: Int[Array, "rows picks"],
    rules: Rules,
    card: Card,
    early: bool,
) -> Float[Array, "rows hidden"]:
    """Each row's results, weighed and added in the order of its picks."""

    def body(refs: SimpleNamespace) -> None:
        vectors.await_inputs(card, early)
        own = pl.ds(refs.column * span, span)
        total = vectors.load_row(refs.x.at[refs.row, own]) if rules.adds_input else jnp.zeros(span)
        for rank in range(slots.shape[1]):
            expert, weight, slot = (ref[refs.row, rank] for ref in (*refs.picks, refs.slots))
            result = vectors.load_row(refs.results.at[slot, own])
            total += jnp.where(jnp.full(span, expert) < rules.absent, weight * result, 0)
        registers.store(refs.out.at[refs.row, own], total)

    rows, hidden = x.shape
    span = math.gcd(hidden, 512)
    inputs = {"x": x, "results": results.reshape(-1, hidden), "picks": picks, "slots": slots}
    grid, out = {"column": hidden // span, "row": rows}, jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return launch(body, "experts_sum", card, grid, inputs, {"out": out})["out"]
