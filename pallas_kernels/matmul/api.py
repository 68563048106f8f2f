"""The contracts of the matrix products, and the choice of an implementation."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import is_pallas, uses_cpu_kernels
from pallas_kernels.common.cuts import is_partitioned
from pallas_kernels.common.numerics import einsum
from pallas_kernels.common.records import Norm
from pallas_kernels.cpu import narrow_packing, packing
from pallas_kernels.matmul import cpu, reference
from pallas_kernels.matmul.matrix import Matrix


def linear(
    x: Float[Array, "batch nodes inputs"],
    matrix: Matrix,
    size: Int[Array, " batch"] | None = None,
    *,
    norm: Norm | None = None,
    bias: Float[Array, " rows"] | None = None,
    gated: bool = False,
    residual: Float[Array, "batch nodes outputs"] | None = None,
    first_part: int = 0,
    gelu: bool = False,
) -> Float[Array, "batch nodes outputs"]:
    """`residual + activation(norm(x) @ matrix.T + bias)`, by the matrix's own implementation.

    When `gated`, the matrix has two parts and the activation is `silu(first) * second`, or with
    `gelu` the same with GELU's tanh form. Parts before `first_part` are left out, with their share
    of the bias. A matrix with a `cut` takes only a bias and a residual. A gated result may have
    been rounded to the matrix's type.

    For integer weights in bfloat16, the CPU kernels round each run of 32 or 64 inputs to integers
    instead: of 16 bits against weights of 8, and of 8 bits against weights of 4.
    """
    if matrix.cut:
        y = matrix.cut.total(linear(x, dataclasses.replace(matrix, cut=None)))
        return sum((term for term in (bias, residual) if term is not None), y)
    skipped = sum(matrix.parts[:first_part])
    if isinstance(matrix.data, tuple):
        y = jnp.concatenate([linear(x, piece, size, norm=norm) for piece in matrix.data], axis=-1)
        bias = None if bias is None else bias[skipped:]
        return reference.finish(y[..., skipped:], bias, gated, residual, gelu)
    x, norm = in_stored_order(x, matrix, norm)
    if is_pallas(matrix.implementation) and not is_partitioned(x):
        from pallas_kernels.matmul import gpu

        product = gpu.Product(x, matrix.data, norm and norm.weight, bias)
        settings = {"eps": norm.eps if norm else 0.0, "gated": gated, "gelu": gelu}
        return gpu.linear(matrix.implementation, product, residual, skipped=skipped, **settings)
    bias = None if bias is None else bias[skipped:]
    if uses_cpu_kernels(matrix.implementation):
        return cpu.linear(x, matrix, size, norm, bias, gated, residual, first_part, gelu)
    return reference.linear(x, matrix.data, norm, bias, gated, residual, skipped, gelu)


def in_stored_order(
    x: Float[Array, "batch nodes inputs"], matrix: Matrix, norm: Norm | None
) -> tuple[Float[Array, "batch nodes inputs"], Norm | None]:
    """The inputs and their norm, rearranged as the matrix's columns are."""
    if matrix.order is None:
        return x, norm
    return x[..., matrix.order], norm and Norm(norm.weight[matrix.order], norm.eps)


def take_rows(matrix: Matrix, ids: Int[Array, "*ids"]) -> Float[Array, "*ids columns"]:
    """Rows of a one-part matrix, in float32, so that a tied embedding is stored once."""
    on_cpu, data, coding = uses_cpu_kernels(matrix.implementation), matrix.data, matrix.coding
    if coding is None and on_cpu:
        return packing.take_rows(data, ids, matrix.columns)
    if coding is None:
        return data.at[ids].get(mode="clip").astype(jnp.float32)
    if on_cpu:
        rows = narrow_packing.take_rows(data, ids, matrix.columns, coding)
    else:
        rows = data.take_rows(ids)
    return rows if matrix.order is None else rows[..., jnp.argsort(matrix.order)]


def picked_products(
    x: Float[Array, "batch nodes inputs"],
    stack: Matrix,
    picks: Int[Array, "batch nodes picks"],
    size: Int[Array, " batch"],
) -> Float[Array, "batch nodes outputs"]:
    """`stack[pick] @ x` for each of a node's picks, side by side. No other matrix is read.

    The stack is wide.
    """
    if not uses_cpu_kernels(stack.implementation):
        picked = stack.data.at[picks].get(mode="clip").reshape(*x.shape[:2], -1, stack.columns)
        return einsum("bni,bnoi->bno", x.astype(stack.dtype), picked)

    parts = stack.parts * picks.shape[-1]

    def multiply(row: Array, chosen: Array) -> Array:
        panels = stack.data.at[chosen].get(mode="clip").reshape(-1, *stack.data.shape[2:])
        return linear(row[None, None], dataclasses.replace(stack, data=panels, parts=parts))[0, 0]

    def one_node(node: tuple[Array, Array, Array]) -> Array:
        """A node's matrices are gathered and used while they are in the processor's cache."""
        return lax.cond(node[0], multiply, lambda *_: jnp.zeros(sum(parts), jnp.float32), *node[1:])

    live = jnp.arange(x.shape[1]) < size[:, None]
    nodes = live.ravel(), x.reshape(live.size, -1), picks.reshape(live.size, -1)
    return lax.map(one_node, nodes).reshape(*live.shape, -1)
