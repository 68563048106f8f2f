"""What a drafter is trained on, and the loss terms that drafters share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels import KeyValues, Norm, Packed
from specjax.core.interfaces import Features
from specjax.core.tree import pick
from specjax.drafters.chunks import chunked_sum
from specjax.drafters.head import DraftHead

# D-PACE moves each probability this far towards 1, so that deep positions learn from the start.
_SMOOTHING = 0.5
MOST_SCORES = 2**22


class Batch(NamedTuple):
    """Rows of `length` tokens, each with the places of `anchor_count` anchors, in rising order.

    An anchor and the rest of its sequence belong to the answer. A row may hold several sequences,
    and `positions` then counts each one's tokens from 0.
    """

    tokens: Int[Array, "batch capacity"]
    length: Int[Array, " batch"]
    features: Features
    anchors: Int[Array, "batch anchors"]
    anchor_count: Int[Array, " batch"]
    positions: Int[Array, "batch capacity"] | None = None

    @property
    def steps(self) -> Int[Array, "batch capacity"]:
        """Each token's position in its own sequence."""
        if self.positions is None:
            return jnp.indices(self.tokens.shape, jnp.int32)[1]
        return self.positions

    @property
    def starts(self) -> Int[Array, "batch anchors"]:
        """The place at which each anchor's sequence begins."""
        return self.anchors - pick(self.steps, self.anchors)

    def around(
        self, array: Shaped[Array, "batch capacity *rest"], offsets: Int[np.ndarray, " count"]
    ) -> Shaped[Array, "blocks count *rest"]:
        """The entries at these distances from each anchor of each row."""
        places = (self.anchors[..., None] + offsets).reshape(len(array), -1)
        return pick(array, places).reshape(-1, len(offsets), *array.shape[2:])

    def labelled(self, depth: int) -> Bool[Array, "batch anchors depth"]:
        """Which positions after each anchor hold a token of its own sequence."""
        places = self.anchors[..., None] + jnp.arange(1, depth + 1, dtype=jnp.int32)
        own_starts = places - pick(self.steps, places.reshape(len(places), -1)).reshape(
            places.shape
        )
        is_anchor = jnp.arange(places.shape[1]) < self.anchor_count[:, None]
        is_inside = (places < self.length[:, None, None]) & (own_starts == self.starts[..., None])
        return is_anchor[..., None] & is_inside

    def shared(self, context: Any, most_scores: int) -> Any:
        """A tree of each token's `KeyValues`, as the caches of a block at every anchor."""
        return jax.tree.map(
            lambda rows: Packed(rows.keys, rows.values, self.starts, most_scores),
            context,
            is_leaf=lambda node: isinstance(node, KeyValues),
        )


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss, and how to compute it. `specjax.training.recipe.Recipe` describes the fields."""

    labels: str
    label_temperature: float
    position_weights: str
    gamma: float
    chunk_logits: int  # the most logits, or attention scores, at once, if one anchor has no more
    remat: bool
    support: int = 0
    selects: bool = False  # whether a selector, if there is one, takes part
    unroll: int | None = None
    has_modes: bool = True  # the same for modes
    election_slots: int | None = None  # of the shorter block on which modes compete, if any


class Loss(NamedTuple):
    """Sums, so that micro-batches add up. The loss is `total / divisor`.

    `total / weight` is the mean over positions, with any gate's loss spread over them. Of the
    `labels` at each depth, the drafter's first choice matched `hits`. `wins` counts the blocks
    that each mode won.
    """

    total: Float[Array, ""]
    divisor: Float[Array, ""]
    weight: Float[Array, ""]
    hits: Float[Array, " depth"]
    labels: Float[Array, " depth"]
    wins: Float[Array, " modes"]


class Labels(NamedTuple):
    """The true tokens after some anchors. A label is `known` if it is in the draft vocabulary.

    `teacher` computes the target's logits, at the labels' temperature, in products of `dtype`.
    It applies the function that it is given, if any, to each position's.
    """

    columns: Int[Array, "anchors 1 depth"]
    known: Bool[Array, "anchors 1 depth"]
    teacher: Callable[..., Array]
    dtype: Any

    def of(self, scores: Shaped[Array, "anchors modes depth columns"]) -> Array:
        return jnp.take_along_axis(scores, jnp.maximum(self.columns, 0)[..., None], axis=-1)[..., 0]


class Terms(NamedTuple):
    """For each position: its loss, whether it counts, its label's probability, and a top-1 hit."""

    loss: Float[Array, "anchors modes depth"]
    counts: Bool[Array, "anchors 1 depth"]
    chance: Float[Array, "anchors modes depth"]
    hit: Bool[Array, "anchors modes depth"]


def cross_entropy(
    shared: Mapping[str, Array],
    rows: Mapping[str, Array],
    logits: Float[Array, "anchors modes depth columns"],
    labels: Labels,
    objective: Objective,
) -> Terms:
    best = lax.stop_gradient(logits.max(axis=-1))
    normaliser = best + jnp.log(jnp.exp(logits - best[..., None]).sum(axis=-1))
    label = labels.of(logits)
    expected, counts = label, labels.known
    if objective.labels == "soft":
        expected = jnp.sum(labels.teacher(jax.nn.softmax) * logits, axis=-1)
        counts = jnp.ones_like(counts)
    chance = lax.stop_gradient(jnp.where(labels.known, jnp.exp(label - normaliser), 0))
    return Terms(normaliser - expected, counts, chance, labels.known & (label >= best))


