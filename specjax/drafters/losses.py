"""What a drafter is trained on, and the loss terms that drafters share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import Norm
from specjax.drafters.head import DraftHead
from specjax.interfaces import Features
from specjax.tree import pick

# D-PACE moves each probability this far towards 1, so that deep positions learn from the start.
_SMOOTHING = 0.5


class Batch(NamedTuple):
    """Sequences of `length` tokens, each with the positions of `anchor_count` anchors.

    An anchor and all that follows it belong to the answer.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    features: Features
    anchors: Int[Array, "batch anchors"]
    anchor_count: Int[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss, and how to compute it. `specjax.recipe.Recipe` describes the fields."""

    labels: str
    label_temperature: float
    position_weights: str
    gamma: float
    chunk_logits: int  # the most logits that exist at once, if one anchor has no more
    remat: bool


class Loss(NamedTuple):
    """Sums, so that micro-batches add up. The loss is `total / divisor`.

    `total / weight` is the mean cross-entropy. Of the `labels` at each depth, the drafter's first
    choice matched `hits`.
    """

    total: Float[Array, ""]
    divisor: Float[Array, ""]
    weight: Float[Array, ""]
    hits: Float[Array, " depth"]
    labels: Float[Array, " depth"]


def block_loss(
    hidden: Float[Array, "batch anchors depth hidden"],
    norm: Norm,
    head: DraftHead,
    batch: Batch,
    objective: Objective,
) -> Loss:
    """The weighted cross-entropy of states that predict the tokens after each anchor."""
    rows, anchors, depth, _ = hidden.shape
    positions = batch.anchors[..., None] + jnp.arange(1, depth + 1, dtype=jnp.int32)
    valid = positions < batch.length[:, None, None]
    valid &= (jnp.arange(anchors) < batch.anchor_count[:, None])[..., None]
    columns = pick(head.column(batch.tokens), positions.reshape(rows, -1)).reshape(-1, depth)
    # The target's state one position earlier is what chose the label.
    sources = positions - 1 + jnp.arange(rows)[:, None, None] * batch.tokens.shape[1]
    target_states = batch.features.hidden.reshape(-1, hidden.shape[-1])

    def terms(weight: Array, hidden: Array, given: tuple[Array, ...]) -> tuple[Array, Any]:
        columns, valid, sources = given
        logits = head(hidden, Norm(weight, norm.eps))
        best = lax.stop_gradient(logits.max(axis=-1))
        normaliser = best + jnp.log(jnp.exp(logits - best[..., None]).sum(axis=-1))
        label = jnp.take_along_axis(logits, jnp.maximum(columns, 0)[..., None], axis=-1)[..., 0]
        known = valid & (columns >= 0)
        chance = jnp.where(known, jnp.exp(label - normaliser), 0)
        weights = position_weights(lax.stop_gradient(chance), valid, objective)
        if objective.labels == "soft":
            teacher = head(target_states.at[sources].get(mode="clip"))
            expected = jnp.sum(jax.nn.softmax(teacher / objective.label_temperature) * logits, -1)
        else:
            expected, weights = label, weights * known
        hits = jnp.sum(known & (label >= best), axis=0, dtype=jnp.float32)
        return jnp.sum(weights * (normaliser - expected)), (weights.sum(), hits)

    total, (weight, hits) = chunked_sum(
        terms,
        norm.weight,
        hidden.reshape(-1, *hidden.shape[2:]),
        (columns, valid.reshape(-1, depth), sources.reshape(-1, depth)),
        max(objective.chunk_logits // (depth * head.size), 1),
    )
    sequences = jnp.sum(batch.anchor_count > 0, dtype=jnp.float32)
    divisor = sequences if objective.position_weights == "dpace" else weight
    return Loss(total, divisor, weight, hits, valid.sum(axis=(0, 1), dtype=jnp.float32))


def position_weights(
    chance: Float[Array, "anchors depth"], valid: Bool[Array, "anchors depth"], objective: Objective
) -> Float[Array, "anchors depth"]:
    """How much each depth counts, given the probability that the drafter gave its label.

    D-PACE weighs a position by the expected number of accepted tokens that depend on it.
    """
    if objective.position_weights == "dpace":
        smoothed = jnp.where(valid, (1 - _SMOOTHING) * chance + _SMOOTHING, 1)
        reached = jnp.cumprod(smoothed, axis=1) * valid
        return lax.cumsum(reached, axis=1, reverse=True) * valid
    gamma = objective.gamma if objective.position_weights == "decay" else math.inf
    return jnp.exp(-jnp.arange(valid.shape[1], dtype=jnp.float32) / gamma) * valid


def chunked_sum(
    terms: Callable[[Any, Array, Any], tuple[Array, Any]],
    shared: Any,
    rows: Float[Array, "rows *rest"],
    given: Any,
    chunk: int,
) -> tuple[Float[Array, ""], Any]:
    """`terms(shared, rows, given)`, summed over chunks of at most `chunk` rows.

    The result has gradients for `shared` and `rows`. They are taken with each chunk's value, so no
    chunk is kept or computed twice. Rows whose `given` is all zeros must add nothing.
    """
    count = -(-len(rows) // chunk)
    if count == 1:
        return terms(shared, rows, given)

    def split(array: Array) -> Array:
        padding = [(0, -len(array) % count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, -1, *array.shape[1:])

    inputs = shared, split(rows)
    fixed = lax.stop_gradient(inputs)
    each = functools.partial(jax.value_and_grad(terms, argnums=(0, 1), has_aux=True), fixed[0])
    results, (shared_slopes, row_slopes) = lax.map(
        lambda pieces: each(*pieces), (fixed[1], jax.tree.map(split, given))
    )
    (total, extras), shared_slope = jax.tree.map(lambda x: x.sum(0), (results, shared_slopes))
    # Terms whose value is zero and whose gradients are the slopes.
    for slope, live, dead in zip(
        *map(jax.tree.leaves, ((shared_slope, row_slopes), inputs, fixed)), strict=True
    ):
        total += jnp.sum(slope * (live - dead))
    return total, extras
