"""A group's header: its scale as a float32, whose lowest bits are given to its zero point.

A compact header keeps only bits 15 to 30 of that word, and has the zero point in their lowest four.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt

from pallas_kernels.matmul.quantized import Coding, Quantized

_COMPACT_SHIFT = 15
COMPACT_STEP = 16 << _COMPACT_SHIFT
"""The bits of neighbouring compact scales differ by this."""
_ZERO_MASKS = {"int4": 15, "int8": 255, "fp8": 0}


def codes_and_headers(tensor: Quantized, unit: int) -> tuple[Any, Any]:
    """The codes group by group, padded to a multiple of `unit` columns, and the groups' headers."""
    coding, order, codes = tensor.coding, tensor.order, tensor.codes
    arrays, mask = np if isinstance(codes, np.ndarray) else jnp, _ZERO_MASKS[coding.kind]
    groups = np.sort(tensor.group_of)[:: coding.group]
    scales, zeros = tensor.scales, tensor.zeros
    if not np.array_equal(groups, np.arange(scales.shape[-1])):
        scales, zeros = scales[..., groups], zeros[..., groups]
    bits = scales.view(np.uint32)
    if coding.compact:
        headers = (bits >> _COMPACT_SHIFT | zeros).astype(np.uint16)
    else:  # Scales in float16 or bfloat16 lose nothing.
        headers = (bits + mask // 2) & ~np.uint32(mask) | zeros
    codes = codes if order is None else codes[..., order]

    def padded(array: Any, size: int) -> Any:
        padding = -array.shape[-1] % size
        return arrays.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, padding)]) if padding else array

    return padded(codes, unit), padded(headers, unit // coding.group)


def decode(
    headers: UInt[Array, "*shape"], coding: Coding
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The scales and the zero points."""
    bits = headers.astype(jnp.uint32)
    zeros = bits & _ZERO_MASKS[coding.kind]
    bits = (bits ^ zeros) << _COMPACT_SHIFT * coding.compact
    return lax.bitcast_convert_type(bits, jnp.float32), zeros.astype(jnp.float32)


def weights_of(
    codes: UInt[Array, "*rows columns"], headers: UInt[Array, "*rows groups"], coding: Coding
) -> Float[Array, "*rows columns"]:
    scales, zeros = decode(headers[..., None], coding)
    values = codes.reshape(*headers.shape, coding.group).astype(jnp.uint8)
    if coding.kind == "fp8":
        values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
    return ((values.astype(jnp.float32) - zeros) * scales).reshape(codes.shape)