class Criterion(NamedTuple):
    """What a kind of drafter puts into `block_loss`. The defaults are DFlash's.

    The functions get gradients only through `shared` and `rows`, whose arrays begin with the axes
    `[batch, anchors]` and reach them a chunk of anchors at a time. A drafter with a head of its own
    gives its `logits`, of `shared` and the hidden states. A `tilt` is added to the target's logits.
    """

    shared: Mapping[str, Any] = {}
    rows: Mapping[str, Any] = {}
    tilt: Float[Array, "blocks modes depth columns"] | None = None
    terms: Callable[..., Terms] = cross_entropy
    logits: Callable[[Mapping[str, Array], Array], Array] | None = None


def block_loss(
    hidden: Float[Array, "batch anchors modes depth hidden"],
    norm: Norm,
    head: DraftHead,
    batch: Batch,
    objective: Objective,
    criterion: Criterion,
) -> Loss:
    """The weighted loss of states that predict the tokens after each anchor."""
    rows, anchors, copies, depth, size = hidden.shape
    positions = batch.anchors[..., None] + jnp.arange(1, depth + 1, dtype=jnp.int32)
    valid = batch.labelled(depth)
    columns = pick(head.column(batch.tokens), positions.reshape(rows, -1)).reshape(-1, depth)
    # The target's state one position earlier is what chose the label.
    sources = positions - 1 + jnp.arange(rows)[:, None, None] * batch.tokens.shape[1]
    target_states = batch.features.hidden.reshape(batch.tokens.size, -1)

    @functools.cache
    def taught() -> Array:
        return head(target_states[None])[0] / objective.label_temperature

    # Blocks overlap, so there may be fewer tokens than labels.
    chunk = max(objective.chunk_logits // (copies * depth * head.size), 1)
    is_tabulated = rows * anchors <= chunk and len(target_states) < valid.size

    def total_of(shared: Any, own: Any, given: tuple[Any, ...]) -> tuple[Array, Any]:
        columns, valid, sources, tilt = given

        @functools.cache
        def at_sources() -> Array:
            return head(target_states.at[sources].get(mode="clip")) / objective.label_temperature

        def teacher(then: Callable[[Array], Array] = lambda logits: logits) -> Array:
            if tilt is not None:
                return then(plain_teacher(lambda logits: logits) + tilt)
            return plain_teacher(then)

        def plain_teacher(then: Callable[[Array], Array]) -> Array:
            if is_tabulated:
                return then(taught()).at[sources].get(mode="clip")[:, None]
            return then(at_sources())[:, None]

        known = valid & (columns >= 0)
        labels = Labels(columns[:, None], known[:, None], teacher, head.weight.get_value().dtype)
        states = own["hidden"].reshape(-1, depth, size)
        if criterion.logits:
            logits = criterion.logits(shared, states)
        else:
            logits = head(states, Norm(shared["norm"], norm.eps))
        logits = logits.reshape(-1, copies, depth, head.size)
        terms = criterion.terms(shared, own, logits, labels, objective)
        weights = position_weights(terms.chance, valid[:, None], objective) * terms.counts
        hits = terms.hit[:, 0].sum(axis=0, dtype=jnp.float32)
        return jnp.sum(weights * terms.loss), (weights.sum(), hits)

    total, (weight, hits) = chunked_sum(
        total_of,
        {**criterion.shared, "norm": norm.weight},
        jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), {**criterion.rows, "hidden": hidden}),
        (columns, valid.reshape(-1, depth), sources.reshape(-1, depth), criterion.tilt),
        chunk,
    )
    is_anchor = jnp.arange(anchors) < batch.anchor_count[:, None]
    sequences = jnp.sum(is_anchor & (jnp.diff(batch.starts, prepend=-1) != 0), dtype=jnp.float32)
    divisor = sequences if objective.position_weights == "dpace" else weight
    labels = valid.sum(axis=(0, 1), dtype=jnp.float32)
    return Loss(total, divisor, weight, hits, labels, labels[:1])


def position_weights(
    chance: Float[Array, "*rows depth"], valid: Bool[Array, "*#rows depth"], objective: Objective
) -> Float[Array, "*#rows depth"]:
    """How much each depth counts, given the probability that the drafter gave its label.

    D-PACE weighs a position by the expected number of accepted tokens that depend on it.
    """
    if objective.position_weights == "dpace":
        smoothed = jnp.where(valid, (1 - _SMOOTHING) * chance + _SMOOTHING, 1)
        reached = jnp.cumprod(smoothed, axis=-1) * valid
        return lax.cumsum(reached, axis=reached.ndim - 1, reverse=True) * valid
    gamma = objective.gamma if objective.position_weights == "decay" else math.inf
    return jnp.exp(-jnp.arange(valid.shape[-1], dtype=jnp.float32) / gamma) * valid
