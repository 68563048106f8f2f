"""How JAX reaches a C++ handler, and the types that handlers take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.cpu import build


def handler(name: str, variant: Any, results: Any, **options: Any) -> Callable[..., Any]:
    build.load(variant)
    target = f"specjax_{variant}_{name}"
    return jax.ffi.ffi_call(target, results, vmap_method="sequential", **options)


def floats(array: Array | None) -> Array | np.ndarray:
    """An empty array stands for an operand that is left out."""
    return np.zeros(0, np.float32) if array is None else array.astype(jnp.float32)


def integers(array: Array) -> Array:
    return array.astype(jnp.int32)
