"""A mixture of experts on a GPU. Grids are static, and no step waits for the host.

It is three operations, so that a near-tie of logits cannot show as an error of the products, and so
that none of them needs to know its place in a mesh.
"""

from jaxtyping import Array, Float, Int

from pallas_kernels.common.records import Norm
from pallas_kernels.experts.gpu.products import run_picks
from pallas_kernels.experts.gpu.router import router
from pallas_kernels.experts.gpu.routing import route
from pallas_kernels.experts.records import Mixture
from pallas_kernels.gpu.registers import FEW_ROWS
from pallas_kernels.matmul.api import linear


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    """See `api.mix_experts`."""
    kernels, own = mixture.gate_up.implementation, mixture.norm_for_router(norm)
    if x.shape[0] * x.shape[1] <= FEW_ROWS:
        logits = router(kernels, x, own.weight, mixture.router.data, eps=own.eps)
    else:
        logits = linear(x, mixture.router, size, norm=own)
    picks = route(kernels, logits, size, mixture.bias, mixture.scales, routing=mixture.routing)
    picks, stacks = mixture.on_this_device(picks), (mixture.gate_up.data, mixture.down.data)
    return run_picks(kernels, x, norm.weight, picks, *stacks, rules=mixture.rules(norm.eps))
