"""A product of up to 256 rows in one launch, with its norm, bias, gate and residual.

A program streams a few rows of the weights through shared memory, and reads the inputs straight
into registers. The norm's weight multiplies the inputs and its scale the sums, so the inputs are
read once. From Hopper on, a launch fetches its first weights while the launch before it still runs.
"""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import Norm
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, launch, plgpu
from pallas_kernels.gpu.operation import Operation, random_like
from pallas_kernels.gpu.registers import Layouts, per_column, per_row
from pallas_kernels.matmul import gpu_narrow, reference
from pallas_kernels.matmul.gpu_example import checked_weight, random_weight
from pallas_kernels.matmul.gpu_weights import (
    Adder,
    Tiles,
    fold_weights,
    layouts_for,
    padded_to,
    stored_shape,
    tiles_for,
)
from pallas_kernels.matmul.narrow import BAND, Narrow


class Product(NamedTuple):
    """The operands of `norm(x) @ weight.T + bias`: arrays outside a kernel, references inside.

    The weight may be a `Narrow` of either.
    """

    x: Any
    weight: Any
    norm: Any = None
    bias: Any = None

    def in_tiles(self, tiles: Tiles) -> "Product":
        """Without a norm, the inputs are rounded first, which XLA leaves to their producer."""
        x = self.x.reshape(-1, self.x.shape[-1])
        x = x.astype(self.weight.dtype) if self.norm is None else x
        rows, columns = stored_shape(self.weight)
        if isinstance(self.weight, Narrow) and len(x) > gpu_narrow.FEW_ROWS:
            x = jnp.pad(x, ((0, -len(x) % tiles.rows), (0, 0)))
        x = registers.padded_rows(padded_to(x, columns), tiles.rows)
        return Product(x, self.weight, padded_to(self.norm, columns), padded_to(self.bias, rows))


def sums_of(
    refs: Product, row: Index, starts: Sequence[Index], eps: float, card: Card, tiles: Tiles
) -> list[Float[Array, "rows outputs"]]:
    """In a kernel, a tile of the product for each of these first rows of the weights."""
    layouts, width = layouts_for(refs.weight, card, tiles), refs.weight.shape[1]

    def step(index: Array, adders: Sequence[Adder], carry: Any) -> Any:
        (sums, squares), columns = carry, pl.ds(index * tiles.inputs, tiles.inputs)
        if tiles.early and not card.interpret:  # Nothing but weights may be read before this.
            plgpu.griddepcontrol_launch_dependents()
            plgpu.griddepcontrol_wait()
        x = registers.load_rows(refs.x.at[:, columns], row, tiles.rows, layouts.left)
        if refs.norm is not None:
            squares += jnp.sum(x * x, axis=1)
            x *= per_column(registers.load(refs.norm.at[columns], layouts.left.reduce(0)), x)
        x = x.astype(refs.weight.dtype)
        return [add(total, x) for total, add in zip(sums, adders, strict=True)], squares

    places = [lambda index, at=at: (at, index * tiles.inputs) for at in starts]
    zeros = [registers.full((tiles.rows, tiles.outputs), 0, layouts.sums) for _ in starts]
    carry = zeros, registers.full((tiles.rows,), 0, layouts.left.reduce(1))
    steps = stored_shape(refs.weight)[1] // tiles.inputs
    sums, squares = fold_weights(refs.weight, places, card, tiles, steps, step, carry)
    if refs.norm is not None:
        scale = lax.rsqrt(squares / width + eps)
        scale = registers.relayout(scale, layouts.left.reduce(1), layouts.sums.reduce(1))
        sums = [total * per_row(scale, total) for total in sums]
    if refs.bias is not None:
        biases = (refs.bias.at[pl.ds(at, tiles.outputs)] for at in starts)
        biases = (registers.load(bias, layouts.sums.reduce(0)) for bias in biases)
        sums = [total + per_column(bias, total) for total, bias in zip(sums, biases, strict=True)]
    return sums


def gate_of(gate: Float[Array, "*shape"], gelu: bool) -> Float[Array, "*shape"]:
    """SiLU, or GELU's tanh form, which also multiplies its argument by a sigmoid."""
    slope = math.sqrt(8 / math.pi) * (1 + 0.044715 * gate * gate) if gelu else 1
    return gate / (1 + jnp.exp(-gate * slope))


