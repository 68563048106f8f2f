"""The picked experts' two products. A program streams a part of one expert's matrix.

Many rows take four launches: grouping, the two products, and the sum. One row takes two, because
its first product has the norm inside, and its second the sum.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.experts import example, xla
from pallas_kernels.experts.gpu.grouping import combine, group
from pallas_kernels.experts.gpu.vectors import THREADS, await_inputs
from pallas_kernels.experts.records import Picks, Rules
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.operation import Operation
from pallas_kernels.matmul import gpu_narrow
from pallas_kernels.matmul.gpu import Product, gate_of, sums_of
from pallas_kernels.matmul.gpu_weights import (
    Adder,
    Tiles,
    fold_weights,
    layouts_for,
    padded_to,
    stored_shape,
)
from pallas_kernels.matmul.narrow import Narrow


class Tiling(NamedTuple):
    """Neither product's tiles are `early`: which weights to fetch is itself an input."""

    up: Tiles
    down: Tiles
    early: bool


def _kernel(
    x: Float[Array, "batch nodes hidden"],
    norm_weight: Float[Array, " hidden"],
    picks: Picks,
    gate_up: Float[Array, "stacked both hidden"] | Narrow,
    down: Float[Array, "stacked hidden width"] | Narrow,
    *,
    rules: Rules,
    card: Card,
    tiles: Tiling,
) -> Float[Array, "batch nodes hidden"]:
    rows, common = x.reshape(-1, x.shape[-1]), (rules, card, tiles.early)
    if len(rows) == 1:
        experts, weights = map(jnp.ravel, picks)
        inner = _multiply(
            Product(rows[None], gate_up, norm_weight), experts, True, tiles.up, *common
        )
        mixed = _down_and_sum(rows, inner, experts, weights, down, tiles.down, *common)
        return mixed.reshape(x.shape)
    groups = group(rows, norm_weight, picks.experts, gate_up.dtype, tiles.up.rows, *common)
    inner = _multiply(Product(groups.rows, gate_up), groups.experts, True, tiles.up, *common)
    results = _multiply(Product(inner, down), groups.experts, False, tiles.down, *common)
    return combine(rows, results, picks, groups.slots, *common).reshape(x.shape)


