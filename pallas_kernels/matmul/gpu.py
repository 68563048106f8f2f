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
from pallas_kernels.gpu.launch import Index, Ref, Stream, launch, plgpu, stream
from pallas_kernels.gpu.operation import Operation, random_like
from pallas_kernels.gpu.registers import Layouts, per_column, per_row
from pallas_kernels.matmul import reference

MOST_ROWS = 256


class Tiles(NamedTuple):
    """A program makes `rows` by `outputs` sums, from `inputs` columns at a time."""

    rows: int
    outputs: int
    inputs: int
    stages: int
    early: bool


class Product(NamedTuple):
    """The operands of `norm(x) @ weight.T + bias`: arrays outside a kernel, references inside."""

    x: Any
    weight: Any
    norm: Any = None
    bias: Any = None

    def in_tiles(self, tiles: Tiles) -> "Product":
        """Without a norm, the inputs are rounded first, which XLA leaves to their producer."""
        x = self.x.reshape(-1, self.x.shape[-1])
        x = x.astype(self.weight.dtype) if self.norm is None else x
        return self._replace(x=registers.padded_rows(x, tiles.rows))


def sums_of(
    refs: Product, row: Index, starts: Sequence[Index], eps: float, card: Card, tiles: Tiles
) -> list[Float[Array, "rows outputs"]]:
    """In a kernel, a tile of the product for each of these first rows of the weights."""
    layouts, width = Layouts.shared(card, tiles.rows, refs.weight.dtype), refs.weight.shape[1]

    def step(index: Array, weights: Sequence[Ref], carry: Any) -> Any:
        (sums, squares), columns = carry, pl.ds(index * tiles.inputs, tiles.inputs)
        if tiles.early and not card.interpret:  # Nothing but weights may be read before this.
            plgpu.griddepcontrol_launch_dependents()
            plgpu.griddepcontrol_wait()
        x = registers.load_rows(refs.x.at[:, columns], row, tiles.rows, layouts.left)
        if refs.norm is not None:
            squares += jnp.sum(x * x, axis=1)
            x *= per_column(registers.load(refs.norm.at[columns], layouts.left.reduce(0)), x)
        x = x.astype(refs.weight.dtype)
        multiply = functools.partial(registers.multiply_shared, card, transposed=True)
        return [multiply(total, x, w) for total, w in zip(sums, weights, strict=True)], squares

    streams = [
        Stream(refs.weight, (tiles.outputs, tiles.inputs), lambda i, at=at: (at, i * tiles.inputs))
        for at in starts
    ]
    zeros = [registers.full((tiles.rows, tiles.outputs), 0, layouts.sums) for _ in starts]
    carry = zeros, registers.full((tiles.rows,), 0, layouts.left.reduce(1))
    sums, squares = stream(card, streams, width // tiles.inputs, tiles.stages, step, carry)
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
    product = product.in_tiles(tiles)

    def body(refs: SimpleNamespace) -> None:
        row, column = refs.row * tiles.rows, refs.column * tiles.outputs
        starts = [skipped + column + part * outputs for part in range(1 + gated)]
        y, *up = sums_of(refs.product, row, starts, eps, card, tiles)
        y, own = gate_of(y, gelu) * up[0] if gated else y, pl.ds(column, tiles.outputs)
        if refs.residual is not None:
            y += registers.load_rows(refs.residual.at[:, own], row, tiles.rows, layout)
        registers.store_rows(refs.out.at[:, own], row, y, layout)

    # The next product would round a gate's result anyway, and XLA cancels the two casts.
    dtype = product.weight.dtype if gated and residual is None else jnp.float32
    if residual is not None:
        residual = registers.padded_rows(residual.reshape(-1, outputs), tiles.rows)
    # Rows vary fastest, so programs that read the same weights run together and share the L2.
    grid = {"column": outputs // tiles.outputs, "row": pl.cdiv(batch * nodes, tiles.rows)}
    out = {"out": jax.ShapeDtypeStruct((len(product.x), outputs), dtype)}
    found = launch(body, "linear", card, grid, {"product": product, "residual": residual}, out)
    return found["out"][: batch * nodes].reshape(batch, nodes, outputs).astype(jnp.float32)


def tiles_for(product: Product, widths: Sequence[int], parts: int, card: Card) -> list[Tiles]:
    """For programs that take `parts` tiles of the weights, each with one of these `widths`."""
    rows, (outputs, inputs) = math.prod(product.x.shape[:-1]), product.weight.shape
    if rows > MOST_ROWS or product.weight.dtype != jnp.bfloat16 or inputs % 64 or outputs % 8:
        return []
    found = []
    for width in widths:
        tile = min(64, max(16, pl.next_power_of_2(rows)), 8192 // (parts * width))  # for registers
        # A step reads at most 32 KiB of weights, and no more inputs than the registers hold.
        most = min(256 if rows == 1 else 128, 16384 // (parts * width))
        is_crowded = tile == 64 and parts > 1 and not card.copies_in_bulk  # Copies take some too.
        span = math.gcd(inputs, 64 if is_crowded else max(64, most))
        # Half of the shared memory, so that the next launch can start beside this one.
        stages = (card.shared_kib << 9) // (2 * parts * width * span)
        found.append(Tiles(tile, width, span, min(max(stages, 2), 6), card.copies_in_bulk))
    return found + [tiles._replace(early=False) for tiles in found[:1] if tiles.early]


def _tiles(
    product: Product, residual: Any, *, gated: bool, skipped: int, card: Card, **_: Any
) -> list[Tiles]:
    """Wider tiles read the inputs fewer times, as long as they leave no processor idle."""
    outputs = (len(product.weight) - skipped) // (1 + gated)
    widths = [width for width in (128, 64, 32) if outputs % width == 0 and width << gated <= 128]
    widths.sort(key=lambda width: max(card.processors - outputs // width, 0))
    return tiles_for(product, widths[:2], 1 + gated, card)


def _twin(
    product: Product, residual: Any, *, eps: float, gated: bool, skipped: int, gelu: bool
) -> Float[Array, "batch nodes outputs"]:
    norm = None if product.norm is None else Norm(product.norm, eps)
    bias = None if product.bias is None else product.bias[skipped:]
    return reference.linear(product.x, product.weight, norm, bias, gated, residual, skipped, gelu)


def example_product(key: Array, product: Product) -> Product:
    product = random_like(key, product)
    return product._replace(weight=product.weight * product.weight.shape[1] ** -0.5)


def _example(key: Array, product: Product, residual: Any, **_: Any) -> tuple[Any, ...]:
    return example_product(key, product), random_like(key, residual)


linear = Operation("linear", _twin, _kernel, _tiles, _example, lambda *_, **__: 2e-2)
