"""`linear` as a call into the C++ kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.cpu import narrow_packing, packing
from pallas_kernels.cpu.ffi import floats, handler, integers
from pallas_kernels.matmul.matrix import Matrix


def linear(
    x: Float[Array, "batch nodes inputs"],
    matrix: Matrix,
    size: Int[Array, " batch"] | None,
    norm: Norm | None,
    bias: Float[Array, " rows"] | None,
    gated: bool,
    residual: Float[Array, "batch nodes outputs"] | None,
    first_part: int,
    gelu: bool,
) -> Float[Array, "batch nodes outputs"]:
    parts = matrix.parts[first_part:]
    result = jax.ShapeDtypeStruct((*x.shape[:2], parts[0] if gated else sum(parts)), jnp.float32)
    return handler("linear", matrix.implementation, result)(
        floats(x),
        matrix.data,
        integers(jnp.full(len(x), x.shape[1]) if size is None else size),
        floats(norm and norm.weight),
        floats(bias),
        floats(residual),
        parts=np.array(parts, np.int64),
        coding=narrow_packing.described(matrix.coding),
        first_panel=sum(map(packing.panels, matrix.parts[:first_part])),
        eps=np.float32(norm.eps if norm else 0),
        gated=gated,
        gelu=gelu,
        round_inputs=bool(matrix.dtype == jnp.bfloat16),
    )
