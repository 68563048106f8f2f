"""`rotary_heads` as a call into the C++ kernels."""

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.cpu.ffi import floats, handler


def rotary_heads(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    query_norm: Norm | None,
    key_norm: Norm | None,
    value_norm: Norm | None,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike,
    variant: str,
) -> tuple[Float[Array, "batch nodes heads head_size"], KeyValues]:
    batch, nodes, width = projected.shape
    heads = width // head_size - 2 * kv_heads
    queries = jax.ShapeDtypeStruct((batch, nodes, heads, head_size), dtype)
    rows = jax.ShapeDtypeStruct((batch, kv_heads, nodes, head_size), dtype)
    queries, keys, values = handler("rotary_heads", variant, (queries, rows, rows))(
        floats(projected),
        floats(cos),
        floats(sin),
        floats(query_norm and query_norm.weight),
        floats(key_norm and key_norm.weight),
        floats(value_norm and value_norm.weight),
        query_eps=np.float32(query_norm.eps if query_norm else 0),
        key_eps=np.float32(key_norm.eps if key_norm else 0),
        value_eps=np.float32(value_norm.eps if value_norm else 0),
    )
    return queries, KeyValues(keys, values)
