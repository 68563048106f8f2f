"""Multiplies by a tile of narrow weights, which is widened in registers.

A code less its zero point is exact in bfloat16, and so is an FP8 value. The tensor cores multiply
by these, and a group's scale multiplies its float32 sums, so no weight is rounded. Conversions
from integers are slow, so a code is instead put into the lowest bits of the bfloat16 number 128.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt, UInt16

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import LEAST_COPIED_BYTES, Index, Place, Ref, Stream, plgpu
from pallas_kernels.gpu.registers import Layouts, per_column
from pallas_kernels.matmul.headers import decode
from pallas_kernels.matmul.narrow import BAND, PLANE, Narrow
from pallas_kernels.matmul.quantized import LARGEST_GROUP, Coding

FEW_ROWS = 4  # To read more inputs row by row would spill, and take longer than the weights.
_128 = 0x4300  # in bfloat16, where its lowest bit is worth 1


def suits(weight: Narrow) -> bool:
    """The smallest matrices have too few headers for one copy."""
    return weight.dtype == jnp.bfloat16 and weight.headers.shape[-2] >= _copied(weight, 0)


def most_rows(outputs: int) -> int:
    """Each warp of a taller tile holds all of the words, which must fit its registers."""
    return 64 if outputs <= 64 else 32


def steps_for(weight: Narrow, rows: int, outputs: int, card: Card) -> tuple[int, int]:
    """The columns of a step and the steps under way, for a program with so many `outputs`."""
    is_light = rows == 1 and outputs <= 64  # Or else the inputs would not fit the registers.
    span = math.gcd(weight.stored_shape[1], LARGEST_GROUP << is_light)
    size = outputs * (
        span * weight.coding.bits // 8 + _copied(weight, span) * weight.headers.dtype.itemsize
    )
    # Half of the shared memory, so that two programs run on each processor.
    stages = ((card.shared_kib - 6) << 9) // size
    return span, min(max(stages, 2), 6 if card.copies_in_bulk else 4)


def streams(weight: Narrow, shape: tuple[int, int], place: Place) -> list[Stream]:
    """A tile's words, and the headers of each of its bands."""
    (outputs, inputs), per_word = shape, 16 // weight.coding.bits

    def words(index: Array) -> tuple[Index, ...]:
        *leading, row, column = place(index)
        return *leading, row, lax.div(column, per_word)

    def headers(band: int) -> Stream:
        def own(index: Array) -> tuple[Index, ...]:
            *leading, row, column = place(index)
            return *leading, _locate(weight, row + band, column, inputs)[0], 0

        return Stream(weight.headers, (_copied(weight, inputs), BAND), own, swizzled=False)

    bands = map(headers, range(0, outputs, BAND))
    return [Stream(weight.words, (outputs, inputs // per_word), words), *bands]


def multiply(
    card: Card,
    sums: Float[Array, "rows outputs"],
    x: Float[Array, "rows inputs"],
    weight: Narrow,
    buffers: Sequence[Ref],
    row: Index,
    column: Index,
) -> Float[Array, "rows outputs"]:
    """`sums + x @ tile.T`, for the tile at this row and column, whose `streams` fill `buffers`."""
    (tile, *bands), coding, layouts = buffers, weight.coding, Layouts.of(len(x))
    shifted = functools.partial(registers.shifted_pairs, card, layout=layouts.right)
    starts = range(0, sums.shape[1], BAND)
    skips = [_locate(weight, row + band, column, x.shape[1])[1] for band in starts]

    def headers(group: int, layout: Any) -> UInt[Array, " outputs"]:
        own = (band.at[skip + group] for band, skip in zip(bands, skips, strict=True))
        return jnp.concatenate([registers.load(ref, layout.reduce(0)) for ref in own])

    words = plgpu.load(tile.T, layout=layouts.right)
    for group, first in enumerate(range(0, x.shape[1], coding.group)):
        partial, zeros = registers.full(sums.shape, 0, layouts.sums), headers(group, layouts.right)
        for at in range(first, first + coding.group, PLANE):
            run, plane = divmod(at // PLANE, 16 // coding.bits)
            values = _values(words[run * PLANE : (run + 1) * PLANE], plane, zeros, coding, shifted)
            partial = registers.multiply(card, partial, [x[:, at : at + PLANE]], [values])
        sums += partial * per_column(decode(headers(group, layouts.sums), coding)[0], sums)
    return sums


def _values(
    words: UInt16[Array, "plane outputs"],
    plane: int,
    headers: UInt[Array, " outputs"],
    coding: Coding,
    shifted: Callable[[Array, int], Array],
) -> Float[Array, "plane outputs"]:
    """One plane's codes less their zero points."""
    if coding.kind == "fp8":  # The sign stays on top. The exponent then lacks bfloat16's bias.
        sign, rest = shifted(words, 8 - 8 * plane), shifted(words, 4 - 8 * plane)
        return _as_float(sign & 0x8000 | rest & 0x07F0) * 2.0**120
    codes, zeros = shifted(words, -plane * coding.bits), headers.astype(jnp.uint16)
    if coding.kind == "int4":
        return _as_float(codes & 15 | _128) - per_column(_as_float(zeros & 15 | _128), codes)
    return _centred(codes) - per_column(_centred(zeros), codes)


def _centred(codes: UInt16[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The low byte less 128. Its top bit does not fit, and chooses between 256 and 128."""
    return _as_float(codes & 127 | _128) - _as_float(codes & 128 ^ (_128 | 128))


def _as_float(bits: UInt16[Array, "*shape"]) -> Float[Array, "*shape"]:
    return lax.bitcast_convert_type(bits, jnp.bfloat16)


def _copied(weight: Narrow, inputs: int) -> int:
    """The groups whose headers a step copies for each band. That may be more than it reads."""
    least = LEAST_COPIED_BYTES // (BAND * weight.headers.dtype.itemsize)
    return max(inputs // weight.coding.group, least)


def _locate(weight: Narrow, row: Index, column: Index, inputs: int) -> tuple[Array, Array]:
    """Where the copy of a band's headers starts, and how many that it skips at the array's end."""
    first = lax.div(row, BAND) * weight.groups + lax.div(column, weight.coding.group)
    start = lax.min(first, weight.headers.shape[-2] - _copied(weight, inputs))
    return start, first - start
