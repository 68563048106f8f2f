"""Experts for a pass of one row, in four launches: the router, its picks, and the two products.

Such a pass is memory-bound. It uses many small programs and no tensor cores, and each program
loads its few rows of weights straight into registers.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.experts.gpu.activation import Activation
from pallas_kernels.experts.gpu.routing import route
from pallas_kernels.experts.gpu.tiles import Product, Tiling
from pallas_kernels.experts.records import Mixture
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import float32_shape, kernel_call

_ROUTER_PROGRAMS = 128


def mix_experts(
    x: Float[Array, "1 1 hidden"],
    mixture: Mixture,
    size: Int[Array, " 1"],
    norm: Norm,
    tiling: Tiling,
    interpret: bool,
) -> Float[Array, "1 1 hidden"]:
    hidden, width, count = x.shape[-1], mixture.down.columns, len(mixture.router.data)

    # The router's kernel also returns the normed row, which is the experts' input.
    outputs = pl.next_power_of_2(max(1, count // _ROUTER_PROGRAMS))
    kernel = functools.partial(_router, eps=norm.eps, outputs=outputs)
    out = [float32_shape(count), jax.ShapeDtypeStruct((hidden,), mixture.gate_up.dtype)]
    call = kernel_call(kernel, "row_router", (pl.cdiv(count, outputs),), out, interpret, warps=8)
    logits, normed = call(x.ravel(), norm.weight, mixture.router_norm, mixture.router.data)
    picks, mixture = mixture.on_this_device(route(logits[None, None], mixture, size, interpret))

    tile = tiling.up.fitted(width, hidden)
    kernel = functools.partial(_up, activation=Activation.of(mixture), tile=tile)
    grid = (pl.cdiv(width, tile.outputs), mixture.routing.picks)
    out = jax.ShapeDtypeStruct((mixture.routing.picks, width), mixture.down.dtype)
    call = kernel_call(kernel, "row_experts_up", grid, out, interpret, tile.warps, tile.stages)
    inner = call(normed, mixture.gate_up.data, picks.experts.ravel())

    # The second product also weighs the picks, sums them and adds the residual.
    tile, residual = tiling.down.fitted(hidden, width), mixture.residual(x).ravel()
    kernel = functools.partial(_down, tile=tile)
    grid, out = (pl.cdiv(hidden, tile.outputs),), float32_shape(hidden)
    call = kernel_call(kernel, "row_experts_down", grid, out, interpret, tile.warps, tile.stages)
    mixed = call(inner, mixture.down.data, picks.experts.ravel(), picks.weights.ravel(), residual)
    return mixed.reshape(x.shape)


def _router(
    x: Ref,
    norm_weight: Ref,
    router_norm: Ref | None,
    router: Ref,
    logits: Ref,
    normed: Ref,
    *,
    eps: float,
    outputs: int,
) -> None:
    count, hidden = router.shape
    output = pl.program_id(0) * outputs + jnp.arange(outputs)
    column = jnp.arange(pl.next_power_of_2(hidden))
    stored = (output < count)[:, None] & (column < hidden)[None, :]
    matrix = memory.load(router, (output[:, None], column[None, :]), stored)
    row, weight = (memory.load(ref, (column,), column < hidden) for ref in (x, norm_weight))
    row *= lax.rsqrt(jnp.sum(row * row) / hidden + eps)
    own = weight if router_norm is None else memory.load(router_norm, (column,), column < hidden)
    terms = _wide(matrix) * _wide((row * own).astype(router.dtype))[None, :]
    memory.store(logits, (output,), output < count, jnp.sum(terms, axis=1))
    wanted = (column < hidden) & (pl.program_id(0) == 0)
    memory.store(normed, (column,), wanted, (row * weight).astype(normed.dtype))


def _up(
    normed: Ref, stack: Ref, experts: Ref, inner: Ref, *, activation: Activation, tile: Product
) -> None:
    pick, width = pl.program_id(1), inner.shape[1]
    expert = memory.load(experts, (pick,), None)
    output = pl.program_id(0) * tile.outputs + jnp.arange(tile.outputs)
    rows = (output < width) & (expert < stack.shape[0])
    gate = up = jnp.zeros((tile.outputs, tile.inputs), jnp.float32)
    for column in _steps(normed.shape[0], tile):
        stored = rows[:, None] & (column < normed.shape[0])
        row = _wide(memory.load(normed, (column,), stored))
        gate += row * _wide(memory.load(stack, (expert, output[:, None], column), stored))
        up += row * _wide(memory.load(stack, (expert, width + output[:, None], column), stored))
    result = activation(expert, jnp.sum(gate, axis=1), jnp.sum(up, axis=1)).astype(inner.dtype)
    memory.store(inner, (pick, output), output < width, result)


def _down(
    inner: Ref, stack: Ref, experts: Ref, weights: Ref, x: Ref, out: Ref, *, tile: Product
) -> None:
    (picks, width), (hidden,) = inner.shape, x.shape
    output = pl.program_id(0) * tile.outputs + jnp.arange(tile.outputs)
    residual = memory.load(x, (output,), output < hidden)
    total = jnp.zeros((tile.outputs, tile.inputs), jnp.float32)
    each = list(map(jnp.int32, range(picks)))
    chosen = [[memory.load(ref, (pick,), None) for ref in (experts, weights)] for pick in each]
    for pick, (expert, weight) in zip(each, chosen, strict=True):
        rows = (output < hidden) & (expert < stack.shape[0])
        for column in _steps(width, tile):
            stored = rows[:, None] & (column < width)
            row = weight * _wide(memory.load(inner, (pick, column), stored))
            total += row * _wide(memory.load(stack, (expert, output[:, None], column), stored))
    memory.store(out, (output,), output < hidden, residual + jnp.sum(total, axis=1))


def _steps(inputs: int, tile: Product) -> Iterator[Int[Array, "outputs columns"]]:
    """Runs of columns, unrolled so that their loads overlap.

    Each output loads the input row for itself. A broadcast would pass through shared memory, and
    its barriers would make the loads wait for each other.
    """
    for first in range(0, inputs, tile.inputs):
        column = first + jnp.arange(tile.inputs)
        yield jnp.broadcast_to(column[None, :], (tile.outputs, tile.inputs))


def _wide(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return values.astype(jnp.float32)
