"""Sampling in plain `jax.numpy`: the specification, and the fallback."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.common.numerics import pick
from pallas_kernels.sampling.noise import gumbel_noise
from pallas_kernels.sampling.records import ALWAYS, FIRST, Choices, History, Nodes, Sampler, Stop

_BLOCK = 128


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
) -> Float[Array, " rows"]:
    falling = jnp.sort(scores, axis=-1, descending=True)
    kth = jnp.take_along_axis(falling, jnp.clip(top_k - 1, 0, scores.shape[1] - 1)[:, None], axis=1)
    kept = (top_k[:, None] == 0) | (falling >= kth)
    probabilities = jax.nn.softmax(jnp.where(kept, falling, -jnp.inf))
    mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
    kept &= (top_p[:, None] >= 1) | (mass_before < top_p[:, None])
    cutoff = jnp.min(jnp.where(kept, falling, falling[:, :1]), axis=-1)
    return jnp.where((top_k > 0) | (top_p < 1), cutoff, -jnp.inf)


def penalise(
    sampler: Sampler,
    logits: Float[Array, "*shape"],
    seen: Bool[Array, "*shape"],
    counts: Int[Array, "*shape"],
) -> Float[Array, "*shape"]:
    """`seen` marks the prompt's tokens, and `counts` are of the reply's. Only repetition has both.

    The GPU kernels run this too, on a tile of a row, so it must treat each token on its own.
    """
    repetition = sampler.repetition_penalty
    scores = jnp.where(
        seen | (counts > 0), jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    if sampler.frequency_penalty is not None:
        scores -= sampler.frequency_penalty * counts.astype(jnp.float32)
    return jnp.where(counts > 0, scores - sampler.presence_penalty, scores)


def penalises(sampler: Sampler) -> Bool[Array, " batch"]:
    found = (sampler.repetition_penalty != 1) | (sampler.presence_penalty != 0)
    return found if sampler.frequency_penalty is None else found | (sampler.frequency_penalty != 0)


def masked(
    scores: Float[Array, "batch nodes vocabulary"], nodes: Nodes
) -> Float[Array, "batch nodes vocabulary"]:
    """Minus infinity for the tokens that a node does not allow."""
    if nodes.allowed is None:
        return scores
    bits = (nodes.allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(*scores.shape[:2], -1)[..., : scores.shape[2]], scores, -jnp.inf)


def choose_tokens(
    logits: Float[Array, "batch nodes vocabulary"],
    sampler: Sampler,
    stop: Stop,
    history: History,
    nodes: Nodes,
    *,
    branches: bool = False,
    cutoff: Callable[..., Array] = score_cutoff,
    draw: Callable[..., Array] | None = None,
) -> Choices:
    """With `branches`, stages that no row needs are skipped. `draw` is the CPU's `draw_tokens`."""

    def when(needed: Array, stage: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        # Every stage leaves the rows that do not need it as they are.
        return lax.cond(needed.any(), stage, otherwise) if branches else stage()

    positions = history.length[:, None] + nodes.depths
    emitted = positions - history.prompt_length[:, None]
    too_early = emitted < stop.min_new_tokens[:, None]
    suppressed = jnp.zeros_like(stop.ends) if stop.suppressed is None else stop.suppressed

    def processed() -> Array:
        barred = suppressed[:, None] >= jnp.where(emitted == 0, FIRST, ALWAYS)[..., None]
        barred |= too_early[..., None] & stop.ends[:, None]
        options = jax.tree.map(lambda option: option[:, None, None], sampler)
        marks = _seen_and_counts(history, nodes.drafts, logits.shape[-1])
        biased = logits if stop.bias is None else logits + stop.bias[:, None]
        return jnp.where(barred, -jnp.inf, penalise(options, biased, *marks))

    bars_some = too_early.any(axis=1) | (True if stop.suppresses is None else stop.suppresses)
    scores = masked(when(penalises(sampler) | bars_some, processed, lambda: logits), nodes)
    if draw is not None:
        filters = sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p
        tokens = draw(scores, sampler.seed, positions, *filters)
    else:
        tokens = when(
            sampler.temperature > 0,
            lambda: _best(_perturb(sampler, positions, scores, cutoff)),
            lambda: _best(scores),
        )

    needed = sampler.logprobs | ~jnp.isfinite(logits.sum())
    logprobs = when(
        needed, lambda: logprobs_of(tokens, logits, sampler), lambda: jnp.zeros_like(logits[..., 0])
    )
    return Choices(tokens, logprobs)


def logprobs_of(
    tokens: Int[Array, "batch nodes"],
    logits: Float[Array, "batch nodes vocabulary"],
    sampler: Sampler,
) -> Float[Array, "batch nodes"]:
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
    found = chosen - jax.nn.logsumexp(logits, axis=-1)
    return jnp.where(jnp.isfinite(found), jnp.where(sampler.logprobs[:, None], found, 0), np.nan)


def _seen_and_counts(
    history: History, drafts: Int[Array, "batch nodes path"], vocabulary: int
) -> tuple[Bool[Array, "batch nodes vocabulary"], Int[Array, "batch nodes vocabulary"]]:
    def counted(tokens: Array) -> Array:
        rows = tokens.reshape(math.prod(tokens.shape[:-1]), tokens.shape[-1])
        counts = jnp.zeros((len(rows), vocabulary), jnp.int32)
        counts = counts.at[jnp.arange(len(rows))[:, None], rows].add(1, mode="drop")
        return counts.reshape(*tokens.shape[:-1], vocabulary)

    slots = jnp.arange(history.tokens.shape[1])
    text = jnp.where(slots < history.length[:, None], history.tokens, vocabulary)[:, None]
    is_prompt = slots < history.prompt_length[:, None, None]
    counts = counted(jnp.where(is_prompt, vocabulary, text)) + counted(drafts)
    return jnp.broadcast_to(counted(text) > 0, counts.shape), counts


def _perturb(
    sampler: Sampler,
    positions: Int[Array, "batch rows"],
    scores: Float[Array, "batch rows vocabulary"],
    find_cutoff: Callable[..., Array],
) -> Float[Array, "batch rows vocabulary"]:
    """Temperature, top-k, top-p and min-p, in transformers' order, and then the noise."""
    batch, rows, vocabulary = scores.shape
    samples = sampler.temperature > 0
    temperature = jnp.where(samples, sampler.temperature, 1)[:, None, None]
    scores = (scores - scores.max(axis=-1, keepdims=True)) / temperature
    cutoff = find_cutoff(
        scores.reshape(-1, vocabulary),
        jnp.repeat(jnp.where(samples, sampler.top_k, 0), rows),
        jnp.repeat(jnp.where(samples, sampler.top_p, 1), rows),
    )
    cutoff = jnp.maximum(cutoff.reshape(batch, rows), jnp.log(sampler.min_p)[:, None])
    noise = gumbel_noise(sampler.seed, positions, vocabulary) * samples[:, None, None]
    return jnp.where(scores >= cutoff[..., None], scores + noise, -jnp.inf)


def _best(scores: Float[Array, "batch rows vocabulary"]) -> Int[Array, "batch rows"]:
    """`argmax`, through the maxima of blocks, which is ten times faster on a CPU."""
    batch, rows, vocabulary = scores.shape
    padding = ((0, 0), (0, 0), (0, -vocabulary % _BLOCK))
    blocks = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(batch * rows, -1, _BLOCK)
    block = jnp.argmax(blocks.max(axis=-1), axis=-1, keepdims=True)
    best = block * _BLOCK + jnp.argmax(pick(blocks, block), axis=-1)
    return best.reshape(batch, rows).astype(jnp.int32)
