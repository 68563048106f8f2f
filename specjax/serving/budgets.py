"""Rounds whose trees are cut to a budget: the programs that `nodes="auto"` chooses among.

A drafter's tree is best first, so its first nodes are the best tree of their number. The number
that a program has room for is static. Within it, each row verifies the nodes above their floors.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Implementation, branches_are_cheap, row_cost, uses_cpu_kernels
from specjax.core import loop
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Tree
from specjax.drafters.search import select_tree
from specjax.drafters.union import candidates_of
from specjax.layers.placement import place_rows
from specjax.serving.programs import BatchState, FlatModules, Programs, Seconds
from specjax.sharding.mesh import replica_count

LONGEST_STRETCH = 16
"""The most rounds with drafts in one call."""

# The rows of a pass beyond which it is bound by arithmetic. For the CPU kernels, that is where they
# cost this many one-row passes.
_GPU_ROWS, _XLA_ROWS, _NATIVE_PASSES = 512, 32, 0.8


class Budget(NamedTuple):
    """Room for `nodes` drafts. A row verifies those likelier than their floors, and `least`.

    A row's `floors` are for its best node, its second best and so on, and never fall.
    """

    nodes: int
    floors: Float[np.ndarray, "#batch #ranked"]
    least: int = 0


class Seen(NamedTuple):
    """What each row did in each of a call's `rounds`. Without drafts, only that count is kept.

    `chances` are the drafter's, in falling order, and also of nodes that were not verified.
    A row that was not active `emitted` nothing.
    """

    rounds: Any
    chances: Any
    verified: Any
    emitted: Any


def tree_sizes(nodes: int, batch: int, implementation: Implementation) -> tuple[int, ...]:
    """The room of the programs with drafts, largest first. Where padding is skipped, one does."""
    if uses_cpu_kernels(implementation):
        rows = round(_NATIVE_PASSES / row_cost(implementation))
    else:
        rows = _XLA_ROWS if branches_are_cheap(implementation) else _GPU_ROWS
    wide = min(nodes, max(rows // batch - 1, 3 if batch > 1 else nodes))
    return (
        (wide,)
        if uses_cpu_kernels(implementation) or wide < 7
        else (wide, (wide + 1) // 4 - 1 or 1)
    )


def sizes_for(runner: Programs, batch: int) -> tuple[int, ...]:
    drafter: Any = runner.drafter
    per_device = -(-batch // replica_count(runner.mesh))
    return tree_sizes(drafter.nodes, per_device, runner.target.precision.implementation)


def decode(
    runner: Programs,
    seconds: Seconds,
    rows: BatchState,
    budget: Budget,
    max_rounds: int,
    min_active: int,
) -> tuple[BatchState, Seen]:
    """`Runner.decode` within a budget. What was seen is on the host."""
    shape = rows.state.tokens.shape
    sizes = {"nodes": budget.nodes, "ranked": sizes_for(runner, shape[0])[0]}
    floors = np.full((shape[0], sizes["ranked"]), budget.floors, np.float32)
    given = floors, *map(np.int32, (budget.least, max_rounds, min_active))
    arguments = runner.models, *rows, *runner.for_one_call(given)
    state, seen = runner.call(seconds, "decode", budget_program, shape, *arguments, **sizes)
    return rows._replace(state=state), jax.tree.map(runner.get, seen)


@functools.partial(jax.jit, donate_argnames="state", static_argnames=("nodes", "ranked"))
def budget_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    floors: Float[Array, "batch ranked"],
    least: Int[Array, ""],
    max_rounds: Int[Array, ""],
    min_active: Int[Array, ""],
    nodes: int,
    ranked: int,
) -> tuple[loop.State, Seen]:
    """With no `nodes` the drafter only observes, so that it can draft again at any time."""
    target, drafter = models.modules()
    _narrow(drafter, ranked)

    def one_round(carry: tuple[loop.State, Seen]) -> tuple[loop.State, Seen]:
        state, seen = carry
        tree, chances = Tree.chain(state.anchor[:, None]), None
        if nodes:
            with jax.named_scope("propose"):
                tree, chances = _propose(target, drafter, sampler, state, nodes, ranked)
            likely = jnp.sum(chances > floors, axis=1, dtype=jnp.int32)
            tree = tree._replace(size=jnp.minimum(1 + jnp.maximum(likely, least), tree.size))
        tree = tree._replace(size=tree.size * state.active)
        state, path = loop.advance(target, drafter, sampler, stop, state, tree)
        if nodes:
            news = zip(seen[1:], (chances, jnp.maximum(tree.size - 1, 0), path.length), strict=True)
            seen = Seen(seen.rounds, *(old.at[:, seen.rounds].set(new) for old, new in news))
        return state, seen._replace(rounds=seen.rounds + 1)

    counts = jnp.zeros((len(floors), LONGEST_STRETCH), jnp.int32)
    records = jnp.zeros((*counts.shape, ranked), jnp.float32), counts, counts
    found = lax.while_loop(
        lambda carry: loop.goes_on(carry[0], carry[1].rounds, max_rounds, min_active),
        one_round,
        (state, Seen(jnp.int32(0), *(records if nodes else [None] * len(records)))),
    )
    return place_rows(found, target.precision.mesh)


def _narrow(drafter: Any, nodes: int) -> None:
    """Spare this trace's copy of a drafter the search for nodes that no tree has room for."""
    for part in (drafter, *getattr(drafter, "members", ())):
        for name in {"depth", "width", "beam"} & vars(part).keys():
            setattr(part, name, min(getattr(part, name), nodes))


def _propose(
    target: Any, drafter: Any, sampler: Sampler, state: loop.State, nodes: int, ranked: int
) -> tuple[Tree, Float[Array, "batch ranked"]]:
    """A tree with every node live, and the chances of the best."""
    cache = loop.shown_cache(state)
    found = candidates_of(drafter, sampler, state.draft, target, cache, state.anchor)
    scores = found.scores.reshape(len(found.scores), -1)
    chances = jnp.exp(lax.top_k(scores, min(ranked, scores.shape[1]))[0])
    tree = select_tree(state.anchor, found, nodes, -np.inf)
    whole = tree._replace(size=jnp.full_like(tree.size, tree.tokens.shape[1]))
    return whole, jnp.pad(chances, ((0, 0), (0, ranked - chances.shape[1])))
