"""`mix_experts` as a call into the C++ kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.cpu.ffi import floats, handler, integers
from pallas_kernels.cpu.narrow_packing import described
from pallas_kernels.experts.records import Mixture
from pallas_kernels.matmul.api import linear


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    routing, result = mixture.routing, jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return handler("mix_experts", mixture.down.implementation, result)(
        floats(x),
        linear(x, mixture.router, size, norm=mixture.norm_for_router(norm)),
        integers(size),
        floats(norm.weight),
        floats(mixture.bias),
        floats(mixture.scales),
        mixture.gate_up.data,
        mixture.down.data,
        width=mixture.down.columns,
        active=routing.active,
        groups=routing.groups,
        groups_kept=routing.groups_kept,
        shared=routing.shared,
        sigmoid=routing.sigmoid,
        renormalize=routing.renormalize,
        shared_gate=routing.shared_gate,
        gelu=mixture.gelu,
        adds_input=mixture.adds_input,
        scale=np.float32(routing.scale),
        routed_limit=np.float32(mixture.limits[0]),
        shared_limit=np.float32(mixture.limits[1]),
        eps=np.float32(norm.eps),
        gate_up_coding=described(mixture.gate_up.coding),
        down_coding=described(mixture.down.coding),
        round_inputs=bool(mixture.down.dtype == jnp.bfloat16),
    )
