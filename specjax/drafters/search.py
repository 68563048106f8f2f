"""From drafters' scores to the best tree of a fixed size, on the device.

Every drafter offers `Candidates`, which `grow` finds with a beam. `merge` joins those of several
modes or drafters, and `core.tree.select_tree` takes the best.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.interfaces import Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import Candidates, Tree, pick, select_tree

_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Search:
    """The tree that is wanted. `specjax.load` describes the fields that have no comment."""

    nodes: int
    width: int | None = None
    min_probability: float = 0.0  # below which a path is left out
    prior: str | None = None
    mode_switch: int | None = None
    calibrated: bool = False  # whether scores must be probabilities, and not only a ranking
    confidence: float = 0.0
    pass_cost: float = 0.0  # of a sibling's pass, in plain rounds, for the budget to allow for

    @property
    def floor(self) -> float:
        return math.log(self.min_probability) if self.min_probability else -math.inf


class ScoredDrafter(nnx.Module):
    """The base of drafters whose tree is the best of their candidates: see `core.Scored`.

    Its candidates reach `depth` positions and hold `width` paths at each.
    """

    noise_aware: bool = False
    search: Search
    depth: int
    width: int
    nodes: int

    @property
    def floor(self) -> float:
        return self.search.floor

    def candidates(
        self,
        state: Any,
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        raise NotImplementedError

    def propose(self, state: Any, target: Any, cache: Cache, anchor: Int[Array, " batch"]) -> Tree:
        found = self.candidates(state, target, cache, anchor)
        return select_tree(anchor, found, self.nodes, self.floor)[0]

    def narrowed(self, max_nodes: int) -> Any:
        copy = jax.tree.map(lambda leaf: leaf, self)
        copy.depth, copy.width = min(self.depth, max_nodes), min(self.width, max_nodes)
        copy.nodes = min(self.nodes, max_nodes)
        return copy


Expand = Callable[[Any, Array], tuple[Array, Array]]
"""From a depth's slice of `levels` and the beam's last tokens, `[batch, width]`, to the tokens that
may follow and their log-probabilities, `[batch, width, count]`. If those are the same for every
prefix, they are `[batch, 1, count]`, in falling order."""


def clamp_log_probs(log_probs: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Such that no child outscores its parent, whatever a drafter computes."""
    return jnp.where(jnp.isnan(log_probs), -jnp.inf, jnp.minimum(log_probs, 0))


def grow(expand: Expand, levels: Any, first: Int[Array, " batch"], width: int) -> Candidates:
    """A beam that keeps the `width` best prefixes at each depth.

    `levels` is a pytree of arrays `[batch, depth, ...]`. `first` is the token before depth 1.
    """

    def extend(beam: tuple[Array, Array], level: Any) -> tuple[tuple[Array, Array], Candidates]:
        scores, last = beam
        tokens, log_probs = expand(level, last)
        log_probs = clamp_log_probs(log_probs)
        batch, rows, count = log_probs.shape
        if rows < width:
            # Prefixes and tokens are both sorted, so prefix p with token t is at best the
            # (p + 1)(t + 1)th best pair. That leaves about `width * log(width)` pairs to rank.
            ranks = np.outer(np.arange(1, width + 1), np.arange(1, count + 1))
            prefix, place = (jnp.asarray(axis, jnp.int32) for axis in np.nonzero(ranks <= width))
            scores, pair = lax.top_k(scores[:, prefix] + log_probs[:, 0, place], width)
            prefixes, last = prefix[pair], pick(tokens[:, 0], place[pair])
        else:
            scores, pair = lax.top_k((scores[..., None] + log_probs).reshape(batch, -1), width)
            prefixes, last = pair // count, pick(tokens.reshape(batch, -1), pair)
        return (scores, last), Candidates(last, prefixes, scores)

    root = jnp.full((len(first), width), -jnp.inf, jnp.float32).at[:, 0].set(0)
    return _by_depth(extend, (root, jnp.broadcast_to(first[:, None], root.shape)), levels)


def independent(logits: Float[Array, "batch depth vocabulary"], width: int) -> Candidates:
    """The likeliest prefixes when each depth has its own distribution (DDTree)."""
    log_probs, tokens = top_log_probs(logits, min(width, logits.shape[-1]))
    levels = tokens[:, :, None], log_probs[:, :, None]
    return grow(lambda level, last: level, levels, tokens[:, 0, 0], width)


def chained(
    tokens: Int[Array, "batch depth count"],
    log_probs: Float[Array, "batch depth count count"],
    width: int,
) -> Candidates:
    """The likeliest prefixes when a token depends on the one before it (UBTree).

    `log_probs` is by the predecessor's place and then the token's. Depth 1 uses its first row.
    """
    batch, _, count = tokens.shape
    places = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (batch, width, count))
    first = jnp.zeros(batch, jnp.int32)
    found = grow(lambda table, last: (places, pick(table, last)), log_probs, first, width)
    return found._replace(tokens=jnp.take_along_axis(tokens, found.tokens, axis=-1))


Rule = Callable[[Array, Array, Array, Array], Array]
"""How a prefix that several sources hold is scored. For each of a depth's entries it is given
which entries are the `same` prefix, its source's `score` and last `step`, and the merged score of
its `parent`."""


