"""The contracts of `choose_tokens` and `score_cutoff`, and the choice of an implementation."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import (
    Implementation,
    branches_are_cheap,
    is_pallas,
    uses_cpu_kernels,
)
from pallas_kernels.common.cuts import by_rows
from pallas_kernels.sampling import cpu, reference
from pallas_kernels.sampling.records import Choices, History, Nodes, Sampler, Stop


def choose_tokens(
    logits: Float[Array, "batch nodes vocabulary"],
    sampler: Sampler,
    stop: Stop,
    history: History,
    nodes: Nodes,
    *,
    implementation: Implementation,
) -> Choices:
    """Each node's token, and that token's log-probability under the logits as they are given.

    The bias, the penalties and barred tokens come first. A greedy row then takes the best score.
    Another applies its temperature, top-k, top-p and min-p, and takes the best score after adding
    `gumbel_noise`. The first token wins a tie.
    """
    arguments = logits, sampler, stop, history, nodes
    if is_pallas(implementation) and nodes.allowed is not None:
        rest = sampler, stop, history, nodes._replace(allowed=None)
        tokens, _ = choose_tokens(
            reference.masked(logits, nodes), *rest, implementation=implementation
        )
        return Choices(tokens, reference.logprobs_of(tokens, logits, sampler))
    if is_pallas(implementation):
        from pallas_kernels.sampling.gpu import choose

        # A batch lies along a mesh's first axis. Dividing it further would only add exchanges.
        kernel = functools.partial(choose.choose_tokens, implementation)
        return by_rows(kernel, *arguments, most_axes=1)
    draw = functools.partial(cpu.draw_tokens, variant=implementation)
    return reference.choose_tokens(
        *arguments,
        branches=branches_are_cheap(implementation),
        cutoff=functools.partial(score_cutoff, implementation=implementation),
        draw=draw if uses_cpu_kernels(implementation) else None,
    )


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
        from pallas_kernels.sampling.gpu import cutoff

        return by_rows(functools.partial(cutoff.score_cutoff, implementation), scores, top_k, top_p)
    return lax.cond(
        jnp.any((top_k > 0) | (top_p < 1)),
        lambda: reference.score_cutoff(scores, top_k, top_p),
        lambda: jnp.full(len(scores), -jnp.inf, jnp.float32),
    )
