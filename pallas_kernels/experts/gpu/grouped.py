"""Experts for many rows: two products over tiles of rows that picked the same expert.

A tile gathers its rows and scatters its results by the numbers of its picks, so nothing is moved
into sorted order. Each pick has its own result row, and XLA sums them in a fixed order.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.common.numerics import product_options, rms_norm
from pallas_kernels.common.records import Norm
from pallas_kernels.experts.gpu.activation import Activation
from pallas_kernels.experts.gpu.routing import group, route
from pallas_kernels.experts.gpu.tiles import Product, Tiling
from pallas_kernels.experts.records import Mixture
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import kernel_call
from pallas_kernels.matmul.reference import linear


def mix_experts(
    x: Float[Array, "batch nodes hidden"],
    mixture: Mixture,
    size: Int[Array, " batch"],
    norm: Norm,
    tiling: Tiling,
    interpret: bool,
) -> Float[Array, "batch nodes hidden"]:
    normed = rms_norm(x, norm)
    logits = linear(x, mixture.router.data, mixture.norm_for_router(norm))
    picks, mixture = mixture.on_this_device(route(logits, mixture, size, interpret))
    routing, hidden = mixture.routing, x.shape[-1]
    groups = group(picks.experts, routing.stacked, tiling.rows, interpret)
    rows = normed.reshape(-1, hidden).astype(mixture.gate_up.dtype)

    def multiply(
        name: str, rows: Array, stack: Array, tile: Product, gate: Activation | None = None
    ) -> Float[Array, "picks outputs"]:
        """Each pick's row times its expert's matrix. A `gate` halves the outputs."""
        outputs, dtype = (mixture.down.columns, mixture.down.dtype) if gate else (hidden, "float32")
        tile = tile.fitted(outputs, rows.shape[1])
        kernel = functools.partial(_kernel, tile=tile, gate=gate)
        grid = (len(groups.experts) * pl.cdiv(outputs, tile.outputs),)
        out = jax.ShapeDtypeStruct((picks.experts.size, outputs), dtype)
        call = kernel_call(kernel, name, grid, out, interpret, tile.warps, tile.stages)
        return call(rows, stack, *groups)

    inner = multiply("experts_up", rows, mixture.gate_up.data, tiling.up, Activation.of(mixture))
    results = multiply("experts_down", inner, mixture.down.data, tiling.down)
    results = results.reshape(-1, routing.picks, hidden)
    if mixture.down.cut:  # The results of other devices' picks were never written.
        results = jnp.where((picks.experts < routing.stacked)[..., None], results, 0)
    mixed = sum(picks.weights[:, rank, None] * results[:, rank] for rank in range(routing.picks))
    # The results of padding nodes were never written.
    live = jnp.arange(x.shape[1]) < size[:, None]
    residual = mixture.residual(x)
    return jnp.where(live[:, :, None], residual + jnp.reshape(mixed, x.shape), residual)


def _kernel(
    rows: Ref,
    stack: Ref,
    tile_experts: Ref,
    tile_picks: Ref,
    out: Ref,
    *,
    tile: Product,
    gate: Activation | None,
) -> None:
    """`out[pick] = rows[pick's row] @ stack[expert].T`, whose two halves a `gate` joins."""
    (picks, outputs), inputs, places = out.shape, rows.shape[1], tile_picks.shape[1]
    # Columns vary fastest, then an expert's tiles: programs that share operands run together.
    across = pl.cdiv(outputs, tile.outputs)
    index = lax.div(pl.program_id(0), across)
    output = lax.rem(pl.program_id(0), across) * tile.outputs + jnp.arange(tile.outputs)
    expert = memory.load(tile_experts, (index,), None)
    product = functools.partial(
        lax.dot_general,
        dimension_numbers=(((1,), (1,)), ((), ())),
        **product_options(stack.dtype),
    )

    @pl.when(expert >= 0)
    def _() -> None:
        pick = memory.load(tile_picks, (index, jnp.arange(places)), None)[:, None]
        row = lax.div(pick, picks // rows.shape[0])

        def add(step: Array, sums: list[Array]) -> list[Array]:
            column = (step * tile.inputs + jnp.arange(tile.inputs))[None, :]
            wanted, stored = pick < picks, None
            if inputs % tile.inputs or outputs % tile.outputs:
                wanted &= column < inputs
                stored = (output[:, None] < outputs) & (column < inputs)
            left = memory.load(rows, (row, column), wanted)
            at = [(expert, part * outputs + output[:, None], column) for part in range(len(sums))]
            parts = [memory.load(stack, index, stored) for index in at]
            return [total + product(left, part) for total, part in zip(sums, parts, strict=True)]

        zeros = [jnp.zeros((places, tile.outputs), jnp.float32)] * (stack.shape[1] // outputs)
        sums = lax.fori_loop(0, pl.cdiv(inputs, tile.inputs), add, zeros)
        wanted = (pick < picks) & (output[None, :] < outputs)
        result = sums[0] if gate is None else gate(expert, *sums)
        memory.store(out, (pick, output[None, :]), wanted, result.astype(out.dtype))
