"""Time a mixture of experts against reading its weights.

    python -m eval.experts          # Qwen3.5-35B-A3B's layer, random weights; needs about 10 GB
    python -m eval.experts --tiny   # toy shapes; the times mean nothing

Runs on the default device.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from eval.common.limits import Limits
from eval.common.report import Row, print_table, run
from pallas_kernels import (
    Implementation,
    Matrix,
    Mixture,
    Norm,
    Routing,
    default_implementation,
    linear,
    mix_experts,
    prepare_matrix,
    prepare_stack,
    uses_cpu_kernels,
)
from pallas_kernels.experts import reference
from pallas_kernels.experts.example import random_stack
from specjax.doctor.limits import device_bandwidth
from specjax.doctor.timing import seconds_per_call

_SAMPLE_SECONDS = 0.03


class Layer(NamedTuple):
    hidden: int
    width: int
    routing: Routing
    dtype: str


class Plan(NamedTuple):
    """A timed call runs `layers` layers `passes` times."""

    layer: Layer
    rows: tuple[int, ...]
    layers: int
    passes: int
    bandwidth_bytes: int


_QWEN = Layer(2048, 512, Routing(256, 8, shared=1, shared_gate=True), "bfloat16")
_TOY = Layer(32, 16, Routing(4, 2, shared=1), "float32")
REAL = Plan(_QWEN, rows=(1, 16, 64, 256), layers=4, passes=4, bandwidth_bytes=1 << 30)
TINY = Plan(_TOY, rows=(3,), layers=1, passes=2, bandwidth_bytes=1 << 20)

_random_stack = jax.jit(random_stack, static_argnums=(1, 2))


def random_mixture(layer: Layer, seed: int, kernels: Implementation) -> Mixture:
    hidden, width, routing, dtype = layer
    random = np.random.default_rng(seed)
    router = random.standard_normal((routing.experts + routing.shared_gate, hidden), np.float32)

    def stack(seed: int, parts: tuple[int, ...], columns: int) -> Matrix:
        matrices = _random_stack(
            jax.random.key(seed), (routing.stacked, sum(parts), columns), dtype
        )
        return prepare_stack([matrices], parts, dtype, kernels)

    return Mixture(
        prepare_matrix([router * hidden**-0.5], dtype, kernels),
        None,
        stack(2 * seed, (width, width), hidden),
        stack(2 * seed + 1, (hidden,), width),
        routing,
    )


def _inputs(rows: int, hidden: int) -> Float[Array, "1 rows hidden"]:
    return jnp.asarray(np.random.default_rng(rows).standard_normal((1, rows, hidden), np.float32))


def _norm(hidden: int) -> Norm:
    return Norm(jnp.linspace(0.5, 1.5, hidden), 1e-6)


def _picked(x: Array, mixture: Mixture) -> Bool[Array, " experts"]:
    """Whether any row picks each expert."""
    logits = linear(x, mixture.router, norm=_norm(x.shape[-1]))[0]
    experts = reference.route(logits, mixture.bias, mixture.routing).experts
    return jnp.any(experts.reshape(-1, 1) == jnp.arange(mixture.routing.stacked), axis=0)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _run_layers(
    x: Array, mixtures: list[Mixture], size: Array, passes: int, count: bool
) -> tuple[Array, Array]:
    """Each layer waits for the one before and has its own weights, as in a real pass."""
    norm = _norm(x.shape[-1])

    def run_pass(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, used = state
        for mixture in mixtures:
            if count:
                used += jnp.sum(_picked(x, mixture))
            x = mix_experts(x, mixture, size, norm=norm)
        return x, used

    return lax.fori_loop(0, passes, run_pass, (x, jnp.int32(0)), unroll=not count)


def measure_bandwidth(plan: Plan, kernels: Implementation) -> float:
    """Bytes a second, reading an array that no cache holds."""
    if uses_cpu_kernels(kernels):
        limits = Limits(kernels, probe_bytes=plan.bandwidth_bytes)
        for _ in range(3):
            limits.sample()
        return max(limits.bandwidths)
    return device_bandwidth(plan.bandwidth_bytes, _SAMPLE_SECONDS)


def time_experts(plan: Plan, kernels: Implementation, bandwidth: float) -> Iterator[Row]:
    """Random rows spread over more experts than a real tree's nodes do."""
    layer, calls = plan.layer, plan.layers * plan.passes
    mixtures = [random_mixture(layer, seed, kernels) for seed in range(plan.layers)]
    expert_bytes = 3 * layer.hidden * layer.width * jnp.dtype(layer.dtype).itemsize
    for rows in plan.rows:
        arguments = (_inputs(rows, layer.hidden), mixtures, jnp.array([rows]), plan.passes)
        experts = int(_run_layers(*arguments, True)[1]) / calls
        seconds = seconds_per_call(_SAMPLE_SECONDS, _run_layers, *arguments, False) / calls
        read_seconds = experts * expert_bytes / bandwidth
        yield {
            "rows": rows,
            "experts": f"{experts:.1f}",
            "layer us": f"{seconds * 1e6:.1f}",
            "read us": f"{read_seconds * 1e6:.1f}",
            "of limit": f"{read_seconds / seconds:.0%}",
        }


def main(tiny: bool = False) -> int:
    plan, kernels = TINY if tiny else REAL, default_implementation()
    print(f"{jax.devices()[0].device_kind}, {kernels} kernels")
    bandwidth = measure_bandwidth(plan, kernels)
    print(f"Memory is read at {bandwidth / 1e9:.0f} GB/s.")
    print_table(time_experts(plan, kernels, bandwidth))
    return 0


if __name__ == "__main__":
    run(main, __doc__)
