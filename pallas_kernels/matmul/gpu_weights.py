"""Tiles of a weight matrix, wide or narrow: their sizes, their streams and their products."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Place, Ref, Stream, stream
from pallas_kernels.gpu.registers import Layouts
from pallas_kernels.matmul import gpu_narrow
from pallas_kernels.matmul.narrow import Narrow

Adder = Callable[
    [Float[Array, "rows outputs"], Float[Array, "rows inputs"]], Float[Array, "rows outputs"]
]
"""Takes `sums` and `x`, and gives `sums + x @ tile.T` for one tile of the weights."""

MOST_ROWS = 256
_Carry = TypeVar("_Carry")


class Tiles(NamedTuple):
    """A program makes `rows` by `outputs` sums, from `inputs` columns at a time."""

    rows: int
    outputs: int
    inputs: int
    stages: int
    early: bool


def stored_shape(weight: Any) -> tuple[int, int]:
    """The rows and columns of one matrix, with any padding."""
    return weight.stored_shape if isinstance(weight, Narrow) else weight.shape[-2:]


def padded_to(array: Float[Array, "*rows _"] | None, columns: int) -> Any:
    """With zeros for the rows or columns that pad a narrow matrix."""
    if array is None:
        return None
    return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, columns - array.shape[-1])])


def tiles_for(x: Any, weight: Any, widths: Sequence[int], parts: int, card: Card) -> list[Tiles]:
    """For programs that take `parts` tiles of the weights, each with one of these `widths`."""
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), stored_shape(weight)
    if rows > MOST_ROWS or weight.dtype != jnp.bfloat16 or inputs % 64 or outputs % 8:
        return []
    if isinstance(weight, Narrow) and not gpu_narrow.suits(weight):
        return []
    found = []
    for width in widths:
        tile = min(64, max(16, pl.next_power_of_2(rows)), 8192 // (parts * width))  # for registers
        if isinstance(weight, Narrow):
            tile = min(tile, gpu_narrow.most_rows(parts * width))
            steps = gpu_narrow.steps_for(weight, rows, parts * width, card)
            found.append(Tiles(tile, width, *steps, card.copies_in_bulk))
            continue
        # A step reads at most 32 KiB of weights, and no more inputs than the registers hold.
        most = min(256 if rows == 1 else 128, 16384 // (parts * width))
        is_crowded = tile == 64 and parts > 1 and not card.copies_in_bulk  # Copies take some too.
        span = math.gcd(inputs, 64 if is_crowded else max(64, most))
        # Half of the shared memory, so that the next launch can start beside this one.
        stages = (card.shared_kib << 9) // (2 * parts * width * span)
        found.append(Tiles(tile, width, span, min(max(stages, 2), 6), card.copies_in_bulk))
    return found + [tiles._replace(early=False) for tiles in found[:1] if tiles.early]


def layouts_for(weight: Any, card: Card, tiles: Tiles) -> Layouts:
    """`wgmma` takes its weights from shared memory, where narrow ones are not yet widened."""
    if isinstance(weight, Narrow):
        return Layouts.of(tiles.rows)
    return Layouts.shared(card, tiles.rows, weight.dtype)


def fold_weights(
    weight: Ref | Narrow,
    places: Sequence[Place],
    card: Card,
    tiles: Tiles,
    steps: Index,
    step: Callable[[Array, Sequence[Adder], _Carry], _Carry],
    carry: _Carry,
) -> _Carry:
    """Like `stream`, but `step` gets an `Adder` for the tile at each of the `places`."""
    shape, is_narrow = (tiles.outputs, tiles.inputs), isinstance(weight, Narrow)
    streams = [
        gpu_narrow.streams(weight, shape, place) if is_narrow else [Stream(weight, shape, place)]
        for place in places
    ]

    def add(index: Array, place: Place, buffers: Sequence[Ref], sums: Array, x: Array) -> Array:
        if is_narrow:
            return gpu_narrow.multiply(card, sums, x, weight, buffers, *place(index)[-2:])
        return registers.multiply_shared(card, sums, x, buffers[0], transposed=True)

    def with_adders(index: Array, buffers: Sequence[Ref], carry: _Carry) -> _Carry:
        each = len(streams[0])
        adders = [
            functools.partial(add, index, place, buffers[number * each :][:each])
            for number, place in enumerate(places)
        ]
        return step(index, adders, carry)

    return stream(card, [*itertools.chain(*streams)], steps, tiles.stages, with_adders, carry)
