"""The one place that makes a Pallas call and sets Triton's options."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton


def kernel_call(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, ...],
    out_shape: Any,
    interpret: bool,
    warps: int,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """A function that launches the kernel. `aliases` maps inputs to outputs that reuse them."""
    return pl.pallas_call(
        kernel,
        out_shape,
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpret,
        name=name,
    )


def float32_shape(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
