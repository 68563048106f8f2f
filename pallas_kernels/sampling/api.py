"""The contract of `score_cutoff`, and the choice of an implementation."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import Implementation, is_pallas, uses_cpu_kernels
from pallas_kernels.common.cuts import by_rows
from pallas_kernels.sampling import cpu, reference


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    *,
    implementation: Implementation,
) -> Float[Array, " rows"]:
    """The lowest score that survives top-k and then top-p; minus infinity when both are off.

    Scores are finite or minus infinity. Top-k (0 is off) keeps the `k` best. Top-p (1 is off)
    keeps a score if the better ones hold less than `p` of what top-k left. Equal scores are
    kept or dropped together, and the best is always kept. With both off, the cost is negligible.
    """
    if uses_cpu_kernels(implementation):
        return cpu.score_cutoff(scores, top_k, top_p, implementation)
    if is_pallas(implementation):
        from pallas_kernels.sampling import gpu

        kernel = functools.partial(gpu.score_cutoff, interpret=implementation == "interpret")
        return by_rows(kernel, scores, top_k, top_p)
    return lax.cond(
        jnp.any((top_k > 0) | (top_p < 1)),
        lambda: reference.score_cutoff(scores, top_k, top_p),
        lambda: jnp.full(len(scores), -jnp.inf, jnp.float32),
    )
