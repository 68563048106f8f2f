"""Products with a few matrices of a stack, which each node picks for itself."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import reference
from pallas_kernels.implementations import uses_cpu_kernels
from pallas_kernels.matrix import Matrix
from pallas_kernels.ops import linear


def picked_products(
    x: Float[Array, "batch nodes inputs"],
    stack: Matrix,
    picks: Int[Array, "batch nodes picks"],
    size: Int[Array, " batch"],
) -> Float[Array, "batch nodes outputs"]:
    """`stack[pick] @ x` for each of a node's picks, side by side. No other matrix is read."""
    if not uses_cpu_kernels(stack.implementation):
        picked = stack.data.at[picks].get(mode="clip").reshape(*x.shape[:2], -1, stack.columns)
        return reference.einsum("bni,bnoi->bno", x.astype(stack.dtype), picked)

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
