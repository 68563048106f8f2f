"""The contract of a mixture of experts, and the dispatch to an implementation."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import is_pallas, uses_cpu_kernels
from pallas_kernels.common.records import Norm
from pallas_kernels.experts import cpu, reference, xla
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

        mixed = _differentiable(gpu.mix_experts, x, local, size, norm)
    else:
        mixed = _differentiable(xla.mix_experts, x, local, size, norm)
    return mixture.residual(x) + cut.total(mixed) if cut else mixed


def _differentiable(
    mix: Callable[..., Array], x: Array, mixture: Mixture, size: Array, norm: Norm
) -> Array:
    """`mix`, with the derivatives of the reference. A loop of unknown length has no transpose."""

    @jax.custom_jvp
    def mixed(x: Array, mixture: Mixture, size: Array, scale: Array) -> Array:
        return mix(x, mixture, size, Norm(scale, norm.eps))

    def densely(x: Array, mixture: Mixture, size: Array, scale: Array) -> Array:
        live = (jnp.arange(x.shape[1]) < size[:, None])[..., None]
        every = reference.mix_experts(x, mixture, Norm(scale, norm.eps))
        return jnp.where(live, every, mixture.residual(x))

    mixed.defjvp(functools.partial(jax.jvp, densely))
    return mixed(x, mixture, size, norm.weight)
