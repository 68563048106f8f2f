"""A mixture of experts on a GPU. Grids are static, and no step waits for the host."""

import functools

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.experts.gpu import grouped, one_row
from pallas_kernels.experts.gpu.tiles import choose_tiling
from pallas_kernels.experts.records import Mixture
from pallas_kernels.gpu.triton_cards import current_card


# Jitted so that a model's layers share one trace and one lowering of the kernels.
@functools.partial(jax.jit, static_argnums=(4, 5))
def mix_experts(
    x: Float[Array, "batch nodes hidden"],
    mixture: Mixture,
    size: Int[Array, " batch"],
    norm_weight: Float[Array, " hidden"],
    eps: float,
    interpret: bool,
) -> Float[Array, "batch nodes hidden"]:
    """See `api.mix_experts`. The norm comes in two parts because `eps` must be static."""
    rows, itemsize = x.shape[0] * x.shape[1], mixture.down.dtype.itemsize
    tiling = choose_tiling(current_card(), rows, mixture.routing, itemsize)
    mix = one_row.mix_experts if tiling.rows == 1 else grouped.mix_experts
    return mix(x, mixture, size, Norm(norm_weight, eps), tiling, interpret)
