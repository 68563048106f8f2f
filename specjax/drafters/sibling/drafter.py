"""A sibling drafts a tree with a pass for each depth, as any target verifies one.

Each pass runs over all the nodes that have been expanded, and writes nothing. So a sibling may have
any kind of layer. The pass that observes a round also takes the next anchor,
which spares a CPU the pass for depth 1.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import branches_are_cheap, uses_cpu_kernels
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import Path, Tree, pick, write
from specjax.drafters.head import DraftHead
from specjax.drafters.noise import read_noise, with_noise
from specjax.drafters.search import Candidates, ScoredDrafter, Search
from specjax.drafters.stepwise.descent import Beam, Offer, Shape, descend
from specjax.targets import Decoder

_DEPTH, _LONGEST_CHAIN, _WIDTH = 10, 32, 8
_CPU_BEAM, _GPU_BEAM = 2, 4
_MOST_BEHIND = 15
# This made SmolLM2-135M's probabilities the chances that -1.7B accepts, on training prompts.
_SHARPNESS = 1.1


class SiblingState(NamedTuple):
    """`hidden` is the anchor's, unless the `cache` has fallen behind the `text`."""

    cache: Cache
    text: Int[Array, "batch capacity"]
    hidden: Float[Array, "batch hidden"]


class Sibling(ScoredDrafter):
    """While it rests, it reads its tokens many at a time, if the kernels make waiting free.

    Its `head`, if it has one, scores only some of the target's `vocab_size` tokens.
    """

    taps: tuple[int, ...] = ()

    def __init__(
        self, model: Decoder, head: DraftHead | None, vocab_size: int, search: Search
    ) -> None:
        self.model, self.head, self.search = model, head, search
        self.columns = head.size if head else min(vocab_size, model.config.vocab_size)
        self.rewinds = all(model.config.rewinding_layers(2**31))
        on_cpu = uses_cpu_kernels(model.precision.implementation)
        self.most_behind = _MOST_BEHIND * on_cpu
        self.depth = min(_LONGEST_CHAIN if search.width == 1 else _DEPTH, search.nodes)
        self.beam = min(search.width or (_CPU_BEAM if on_cpu else _GPU_BEAM), search.nodes, _WIDTH)
        self.width = min(search.width or _WIDTH, search.nodes, self.beam * self.columns)
        self.nodes = min(search.nodes, self.width * self.depth)

    def narrowed(self, max_nodes: int) -> Any:
        copy = super().narrowed(max_nodes)
        copy.beam = min(self.beam, max_nodes)
        return copy

    def init_state(self, batch: int, capacity: int) -> SiblingState:
        hidden = jnp.zeros((batch, self.model.config.hidden_size), jnp.float32)
        text = jnp.zeros((batch, capacity), jnp.int32)
        return SiblingState(self.model.init_cache(batch, capacity), text, hidden)

    def observe(self, state: SiblingState, target: Target, accepted: Accepted) -> SiblingState:
        tokens, successors, _, start, count = accepted
        text = write(state.text, start, tokens, count)
        cache, behind = self._before(state.cache, start)
        is_due = (count > 0) & ((tokens.shape[1] > 1) | (behind + count > self.most_behind))
        fed, anchor = is_due * (behind + count), pick(successors, count[:, None] - 1)[:, 0]
        chain = self._chain(text, cache.length, fed, anchor, self.most_behind + tokens.shape[1] + 1)
        features, pending = self.model(chain._replace(size=chain.size * is_due), cache)
        hidden = pick(features.hidden, fed[:, None])[:, 0]
        # Made to depend on the pass, the commit need not copy the cache that the pass reads.
        fed = jnp.where(jnp.isneginf(jnp.abs(hidden[:, 0])), 0, fed)
        cache = self.model.commit(cache, pending, Path(chain.parents + 1, fed))
        cache = cache._replace(length=jnp.where(count > 0, cache.length, state.cache.length))
        return SiblingState(cache, text, jnp.where(is_due[:, None], hidden, state.hidden))

    def candidates(
        self,
        state: SiblingState,
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
        is_spared: Bool[Array, " batch"] | bool = False,
    ) -> Candidates:
        """A row that `is_spared` gets only depth 1, which takes no pass."""
        own, behind = self._before(state.cache, cache.length)
        tokens = self.head.tokens.get_value() if self.head else jnp.arange(self.columns, dtype="i4")
        kernels, rows = target.precision.implementation, jnp.arange(self.beam, dtype=jnp.int32)
        noise = sampler and read_noise(sampler, cache.length, self.depth, tokens, kernels)

        def expand(carry: tuple[Tree, Array], beam: Beam) -> tuple[tuple[Tree, Array], Offer]:
            (tree, above), is_first = carry, beam.number == 0
            size = jnp.where(is_first, beam.size, beam.size * ~jnp.asarray(is_spared))
            added = jnp.where(is_first, 0, size)
            places = jnp.where(is_first, above, tree.size[:, None] + rows)
            tree = Tree(
                write(tree.tokens, tree.size, self._known(beam.tokens), added),
                write(tree.parents, tree.size, pick(above, beam.parents), added),
                tree.size + added,
            )
            needs_pass = (size > 0) & (~is_first | (behind > 0))
            stored = jnp.repeat(state.hidden[:, None], self.beam, axis=1)

            def run() -> Array:
                features, _ = self.model(tree._replace(size=tree.size * needs_pass), own)
                return jnp.where(needs_pass[:, None, None], pick(features.hidden, places), stored)

            # On a GPU the branch would make the host wait twice for each pass.
            hidden = (
                lax.cond(needs_pass.any(), run, lambda: stored)
                if branches_are_cheap(kernels)
                else run()
            )
            logits = self._logits(hidden, size)
            here = noise and noise._replace(bonus=noise.bonus[:, beam.number, None])
            logits = _SHARPNESS * with_noise(logits, here)
            logits = jnp.where(size[:, None, None] > 0, logits, jnp.nan)  # It offers nothing.
            return (tree, places), Offer(tokens[None, None], logits)

        nodes = self.most_behind + 1 + self.beam * (self.depth - 1)
        tree = self._chain(state.text, own.length, behind, anchor, nodes)
        carry = tree, jnp.repeat(behind[:, None], self.beam, axis=1)
        shape = Shape(self.depth, self.width, self.beam)
        return descend(expand, carry, anchor, cache.length > 0, shape, self.search)

    def _before(
        self, cache: Cache, position: Int[Array, " batch"]
    ) -> tuple[Cache, Int[Array, " batch"]]:
        """The cache, rewound if it is past a position, and the tokens that it lacks up to there."""
        behind = position - cache.length
        behind = jnp.where((behind < 0) | (behind > self.most_behind), 0, behind)
        return cache._replace(length=position - behind), behind

    def _chain(
        self,
        text: Int[Array, "batch capacity"],
        start: Int[Array, " batch"],
        count: Int[Array, " batch"],
        anchor: Int[Array, " batch"],
        nodes: int,
    ) -> Tree:
        """So many tokens of the text, and then the anchor."""
        steps = jnp.arange(nodes, dtype=jnp.int32)
        tokens = jnp.where(
            steps < count[:, None], pick(text, start[:, None] + steps), anchor[:, None]
        )
        return Tree.chain(self._known(tokens), count + 1)

    def _known(self, tokens: Int[Array, "batch nodes"]) -> Int[Array, "batch nodes"]:
        """The target's embedding may be padded further."""
        return jnp.minimum(tokens, self.model.config.vocab_size - 1)

    def _logits(
        self, hidden: Float[Array, "batch beam hidden"], size: Int[Array, " batch"]
    ) -> Float[Array, "batch beam columns"]:
        if self.head:
            return self.head(hidden, size=size)
        return self.model.logits(hidden, size)[..., : self.columns]
