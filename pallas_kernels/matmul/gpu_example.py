"""Random weights, on which a card checks and times its products."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.matmul.headers import COMPACT_STEP
from pallas_kernels.matmul.narrow import BAND, Narrow

_CHECKED_ROWS = 1 << 15


def random_weight(key: Array, shape: Any) -> Any:
    """Like this matrix or `Narrow`, with weights that keep the inputs' size."""
    size = shape.shape[-1] ** -0.5
    if not isinstance(shape, Narrow):
        return jax.random.normal(key, shape.shape, shape.dtype) * size
    coding, keys, header = shape.coding, jax.random.split(key), shape.headers
    words, levels = jax.random.bits(keys[0], shape.words.shape, jnp.uint16), 2**coding.bits
    if coding.kind == "fp8":  # Seven ones are not a number, and lose the last.
        words ^= ((words & 0x7F7F) + 0x0101 & 0x8080) >> 7
    scales = jax.random.uniform(keys[1], header.shape, minval=1, maxval=4) * size / levels
    bits = lax.bitcast_convert_type(scales, jnp.uint32)  # The lowest are read as zero points.
    bits = bits // (COMPACT_STEP // 16) if coding.compact else bits
    return dataclasses.replace(shape, words=words, headers=bits.astype(header.dtype))


def checked_weight(shape: Any) -> Any:
    """A narrow head is checked on fewer rows, as a full card has no room for XLA to widen it."""
    if not isinstance(shape, Narrow) or shape.rows < 2 * _CHECKED_ROWS:
        return shape
    cut = shape.rows // _CHECKED_ROWS * _CHECKED_ROWS - _CHECKED_ROWS
    words, headers = (
        jax.ShapeDtypeStruct((x.shape[0] - rows, x.shape[1]), x.dtype)
        for x, rows in ((shape.words, cut), (shape.headers, cut // BAND * shape.groups))
    )
    return dataclasses.replace(shape, words=words, headers=headers, rows=shape.rows - cut)
