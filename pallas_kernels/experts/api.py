"""The contract of a mixture of experts, and the dispatch to an implementation."""

import dataclasses

from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import is_pallas, uses_cpu_kernels
from pallas_kernels.common.records import Norm
from pallas_kernels.experts import cpu, xla
from pallas_kernels.experts.records import Mixture


def mix_experts(
    x: Float[Array, "batch nodes hidden"],
    mixture: Mixture,
    size: Int[Array, " batch"],
    *,
    norm: Norm,
) -> Float[Array, "batch nodes hidden"]:
    """`x` plus the weighted sum of the experts that `norm(x)` picks, applied to `norm(x)`.

    Only the weights of experts that a live node picks are read. Padding nodes (from `size` on)
    pick none, and come back as they went in. Without `mixture.adds_input`, `x` is left out.
    """
    implementation, cut = mixture.gate_up.implementation, mixture.down.cut
    # A sharded mixture adds `x` once, after the sum over devices.
    local = dataclasses.replace(mixture, adds_input=False) if cut else mixture
    if uses_cpu_kernels(implementation):
        mixed = cpu.mix_experts(x, local, size, norm)
    elif is_pallas(implementation):
        from pallas_kernels.experts import gpu

        mixed = gpu.mix_experts(x, local, size, *norm, implementation == "interpret")
    else:
        mixed = xla.mix_experts(x, local, size, norm)
    return mixture.residual(x) + cut.total(mixed) if cut else mixed