def best_source(
    same: Bool[Array, "batch entries entries"],
    score: Float[Array, "batch entries"],
    step: Float[Array, "batch entries"],
    parent: Float[Array, "batch entries"],
) -> Float[Array, "batch entries"]:
    """The greatest score that any one source gives the whole prefix (MFD)."""
    return jnp.max(jnp.where(same, score[:, None], -jnp.inf), axis=-1)


def all_sources(
    same: Bool[Array, "batch entries entries"],
    score: Float[Array, "batch entries"],
    step: Float[Array, "batch entries"],
    parent: Float[Array, "batch entries"],
) -> Float[Array, "batch entries"]:
    """The sum of the sources' probabilities, for sources that exclude each other."""
    return jnp.log(jnp.sum(jnp.where(same, jnp.exp(score)[:, None], 0), axis=-1))


def side_by_side(sources: Sequence[Candidates]) -> Candidates:
    """The places of all the sources, as deep as the deepest. A prefix may then occur twice."""
    depth = max(source.tokens.shape[1] for source in sources)
    parts, offset = [], 0
    for tokens, prefixes, scores in sources:
        padding = ((0, 0), (0, depth - tokens.shape[1]), (0, 0))
        scores = jnp.pad(scores, padding, constant_values=-jnp.inf)
        parts.append((jnp.pad(tokens, padding), jnp.pad(prefixes, padding) + offset, scores))
        offset += tokens.shape[2]
    return Candidates(*(jnp.concatenate(arrays, axis=2) for arrays in zip(*parts, strict=True)))


def merge(sources: Sequence[Candidates], width: int, rule: Rule = best_source) -> Candidates:
    """The `width` best distinct prefixes of each depth."""
    entries = side_by_side(sources)
    batch, _, count = entries.tokens.shape
    width, numbers = min(width, count), jnp.arange(count)

    def join(above: tuple[Array, ...], level: Candidates) -> tuple[tuple[Array, ...], Candidates]:
        places, own_scores, kept_scores = above  # An entry's place among those kept, or -1.
        parents = pick(places, level.prefixes)
        alive = (parents >= 0) & (level.scores > -jnp.inf)
        same = alive[:, None] & (parents[:, :, None] == parents[:, None])
        same &= level.tokens[:, :, None] == level.tokens[:, None]
        step = jnp.where(alive, level.scores - pick(own_scores, level.prefixes), -jnp.inf)
        parent = pick(kept_scores, parents)
        scores = jnp.minimum(rule(same, level.scores, step, parent), parent)
        first = jnp.min(jnp.where(same, numbers, count), axis=-1)
        scores, kept = lax.top_k(jnp.where(alive & (first == numbers), scores, -jnp.inf), width)
        is_kept = first[:, :, None] == kept[:, None]
        places = jnp.sum(is_kept * jnp.arange(1, width + 1), axis=-1, dtype=jnp.int32) - 1
        found = Candidates(pick(level.tokens, kept), pick(jnp.maximum(parents, 0), kept), scores)
        return (places, level.scores, scores), found

    root = jnp.zeros((batch, count), jnp.int32), *(jnp.zeros((batch, n)) for n in (count, width))
    return _by_depth(join, root, entries)


def _by_depth(advance: Callable[[Any, Any], Any], carry: Any, levels: Any) -> Candidates:
    def swapped(arrays: Any) -> Any:
        return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)

    def scan(unroll: bool, carry: Any, levels: Any) -> Candidates:
        return swapped(lax.scan(advance, carry, swapped(levels), unroll=unroll)[1])

    # On a GPU, most of a loop's launches would only count its turns and store their results.
    rolled, unrolled = (functools.partial(scan, unroll) for unroll in (False, True))
    return lax.platform_dependent(carry, levels, cuda=unrolled, default=rolled)


def top_log_probs(
    logits: Float[Array, "batch depth vocabulary"], count: int
) -> tuple[Float[Array, "batch depth count"], Int[Array, "batch depth count"]]:
    """`top_tokens` of the log-softmax. The best logit is then known, which saves a pass."""
    top, tokens = top_tokens(logits, count)
    best = top[..., :1]
    return top - (jnp.log(jnp.exp(logits - best).sum(axis=-1, keepdims=True)) + best), tokens


def top_tokens(
    logits: Float[Array, "batch depth vocabulary"], count: int
) -> tuple[Float[Array, "batch depth count"], Int[Array, "batch depth count"]]:
    """`lax.top_k`, without ranking the whole vocabulary.

    The best `count` entries lie in the `count` blocks with the largest maxima.
    """
    batch, depth, vocabulary = logits.shape
    rows = logits.reshape(-1, vocabulary)
    if 4 * count * _BLOCK > vocabulary:
        top, tokens = lax.top_k(rows, count)
    else:
        padded = jnp.pad(rows, ((0, 0), (0, -vocabulary % _BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(len(rows), -1, _BLOCK)
        best_blocks = lax.top_k(blocks.max(axis=-1), count)[1]
        top, places = lax.top_k(pick(blocks, best_blocks).reshape(len(rows), -1), count)
        tokens = pick(best_blocks, places // _BLOCK) * _BLOCK + places % _BLOCK
    return top.reshape(batch, depth, count), tokens.reshape(batch, depth, count)
