"""Every load and store of a kernel goes through here, so that tests can check its bounds.

Kernels get whole arrays and address them with one integer array for each axis. Unlike a block
spec, that needs no axis to be a multiple of a tile, so nothing is padded outside the kernel.
"""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Int

Ref = Any
"""A kernel's view of an operand. Its class is private to JAX."""


def load(
    ref: Ref, index: tuple[Int[Array, "..."], ...], live: Bool[Array, "..."] | None, fill: float = 0
) -> Array:
    """`ref[index]`, with `fill` where not `live`. Only live elements need be in bounds."""
    if live is None:
        return ref[index]
    return triton.load(ref.at[index], mask=live, other=jnp.asarray(fill, ref.dtype))


def store(
    ref: Ref, index: tuple[Int[Array, "..."], ...], live: Bool[Array, "..."] | None, value: Array
) -> None:
    """Set `ref[index]` where `live`. Only live elements need be in bounds."""
    triton.store(ref.at[index], value, mask=live)
