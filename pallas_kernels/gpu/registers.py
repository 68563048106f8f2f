"""Tiles in a warpgroup's registers: their layouts, loads, stores and products.

Mosaic has no masked load. An array of up to `FEW_ROWS` rows is therefore read and written row by
row, and any other is first padded to whole tiles.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxtyping import Array, Float, Shaped, UInt16

from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Ref, plgpu, swizzled

FEW_ROWS = 8


class Layouts(NamedTuple):
    """Those of a product with `rows` rows. With under 64, the four warps share out its columns."""

    left: Any
    right: Any
    sums: Any

    @staticmethod
    def of(rows: int) -> "Layouts":
        """For `multiply`."""
        kinds = plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC
        return Layouts(*(kind(jnp.bfloat16, m_warps=min(rows // 16, 4)) for kind in kinds))

    @staticmethod
    def shared(card: Card, rows: int, dtype: Any) -> "Layouts":
        """For `multiply_shared`."""
        if _uses_wgmma(card, rows, dtype):
            return Layouts(plgpu.Layout.WGMMA, None, plgpu.Layout.WGMMA)
        return Layouts.of(rows)


def relayout(x: Shaped[Array, "*shape"], old: Any, new: Any) -> Shaped[Array, "*shape"]:
    """The same values in another layout. They pass through shared memory."""

    def exchange(_: Ref, buffer: Ref) -> Array:
        store(buffer, plgpu.layout_cast(x, old))
        return load(buffer, new)

    if old == new:
        return x
    is_tiled = x.ndim == 2 and x.shape[1] * x.dtype.itemsize % 128 == 0
    transforms = swizzled(x.dtype) if is_tiled else ()
    # A sum across warps writes to the first free bytes without waiting for slower warps' loads.
    spacer = plgpu.SMEM((plgpu.CompilerParams().reduction_scratch_bytes,), jnp.int8)
    return pl.run_scoped(exchange, spacer, plgpu.SMEM(x.shape, x.dtype, transforms=transforms))


def full(shape: tuple[int, ...], value: float, layout: Any) -> Float[Array, "*shape"]:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), layout)


def per_row(values: Shaped[Array, " rows"], like: Array) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(values, like.shape, [0])


def per_column(values: Shaped[Array, " columns"], like: Array) -> Shaped[Array, "rows columns"]:
    return lax.broadcast_in_dim(values, like.shape, [1])


def shifted_pairs(
    card: Card, x: UInt16[Array, "rows columns"], left: int, layout: Any
) -> UInt16[Array, "rows columns"]:
    """`x << left`, or `x >> -left`, except that the bits which enter are a neighbour's.

    It shifts whole registers of two values, which LLVM would take apart to shift them one by one.
    """
    if card.interpret or not left:
        return x if not left else x << left if left > 0 else x >> -left

    def shift(_: Any, tile: Any) -> Any:
        found, word = tile.copy(), ir.IntegerType.get_signless(32)
        move, count = arith.shli if left > 0 else arith.shrui, arith.constant(word, abs(left))
        for index, pair in np.ndenumerate(tile.registers):
            found.registers[index] = utils.bitcast(
                move(utils.bitcast(pair, word), count), pair.type
            )
        return found

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(shift)(x)


def load(ref: Ref, layout: Any) -> Array:
    """From global memory, or from anywhere in a layout that may have bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, x: Array) -> None:
    """Like `load`. jax 0.11.2 has no such call, and accepts any layout."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)
    else:
        ref[...] = x.astype(ref.dtype)


def padded_rows(array: Shaped[Array, "*leading rows columns"], tile: int) -> Array:
    """The array as `load_rows` needs it."""
    rows = array.shape[-2]
    return jnp.pad(
        array, [(0, 0)] * (array.ndim - 2) + [(0, stored_rows(rows, tile) - rows), (0, 0)]
    )


def stored_rows(rows: int, tile: int) -> int:
    return rows if rows <= FEW_ROWS else rows + -rows % tile


def load_rows(ref: Ref, first: Index, rows: int, layout: Any) -> Shaped[Array, "rows columns"]:
    """A tile from a matrix. Past the end of one with few rows, the first row is repeated."""
    if ref.shape[0] > FEW_ROWS:
        return load(ref.at[pl.ds(first, rows)], layout)
    shape = rows, ref.shape[1]
    tile, *others = (
        plgpu.layout_cast(
            lax.broadcast_in_dim(load(ref.at[row], layout.reduce(0)), shape, [1]), layout
        )
        for row in range(ref.shape[0])
    )
    for row, other in enumerate(others, 1):
        tile = jnp.where(iota(shape, 0, layout) == row, other, tile)
    return tile


def store_rows(ref: Ref, first: Index, tile: Float[Array, "rows columns"], layout: Any) -> None:
    """The inverse of `load_rows`, for a float32 tile."""
    if ref.shape[0] > FEW_ROWS:
        return store(ref.at[pl.ds(first, len(tile))], tile)
    for row in range(ref.shape[0]):
        alone = jnp.where(iota(tile.shape, 0, layout) == row, tile, 0)
        store(ref.at[row], alone.sum(axis=0))


def multiply(
    card: Card, sums: Float[Array, "rows columns"], left: Sequence[Array], right: Sequence[Array]
) -> Float[Array, "rows columns"]:
    """`sums + left @ right`, for operands in `parts`. The smallest terms are left out."""
    layouts, order = Layouts.of(len(sums)), max(len(left), len(right))
    pairs = itertools.product(range(len(left)), range(len(right)))
    for i, j in sorted((pair for pair in pairs if sum(pair) < order), key=sum, reverse=True):
        if card.interpret:  # The interpreter has no rule for `mma`.
            sums += jnp.dot(left[i], right[j], preferred_element_type=jnp.float32)
        else:
            sums = plgpu.mma(sums, *map(plgpu.layout_cast, (left[i], right[j]), layouts))
    return sums


def multiply_shared(
    card: Card,
    sums: Float[Array, "rows columns"],
    left: Float[Array, "rows inner"],
    right: Ref,
    *,
    transposed: bool,
) -> Float[Array, "rows columns"]:
    """`sums + left @ right`, for a swizzled tile in shared memory, where `wgmma` can read it."""
    view, layouts = right.T if transposed else right, Layouts.of(len(sums))
    if _uses_wgmma(card, len(sums), left.dtype):
        return pl.run_state(lambda acc: plgpu.wgmma(acc, left, view))(plgpu.ACC.init(sums))
    if transposed or left.dtype == jnp.bfloat16:
        rights = parts(plgpu.load(view, layout=layouts.right))
    else:  # Only 16-bit values can be transposed as they are loaded.
        whole = Layouts.of(min(view.shape[0], 64)).sums
        rights = [relayout(part, whole, layouts.right) for part in parts(load(view, whole))]
    return multiply(card, sums, parts(left), rights)


def parts(x: Float[Array, "*shape"], count: int = 3) -> list[Float[Array, "*shape"]]:
    """bfloat16 values that add up to `x`. Three hold all of float32's bits, which TF32 does not."""
    found = [x.astype(jnp.bfloat16)]
    for _ in range(count - 1 if x.dtype == jnp.float32 else 0):
        x -= found[-1].astype(jnp.float32)
        found.append(x.astype(jnp.bfloat16))
    return found


def _uses_wgmma(card: Card, rows: int, dtype: Any) -> bool:
    return card.has_wgmma and rows % 64 == 0 and dtype == jnp.bfloat16
