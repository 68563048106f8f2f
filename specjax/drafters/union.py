"""One tree from the candidates of several drafters, and trees that read the sampler's noise."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import Implementation, pool_prefixes, uses_cpu_kernels
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.sampling import Sampler
from specjax.core.tree import Tree
from specjax.drafters.base import Trained
from specjax.drafters.lookup import Lookup
from specjax.drafters.search import Candidates, Search, merge, select_tree, side_by_side


class Union(nnx.Module):
    """Its state is its members' states. If `noise_aware`, they are shown the sampler."""

    def __init__(
        self, members: Sequence[Trained | Lookup], search: Search, *, noise_aware: bool = False
    ) -> None:
        self.members, self.search, self.noise_aware = nnx.List(members), search, noise_aware
        self.taps = tuple(dict.fromkeys(tap for member in members for tap in member.taps))
        self.reads_cache = any(getattr(member, "reads_cache", False) for member in members)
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

        def seen_by(member: Trained | Lookup) -> Accepted:
            own = (taps[..., size * self.taps.index(tap) :][..., :size] for tap in member.taps)
            tapped = jnp.concatenate([taps[..., :0], *own], axis=-1)
            return accepted._replace(features=accepted.features._replace(taps=tapped))

        return tuple(
            member.observe(entry, target, seen_by(member))
            for member, entry in zip(self.members, state, strict=True)
        )

    def propose(
        self, state: tuple[Any, ...], target: Target, cache: Cache, anchor: Int[Array, " batch"]
    ) -> Tree:
        return self.propose_for(None, state, target, cache, anchor)

    def propose_for(
        self,
        sampler: Sampler | None,
        state: tuple[Any, ...],
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
    ) -> Tree:
        found = self.candidates(state, target, cache, anchor, sampler)
        return select_tree(anchor, found, self.nodes, self.search.floor)

    def candidates(
        self,
        state: tuple[Any, ...],
        target: Target,
        cache: Cache,
        anchor: Int[Array, " batch"],
        sampler: Sampler | None = None,
    ) -> Candidates:
        sampler = sampler if self.noise_aware else None
        sources = [
            member.candidates(entry, target, cache, anchor, sampler)
            for member, entry in zip(self.members, state, strict=True)
        ]
        if len(sources) == 1:
            return sources[0]
        return pool(sources, self.width, target.precision.implementation)


def candidates_of(
    drafter: Trained | Lookup | Union, sampler: Sampler, *arguments: Any
) -> Candidates:
    """Those behind the loop's tree. The `arguments` are those of `propose`."""
    return drafter.candidates(*arguments, sampler=sampler if isinstance(drafter, Union) else None)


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
