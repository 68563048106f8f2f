"""The tree search of drafters that take a pass for each depth (EAGLE-2, arXiv 2406.16858)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.tree import pick
from specjax.drafters.search import Candidates, Search, clamp_log_probs, top_log_probs


class Beam(NamedTuple):
    """The nodes that pass `number` expands, each with its parent's row in the pass before.

    The first pass has the anchor alone. Rows from `size` on are padding.
    """

    number: Int[Array, ""]
    tokens: Int[Array, "batch beam"]
    parents: Int[Array, "batch beam"]
    size: Int[Array, " batch"]


class Offer(NamedTuple):
    """The tokens that may follow each row of a beam, and their logits."""

    tokens: Int[Array, "#batch #beam columns"]
    logits: Float[Array, "batch beam columns"]


class Shape(NamedTuple):
    """At each of `depth` positions, `width` paths are kept, and the best `beam` are expanded."""

    depth: int
    width: int
    beam: int


def descend(
    expand: Callable[[Any, Beam], tuple[Any, Offer]],
    carry: Any,
    anchor: Int[Array, " batch"],
    is_live: Bool[Array, " batch"],
    shape: Shape,
    search: Search,
) -> Candidates:
    """The likeliest children of the expanded nodes. Depths that no pass reached stay empty.

    A node is expanded only if a child could still enter the tree, and a row stops once none of
    its newest nodes is as likely as the search's `confidence`.
    """
    batch, (depth, width, rows) = len(anchor), shape
    wanted = math.log(search.confidence) if search.confidence else -math.inf

    def one_pass(so_far: tuple[Any, ...]) -> tuple[Any, ...]:
        carry, beam, scores, best, found = so_far
        carry, offer = expand(carry, beam)
        live = jnp.arange(rows) < beam.size[:, None]
        level = _children(offer, jnp.where(live, scores, -jnp.inf), width)
        found = Candidates(
            *(old.at[:, beam.number].set(new) for old, new in zip(found, level, strict=True))
        )
        best = lax.top_k(jnp.concatenate([best, level[2]], axis=1), search.nodes)[0]
        tokens, parents, scores = (part[:, :rows] for part in level)
        # No child outscores its parent, and it loses ties to shallower nodes.
        promising = (scores > jnp.maximum(best[:, -1:], search.floor)) & (scores[:, :1] >= wanted)
        beam = Beam(beam.number + 1, tokens, parents, promising.sum(axis=1, dtype=jnp.int32))
        return carry, beam, scores, best, found

    zeros = jnp.zeros((batch, rows), jnp.int32)
    beam = Beam(jnp.int32(0), zeros + anchor[:, None], zeros, is_live.astype(jnp.int32))
    places = jnp.zeros((batch, depth, width), jnp.int32)
    empty = Candidates(places, places, jnp.full(places.shape, -jnp.inf, jnp.float32))
    best = jnp.full((batch, search.nodes), -jnp.inf, jnp.float32)
    return lax.while_loop(
        lambda so_far: (so_far[1].number < depth) & jnp.any(so_far[1].size > 0),
        one_pass,
        (carry, beam, zeros.astype(jnp.float32), best, empty),
    )[-1]


def passes_of(found: Candidates) -> Int[Array, " batch"]:
    """How many passes each row took in `descend`."""
    return jnp.sum(found.scores[:, :, 0] > -jnp.inf, axis=1, dtype=jnp.int32)


def _children(
    offer: Offer, scores: Float[Array, "batch beam"], width: int
) -> tuple[Int[Array, "batch width"], Int[Array, "batch width"], Float[Array, "batch width"]]:
    """The best children of rows with these scores: their tokens, rows and scores."""
    batch, _, columns = offer.logits.shape
    count = min(width, columns)
    top, chosen = top_log_probs(offer.logits, count)
    log_probs = clamp_log_probs(top)
    tokens = jnp.take_along_axis(offer.tokens, chosen, axis=-1, mode="clip")
    best, pair = lax.top_k((scores[..., None] + log_probs).reshape(batch, -1), width)
    return pick(tokens.reshape(batch, -1), pair), pair // count, best