def _multiply(
    product: Product,
    experts: Int[Array, " tiles"],
    gated: bool,
    tiles: Tiles,
    rules: Rules,
    card: Card,
    early: bool,
) -> Float[Array, "tiles places outputs"]:
    """Each tile of `product.x`, or else its only one, times its expert's matrix in the stack."""
    outputs, stack = product.weight.shape[1] // (1 + gated), product.weight
    layout = layouts_for(stack, card, tiles).sums
    product = product._replace(x=padded_to(product.x, stored_shape(stack)[1]))

    def body(refs: SimpleNamespace) -> None:
        await_inputs(card, early)
        expert, column = refs.experts[refs.tile], refs.column * tiles.outputs

        @pl.when(expert < rules.absent)
        def _() -> None:
            x = refs.product.x.at[refs.tile if len(product.x) > 1 else 0]
            matrix = jax.tree.map(lambda ref: ref.at[expert], refs.product.weight)
            own = refs.product._replace(x=x, weight=matrix)
            starts = [column + part * outputs for part in range(1 + gated)]
            y, *up = sums_of(own, 0, starts, rules.eps, card, tiles)
            if gated and min(rules.limits) < math.inf:
                limit = rules.limit_of(expert)
                y = jnp.minimum(gate_of(y, rules.gelu), limit) * jnp.clip(up[0], -limit, limit)
            elif gated:
                y = gate_of(y, rules.gelu) * up[0]
            registers.store_rows(
                refs.out.at[refs.tile, :, pl.ds(column, tiles.outputs)], 0, y, layout
            )

    # An expert's tiles are neighbours, so those after the first find its weights in the L2.
    grid = {"tile": len(experts), "column": outputs // tiles.outputs}
    name, dtype = ("experts_up", stack.dtype) if gated else ("experts_down", jnp.float32)
    out = {"out": jax.ShapeDtypeStruct((len(experts), product.x.shape[1], outputs), dtype)}
    return launch(body, name, card, grid, {"product": product, "experts": experts}, out)["out"]


def _down_and_sum(
    x: Float[Array, "1 hidden"],
    inner: Float[Array, "picks 1 width"],
    experts: Int[Array, " picks"],
    weights: Float[Array, " picks"],
    down: Float[Array, "stacked hidden width"] | Narrow,
    tiles: Tiles,
    rules: Rules,
    card: Card,
    early: bool,
) -> Float[Array, "1 hidden"]:
    """One stream runs through all the picks. An early start fetches beside the first product."""
    layouts, inner = registers.Layouts.of(tiles.rows), padded_to(inner, stored_shape(down)[1])
    steps = inner.shape[2] // tiles.inputs

    def body(refs: SimpleNamespace) -> None:
        column, experts = refs.column * tiles.outputs, refs.experts
        # How many of the picks up to each are present. The stream leaves out the others.
        ends = [(experts[rank] < rules.absent).astype(jnp.int32) for rank in range(len(inner))]
        ends = list(itertools.accumulate(ends))

        def locate(step: Array) -> tuple[Array, Array]:
            rank = sum((end <= lax.div(step, steps)).astype(jnp.int32) for end in ends[:-1])
            return jnp.int32(rank), lax.rem(step, steps) * tiles.inputs

        def place(step: Array) -> tuple[Array, ...]:
            rank, first = locate(step)
            return experts[rank], column, first

        def add(step: Array, adders: Sequence[Adder], total: Array) -> Array:
            await_inputs(card, early)
            rank, first = locate(step)
            row = refs.inner.at[rank, :, pl.ds(first, tiles.inputs)]
            row = registers.load_rows(row, 0, tiles.rows, layouts.left)
            return total + refs.weights[rank] * adders[0](zeros(), row)

        zeros = functools.partial(registers.full, (tiles.rows, tiles.outputs), 0, layouts.sums)
        total = fold_weights(refs.down, [place], card, tiles, ends[-1] * steps, add, zeros())
        await_inputs(card, early)  # The stream of a padding node has no steps.
        own = pl.ds(column, tiles.outputs)
        if rules.adds_input:
            total += registers.load_rows(refs.x.at[:, own], 0, tiles.rows, layouts.sums)
        registers.store_rows(refs.out.at[:, own], 0, total, layouts.sums)

    inputs = {"x": x, "inner": inner, "experts": experts, "weights": weights, "down": down}
    grid, out = {"column": x.shape[1] // tiles.outputs}, jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return launch(body, "experts_down", card, grid, inputs, {"out": out})["out"]


def _tiles(
    x: Any, norm_weight: Any, picks: Picks, gate_up: Any, down: Any, *, rules: Rules, card: Card
) -> list[Tiling]:
    rows, (_, hidden, width), itemsize = len(picks.experts), down.shape, down.dtype.itemsize
    if hidden % THREADS or width % 32 or down.dtype not in ("bfloat16", "float32"):
        return []
    narrow = [stack for stack in (gate_up, down) if isinstance(stack, Narrow)]
    if not all(map(gpu_narrow.suits, narrow)):
        return []

    def fitted(stack: Any, places: int, outputs: int, parts: int) -> Tiles:
        if isinstance(stack, Narrow):
            span, stages = gpu_narrow.steps_for(stack, rows, parts * outputs, card)
            return Tiles(places, outputs, span, stages, early=False)
        # A step reads at most 32 KiB of weights, and no more inputs than the registers hold.
        most = 64 if itemsize == 4 else min(256 if rows == 1 else 128, 16384 // (parts * outputs))
        span = math.gcd(stack.shape[2], most)
        # Half of the shared memory, so that two programs run on each processor.
        stages = ((card.shared_kib - 6) << 9) // (parts * outputs * span * itemsize)
        return Tiles(places, outputs, span, min(max(stages, 2), 6), early=False)

    def tiling(places: int, wide: bool) -> Tiling:
        up, second = (math.gcd(width, 64), 128) if wide else (32, 32 if rows == 1 else 64)
        products = fitted(gate_up, places, up, 2), fitted(down, places, second, 1)
        return Tiling(*products, early=card.copies_in_bulk)

    # A tile has room for twice an expert's mean load, so that most experts need only one.
    load = pl.cdiv(2 * rows * rules.routing.active, rules.routing.experts)
    places = min(max(pl.next_power_of_2(load), 16), gpu_narrow.most_rows(128) if narrow else 64)
    if rows == 1 or itemsize == 4:
        found = [tiling(16, wide=False)]
    else:
        found = [tiling(places, wide=True), tiling(places, wide=False)]
    return found + [one._replace(early=False) for one in found[:1] if one.early]


def _tolerance(x: Any, norm_weight: Any, picks: Any, gate_up: Any, *_: Any, **__: Any) -> float:
    return 1e-4 if gate_up.dtype == jnp.float32 else 2e-2  # TF32 would miss the first.


run_picks = Operation("experts", xla.run_picks, _kernel, _tiles, example.arguments, _tolerance)
