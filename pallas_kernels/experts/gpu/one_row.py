"""Experts for a pass of one row, in four launches: the router, its picks, and the two products.

Such a pass only waits for memory. So there are many small programs, each with its few rows of
weights loaded straight into registers, and no tensor cores.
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
from pallas_kernels.experts.held import held_picks
from pallas_kernels.experts.records import Mixture, Picks
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref

_ROUTER_PROGRAMS = 128


def mix_experts(
    x: Float[Array, "1 1 hidden"],
    mixture: Mixture,
    size: Int[Array, " 1"],
    norm: Norm,
    tiling: Tiling,
    interpret: bool,
) -> Float[Array, "1 1 hidden"]:
    logits, normed = score(x.ravel(), mixture, norm, interpret)
    picks, mixture = held_picks(route(logits[None, None], mixture, size, interpret), mixture)
    inner = project_up(normed, mixture, picks, tiling.up, interpret)
    residual = mixture.residual(x).ravel()
    return project_down(inner, mixture, picks, residual, tiling.down, interpret).reshape(x.shape)


def score(
    x: Float[Array, " hidden"], mixture: Mixture, norm: Norm, interpret: bool
) -> tuple[Float[Array, " logits"], Float[Array, " hidden"]]:
    """The router's logits, and the normed row as the experts take it."""
    count = len(mixture.router.data)
    tile = Product(pl.next_power_of_2(max(1, count // _ROUTER_PROGRAMS)), len(x), warps=8)
    logits, normed = pl.pallas_call(
        functools.partial(_router, eps=norm.eps, outputs=tile.outputs),
        out_shape=[
            jax.ShapeDtypeStruct((count,), jnp.float32),
            jax.ShapeDtypeStruct(x.shape, mixture.gate_up.dtype),
        ],
        grid=(pl.cdiv(count, tile.outputs),),
        compiler_params=tile.params,
        interpret=interpret,
        name="row_router",
    )(x, norm.weight, mixture.router_norm, mixture.router.data)
    return logits, normed


def project_up(
    normed: Float[Array, " hidden"], mixture: Mixture, picks: Picks, tile: Product, interpret: bool
) -> Float[Array, "picks width"]:
    width, activation = mixture.down.columns, Activation.of(mixture)
    tile = tile.fitted(width, len(normed))
    return pl.pallas_call(
        functools.partial(_up, activation=activation, tile=tile),
        out_shape=jax.ShapeDtypeStruct((mixture.routing.picks, width), mixture.down.dtype),
        grid=(pl.cdiv(width, tile.outputs), mixture.routing.picks),
        compiler_params=tile.params,
        interpret=interpret,
        name="row_experts_up",
    )(normed, mixture.gate_up.data, picks.experts.ravel())


def project_down(
    inner: Float[Array, "picks width"],
    mixture: Mixture,
    picks: Picks,
    x: Float[Array, " hidden"],
    tile: Product,
    interpret: bool,
) -> Float[Array, " hidden"]:
    """`x` plus the weighted sum over the picks."""
    tile = tile.fitted(len(x), inner.shape[1])
    return pl.pallas_call(
        functools.partial(_down, tile=tile),
        out_shape=jax.ShapeDtypeStruct(x.shape, jnp.float32),
        grid=(pl.cdiv(len(x), tile.outputs),),
        compiler_params=tile.params,
        interpret=interpret,
        name="row_experts_down",
    )(inner, mixture.down.data, picks.experts.ravel(), picks.weights.ravel(), x)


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
    """Runs of columns, unrolled so that their loads are under way together.

    Each output loads the input row for itself. A broadcast would pass through shared memory, and
    its barriers would make the loads wait for each other.
    """
    for first in range(0, inputs, tile.inputs):
        column = first + jnp.arange(tile.inputs)
        yield jnp.broadcast_to(column[None, :], (tile.outputs, tile.inputs))


def _wide(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return values.astype(jnp.float32)
