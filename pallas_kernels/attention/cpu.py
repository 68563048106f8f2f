"""Attention and cache writes as calls into the C++ kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import KeyValues, Visibility
from pallas_kernels.cpu.ffi import handler, integers


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
    window: int | None,
    variant: str,
) -> Float[Array, "batch asked heads head_size"]:
    return handler("tree_attention", variant, jax.ShapeDtypeStruct(queries.shape, jnp.float32))(
        queries,
        *new,
        *cache,
        visibility.mask,
        integers(visibility.depths),
        integers(visibility.size),
        integers(visibility.length),
        scale=np.float32(scale),
        window=window or 0,
    )


def append_rows(
    cache: KeyValues,
    new: KeyValues,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    ring: bool,
    variant: str,
) -> KeyValues:
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in cache]
    # XLA runs independent calls on separate threads, which costs more than these calls take. An
    # unused result prevents that: all layers share its buffer, so XLA runs them one after another.
    results.append(jax.ShapeDtypeStruct((1,), jnp.int32))
    call = handler("append_rows", variant, results, input_output_aliases={0: 0, 1: 1})
    return KeyValues(*call(*cache, *new, *map(integers, (start, rows, count)), ring=ring)[:2])