def _kernel(
    product: Product,
    residual: Float[Array, "batch nodes outputs"] | None,
    *,
    eps: float,
    gated: bool,
    skipped: int,
    gelu: bool,
    card: Card,
    tiles: Tiles,
) -> Float[Array, "batch nodes outputs"]:
    batch, nodes, _ = product.x.shape
    outputs, layout = (len(product.weight) - skipped) // (1 + gated), Layouts.of(tiles.rows).sums
    product, stored = product.in_tiles(tiles), _stored_outputs(product, gated, skipped)

    def body(refs: SimpleNamespace) -> None:
        row, column = refs.row * tiles.rows, refs.column * tiles.outputs
        if stored % tiles.outputs:  # The last tile is moved back, and so overlaps its neighbour.
            last = (stored - tiles.outputs) // BAND  # In bands, so that Mosaic sees the alignment.
            column = jnp.minimum(refs.column * (tiles.outputs // BAND), last) * BAND
        starts = [skipped + column + part * outputs for part in range(1 + gated)]
        y, *up = sums_of(refs.product, row, starts, eps, card, tiles)
        y, own = gate_of(y, gelu) * up[0] if gated else y, pl.ds(column, tiles.outputs)
        if refs.residual is not None:
            y += registers.load_rows(refs.residual.at[:, own], row, tiles.rows, layout)
        if not stored % tiles.outputs:
            return registers.store_rows(refs.out.at[:, own], row, y, layout)
        y = lax.optimization_barrier(y)  # Or else the last steps sink into the branches, and spill.
        for at in range(0, tiles.outputs, BAND):
            band = refs.out.at[:, pl.ds(column + at, BAND)], row, y[:, at : at + BAND], layout
            is_own = column + at >= refs.column * tiles.outputs
            pl.when(is_own)(functools.partial(registers.store_rows, *band))

    # The next product would round a gate's result anyway, and XLA cancels the two casts.
    dtype = product.weight.dtype if gated and residual is None else jnp.float32
    if residual is not None:
        padded = padded_to(residual.reshape(-1, outputs), stored)
        residual = registers.padded_rows(padded, tiles.rows)
    # Rows vary fastest, so programs that read the same weights run together and share the L2.
    grid = {"column": pl.cdiv(stored, tiles.outputs), "row": pl.cdiv(batch * nodes, tiles.rows)}
    out = {"out": jax.ShapeDtypeStruct((len(product.x), stored), dtype)}
    found = launch(body, "linear", card, grid, {"product": product, "residual": residual}, out)
    return found["out"][: batch * nodes, :outputs].reshape(batch, nodes, -1).astype(jnp.float32)


def _stored_outputs(product: Product, gated: bool, skipped: int) -> int:
    rows = len(product.weight) if gated else stored_shape(product.weight)[0]
    return (rows - skipped) // (1 + gated)


def _tiles(
    product: Product, residual: Any, *, gated: bool, skipped: int, card: Card, **_: Any
) -> list[Tiles]:
    """Wider tiles read the inputs fewer times, as long as they leave no processor idle."""
    outputs, widths = _stored_outputs(product, gated, skipped), (128, 64, 32)[gated:]
    if isinstance(product.weight, Narrow) and outputs % BAND == skipped % BAND == 0:
        widths = [width for width in widths if width <= outputs]
    elif isinstance(product.weight, Narrow):
        return []
    else:
        widths = [width for width in widths if outputs % width == 0]
    widths.sort(key=lambda width: max(card.processors - outputs // width, 0))
    return tiles_for(product.x, product.weight, widths[:2], 1 + gated, card)


def _twin(
    product: Product, residual: Any, *, eps: float, gated: bool, skipped: int, gelu: bool
) -> Float[Array, "batch nodes outputs"]:
    norm = None if product.norm is None else Norm(product.norm, eps)
    bias = None if product.bias is None else product.bias[skipped:]
    return reference.linear(product.x, product.weight, norm, bias, gated, residual, skipped, gelu)


def example_product(key: Array, product: Product) -> Product:
    weight = random_weight(jax.random.fold_in(key, 4), product.weight)
    return random_like(key, product._replace(weight=None))._replace(weight=weight)


def _example(key: Array, product: Product, residual: Any, **_: Any) -> tuple[Any, ...]:
    return example_product(key, product), random_like(key, residual)


def _checked_at(product: Product, residual: Any) -> tuple[Any, ...]:
    if product.bias is None and residual is None:
        product = product._replace(weight=checked_weight(product.weight))
    return product, residual


linear = Operation(
    "linear", _twin, _kernel, _tiles, _example, lambda *_, **__: 2e-2, checked_at=_checked_at
)
