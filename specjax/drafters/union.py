"""One tree from the candidates of several drafters, and trees that read the sampler's noise."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import Implementation, pool_prefixes, uses_cpu_kernels
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.drafters.base import Trained
from specjax.drafters.lookup import Lookup
from specjax.drafters.search import Candidates, ScoredDrafter, Search, merge, side_by_side
from specjax.drafters.sibling.drafter import Sibling

# A sibling takes no pass where lookup gives a path of this depth this chance.
_SURE_DEPTH, _SURE = 4, 0.6


class Union(ScoredDrafter):
    """Its state is its members' states. If `noise_aware`, they are shown the sampler."""

    def __init__(
        self,
        members: Sequence[Trained | Sibling | Lookup],
        search: Search,
        *,
        noise_aware: bool = False,
    ) -> None:
        self.members, self.search, self.noise_aware = nnx.List(members), search, noise_aware
        self.taps = tuple(dict.fromkeys(tap for member in members for tap in member.taps))
        self.reads_cache = any(getattr(member, "reads_cache", False) for member in members)
        self.rewinds = all(member.rewinds for member in members)
        self.depth = max(member.depth for member in members)
        self.width = min(search.width or search.nodes, sum(member.width for member in members))
        self.nodes = min(search.nodes, self.depth * self.width)

    def init_state(self, batch: int, capacity: int) -> tuple[Any, ...]:
        return tuple(member.init_state(batch, capacity) for member in self.members)

    def observe(
        self, state: tuple[Any, ...], target: Target, accepted: Accepted
    ) -> tuple[Any, ...]:
        hidden, taps = accepted.features
        size = hidden.shape[-1]

        def seen_by(member: Trained | Sibling | Lookup) -> Accepted:
            own = (taps[..., size * self.taps.index(tap) :][..., :size] for tap in member.taps)
            tapped = jnp.concatenate([taps[..., :0], *own], axis=-1)
            return accepted._replace(features=accepted.features._replace(taps=tapped))

        return tuple(
            member.observe(entry, target, seen_by(member))
            for member, entry in zip(self.members, state, strict=True)
        )

    def narrowed(self, max_nodes: int) -> Any:
        copy = super().narrowed(max_nodes)
        copy.members = nnx.List([member.narrowed(max_nodes) for member in self.members])
        return copy

    def candidates(
        self,
        state: tuple[Any, ...],
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        sampler = sampler if self.noise_aware else None
        given, sources, is_sure = (target, cache, anchor, sampler), [], jnp.zeros(len(anchor), bool)
        pairs = zip(self.members, state, strict=True)
        for member, entry in sorted(pairs, key=lambda pair: isinstance(pair[0], Sibling)):
            spared = [is_sure] * isinstance(member, Sibling)
            sources.append(member.candidates(entry, *given, *spared))
            if isinstance(member, Lookup):
                deep = sources[-1].scores[:, min(_SURE_DEPTH, member.depth) - 1]
                is_sure = deep.max(axis=-1) > math.log(_SURE)
        if len(sources) == 1:
            return sources[0]
        return pool(sources, self.width, target.precision.implementation)


def pool(sources: Sequence[Candidates], width: int, implementation: Implementation) -> Candidates:
    """`merge` by the rule `pooled`."""
    if not uses_cpu_kernels(implementation):
        return merge(sources, width, pooled)
    entries = side_by_side(sources)
    return Candidates(*pool_prefixes(*entries, min(width, entries.tokens.shape[2]), implementation))


def pooled(
    same: Bool[Array, "batch entries entries"],
    score: Float[Array, "batch entries"],
    step: Float[Array, "batch entries"],
    parent: Float[Array, "batch entries"],
) -> Float[Array, "batch entries"]:
    """Each step of a path is as likely as its surest source says."""
    return parent + jnp.max(jnp.where(same, step[:, None], -jnp.inf), axis=-1)
