"""Check a mixture of experts against its reference, and time it against reading its weights.

    python -m eval.experts          # Qwen3.5-35B-A3B's layer, random weights; needs about 10 GB
    python -m eval.experts --tiny   # toy shapes; the times mean nothing

Runs on the default device. Exits with 1 if the kernels disagree with the reference.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from eval.common.limits import Limits
from eval.common.report import Row, print_table, run, verdict
from eval.common.timing import device_bandwidth, seconds_per_call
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

TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-5}  # TF32 would miss the second by far.
_NEAR_TIE = 2e-3
_SAMPLE_SECONDS = 0.03


class Layer(NamedTuple):
    hidden: int
    width: int
    routing: Routing
    limits: tuple[float, float] = (math.inf, math.inf)
    dtype: str = "bfloat16"


class Plan(NamedTuple):
    """`checks` pairs a layer with numbers of rows. A timed call runs `layers` `passes` times."""

    checks: list[tuple[Layer, tuple[int, ...]]]
    timed: Layer
    rows: tuple[int, ...]
    layers: int
    passes: int
    bandwidth_bytes: int


_QWEN = Layer(2048, 512, Routing(256, 8, shared=1, shared_gate=True))
_LING = Routing(24, 4, sigmoid=True, scale=2.5, groups=6, groups_kept=3, shared=1)
REAL = Plan(
    checks=[(_QWEN, (1, 64, 1024)), (Layer(200, 72, _LING, (0.5, 1.0), "float32"), (1, 37))],
    timed=_QWEN,
    rows=(1, 16, 64, 256),
    layers=4,
    passes=4,
    bandwidth_bytes=1 << 30,
)
_TOY = Layer(32, 16, Routing(4, 2, shared=1), dtype="float32")
TINY = Plan([(_TOY, (3,))], _TOY, rows=(3,), layers=1, passes=2, bandwidth_bytes=1 << 20)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _random_stack(seed: int, shape: tuple[int, int, int], dtype: str) -> Array:
    """One random matrix under random signs, which is much quicker than a random stack."""
    count, rows, columns = shape
    keys = jax.random.split(jax.random.key(seed), 3)
    matrix = (jax.random.normal(keys[0], (rows, columns)) * columns**-0.5).astype(dtype)
    flipped = jax.random.bernoulli(keys[1], shape=(count, rows, 1))
    flipped ^= jax.random.bernoulli(keys[2], shape=(count, 1, columns))
    return jnp.where(flipped, -matrix, matrix)


def random_mixture(layer: Layer, seed: int, kernels: Implementation) -> Mixture:
    hidden, width, routing, limits, dtype = layer
    random = np.random.default_rng(seed)
    router = random.standard_normal((routing.experts + routing.shared_gate, hidden), np.float32)
    bias = 0.1 * random.standard_normal(routing.experts, np.float32)

    def stack(seed: int, parts: tuple[int, ...], columns: int) -> Matrix:
        matrices = _random_stack(seed, (routing.stacked, sum(parts), columns), dtype)
        return prepare_stack([matrices], parts, dtype, kernels)

    return Mixture(
        prepare_matrix([router * hidden**-0.5], dtype, kernels),
        jnp.asarray(bias) if routing.sigmoid else None,
        stack(2 * seed, (width, width), hidden),
        stack(2 * seed + 1, (hidden,), width),
        routing,
        limits,
    )


def _inputs(rows: int, hidden: int) -> Float[Array, "1 rows hidden"]:
    return jnp.asarray(np.random.default_rng(rows).standard_normal((1, rows, hidden), np.float32))


def _norm(hidden: int) -> Norm:
    return Norm(jnp.linspace(0.5, 1.5, hidden), 1e-6)


def _picked(x: Array, mixture: Mixture, handicap: float = 0) -> Bool[Array, "rows experts"]:
    """The experts that each row picks, also when the first choices lose `handicap` of a logit."""
    logits = linear(x, mixture.router, norm=_norm(x.shape[-1]))[0]

    def pick(logits: Array) -> Array:
        experts = reference.route(logits, mixture.bias, mixture.routing).experts
        return jnp.any(experts[:, :, None] == jnp.arange(mixture.routing.stacked), axis=1)

    picked, count = pick(logits), mixture.routing.experts
    return picked & pick(logits.at[:, :count].add(-handicap * picked[:, :count]))


@jax.jit
def _error(x: Array, mixture: Mixture, plain: Mixture, size: Int[Array, " 1"]) -> Array:
    """Relative to the largest change. Rows whose picks hang on rounding are left out."""
    norm = _norm(x.shape[-1])
    live = (jnp.arange(x.shape[1]) < size)[:, None]
    expected = jnp.where(live, reference.mix_experts(x, plain, norm), x)
    clear = jnp.sum(_picked(x, plain, _NEAR_TIE), axis=1, keepdims=True) == plain.routing.picks
    difference = jnp.where(clear, mix_experts(x, mixture, size, norm=norm) - expected, 0)
    return jnp.max(jnp.abs(difference)) / jnp.max(jnp.where(clear, jnp.abs(expected - x), 0))


def check_experts(plan: Plan, kernels: Implementation) -> Iterator[bool]:
    """Whether each check passed. The last eighth of the rows is padding."""
    for layer, counts in plan.checks:
        mixture, plain = (random_mixture(layer, 0, name) for name in (kernels, "xla"))
        for rows in counts:
            size = jnp.array([rows - rows // 8])
            error = float(_error(_inputs(rows, layer.hidden), mixture, plain, size))
            name = f"experts, {layer.routing.active} of {layer.routing.experts}, {layer.dtype}"
            yield verdict(f"{name}, {rows} rows", error, TOLERANCES[layer.dtype])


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
                used += jnp.sum(jnp.any(_picked(x, mixture), axis=0))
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
    layer, calls = plan.timed, plan.layers * plan.passes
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
    passed = list(check_experts(plan, kernels))
    bandwidth = measure_bandwidth(plan, kernels)
    print(f"Memory is read at {bandwidth / 1e9:.0f} GB/s.")
    print_table(time_experts(plan, kernels, bandwidth))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    run(main, __doc__)
