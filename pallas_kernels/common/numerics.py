"""Array functions that several operations share, in plain `jax.numpy`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.common.records import Norm


def rms_norm(x: Float[Array, "*rows width"], norm: Norm) -> Float[Array, "*rows width"]:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.eps) * norm.weight


def activate(gate: Float[Array, "*shape"], gelu: bool) -> Float[Array, "*shape"]:
    return jax.nn.gelu(gate, approximate=True) if gelu else jax.nn.silu(gate)


def einsum(equation: str, left: Array, right: Array) -> Array:
    return jnp.einsum(equation, left, right, **product_options(left.dtype))


def product_options(dtype: DTypeLike) -> dict[str, Any]:
    """Options that accumulate a product in float32, and that never use TF32 on a GPU."""
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
    return {"precision": precision, "preferred_element_type": jnp.float32}


def pick(
    array: Shaped[Array, "batch rows *rest"], rows: Int[Array, "batch picked"]
) -> Shaped[Array, "batch picked *rest"]:
    """`array[b, rows[b]]` for each batch row `b`, with indices clipped to the range."""
    return array.at[jnp.arange(len(array))[:, None], jnp.maximum(rows, 0)].get(mode="clip")
