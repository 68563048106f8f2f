"""Drafting without training: a tree of what followed earlier occurrences of the text's ending."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import pick, write
from specjax.drafters.noise import copy_odds
from specjax.drafters.search import Candidates, ScoredDrafter, Search

LONGEST_MATCH = 16
MAX_DEPTH = 32
MAX_MATCHES = 16
# After a match of n tokens, the odds that the text goes on as it did are ODDS * n**GROWTH. Both
# were fitted to SmolLM2-135M-Instruct's answers by `train/fit_lookup.py`.
ODDS, GROWTH = 0.19, 1.7


class Lookup(ScoredDrafter):
    """Follows the `width` longest matches, and of equal ones the latest.

    At each node, the matches that agree with the path so far vote for their next tokens with their
    odds, against odds of 1 for a token that none of them holds. Paths less likely than
    `min_probability` are left out, so text that does not repeat costs about as much as plain
    decoding.
    """

    taps: tuple[int, ...] = ()
    rewinds: bool = True

    def __init__(self, nodes: int, width: int | None = None, min_probability: float = 0.0) -> None:
        self.width = min(width or nodes, nodes, MAX_MATCHES)
        self.depth = min(nodes, MAX_DEPTH)
        self.nodes = min(nodes, self.width * self.depth)
        self.search = Search(nodes, min_probability=min_probability)

    def init_state(self, batch: int, capacity: int) -> Int[Array, "batch capacity"]:
        return jnp.zeros((batch, capacity), jnp.int32)

    def observe(
        self, state: Int[Array, "batch capacity"], target: Target, accepted: Accepted
    ) -> Int[Array, "batch capacity"]:
        return write(state, accepted.start, accepted.tokens, accepted.length)

    def candidates(
        self,
        state: Int[Array, "batch capacity"],
        target: Target | None,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        length = cache.length
        text = write(state, length, anchor[:, None], jnp.ones_like(anchor))
        ends, lengths = _best_matches(text, length, min(self.width, text.shape[1]))
        # A continuation that runs into the anchor starts over, as a repeating text would.
        period = jnp.maximum(length[:, None] - ends, 1)[:, None]
        slots = ends[:, None] + 1 + jnp.arange(self.depth, dtype=jnp.int32)[:, None] % period
        tokens = pick(text, slots.reshape(len(text), -1)).reshape(slots.shape)
        luck = jnp.ones(tokens.shape) if sampler is None else copy_odds(sampler, length, tokens)
        return Candidates(tokens, *jax.vmap(_merge)(tokens, lengths, luck))


def _best_matches(
    text: Int[Array, "batch capacity"], last: Int[Array, " batch"], count: int
) -> tuple[Int[Array, "batch count"], Int[Array, "batch count"]]:
    """Where earlier copies of the text's ending end, and their lengths; 0 where there are none."""
    capacity = text.shape[1]
    slots = jnp.arange(capacity, dtype=jnp.int32)
    ending = pick(text, last[:, None] - jnp.arange(LONGEST_MATCH, dtype=jnp.int32))
    shifted = jnp.pad(text, ((0, 0), (LONGEST_MATCH, 0)), constant_values=-1)
    matching, lengths = slots < last[:, None], jnp.zeros_like(text)
    for back in range(LONGEST_MATCH):
        matching &= shifted[:, LONGEST_MATCH - back :][:, :capacity] == ending[:, back, None]
        lengths += matching
    # top_k is fastest on floats, and takes the first of equal entries, so search backwards.
    best, places = lax.top_k(lengths[:, ::-1].astype(jnp.float32), count)
    return capacity - 1 - places, best.astype(jnp.int32)


def _merge(
    tokens: Int[Array, "depth matches"],
    lengths: Int[Array, " matches"],
    luck: Float[Array, "depth matches"],
) -> tuple[Int[Array, "depth matches"], Float[Array, "depth matches"]]:
    """Merge the continuations into a trie: each entry's parent and its path's log-probability.

    The first match that holds a prefix stands for it. Its copies score minus infinity.
    """
    depth, matches = tokens.shape
    levels = jnp.arange(depth, dtype=jnp.int32)[:, None]
    differ = tokens[:, :, None] != tokens[:, None]
    shared = jnp.min(jnp.where(differ, levels[..., None], depth), axis=0)
    same_parent, same_node = shared >= levels[..., None], shared > levels[..., None]

    odds = jnp.where(lengths > 0, ODDS * luck * (lengths + levels) ** GROWTH, 0)[:, None]
    chance = jnp.sum(same_node * odds, axis=-1) / (1 + jnp.sum(same_parent * odds, axis=-1))
    scores = jnp.cumsum(jnp.log(chance), axis=0)
    stands = (jnp.argmax(same_node, axis=-1) == jnp.arange(matches)) & (lengths > 0)
    return jnp.argmax(same_parent, axis=-1).astype(jnp.int32), jnp.where(stands, scores, -jnp.inf)
