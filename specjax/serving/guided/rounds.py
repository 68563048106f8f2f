"""A round in two programs. Between them, the host fits each tree to its request's grammar."""

import functools
import time
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from specjax.core import loop
from specjax.core.budget import Budget, RoundStats
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Path, Tree
from specjax.layers.placement import place_rows
from specjax.serving.batch import Batch
from specjax.serving.compilation.compiler import Call, Seconds
from specjax.serving.guided.ranks import rank
from specjax.serving.programs import Programs, title_of
from specjax.serving.state import FlatModules


@functools.partial(jax.jit, static_argnames="max_nodes")
def propose_program(
    models: FlatModules, sampler: Sampler, state: loop.State, budget: Budget | None, max_nodes: int
) -> tuple[Tree, Float[Array, "batch drafts"] | None]:
    target, drafter = models.modules()
    drafter = drafter.narrowed(max_nodes) if budget else drafter
    found = loop.draft_tree(target, drafter, sampler, state, budget)
    return place_rows(found, target.precision.mesh)


@functools.partial(jax.jit, donate_argnames="state", static_argnames="nodes")
def verify_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    guide: loop.Guide,
    nodes: int,
) -> tuple[loop.State, Path, Float[Array, "batch nodes hidden"]]:
    """`nodes` is the width of the guide's tree, by which compilations are told apart."""
    target, drafter = models.modules()
    state, seen = loop.run_round(target, drafter, sampler, stop, state, guide=guide)
    return place_rows((state, seen.path, seen.hidden), target.precision.mesh)


def guided_round(
    programs: Programs, seconds: Seconds, batch: Batch, budget: Budget | None, max_nodes: int
) -> RoundStats | None:
    """One round. Within a budget it has statistics, which leave out the grammar's own drafts."""
    began, spent, rows = time.perf_counter(), Seconds(float), batch.state
    busy = {row: slot for row, slot in enumerate(batch.slots) if slot}
    drafted, scores = _propose(programs, spent, batch, budget, max_nodes)
    tree, words = jax.tree.map(np.copy, drafted), -(-programs.vocab_size // 32)
    allowed: Any = np.full((*tree.tokens.shape, words), 2**32 - 1, np.uint32)
    origins = np.tile(np.arange(tree.tokens.shape[1]), (len(allowed), 1))
    for row, slot in busy.items():
        if slot.matcher:
            own = (array[row, : drafted.size[row]].tolist() for array in drafted[:2])
            fitted = slot.matcher.fit(*own, tree.tokens.shape[1])
            tree.size[row] = len(fitted)
            for index, array in enumerate((tree.tokens, tree.parents, origins, allowed)):
                array[row, : len(fitted)] = [node[index] for node in fitted]

    arguments = programs.models, *rows, programs.pass_on(loop.Guide(tree, allowed))
    static, title = {"nodes": allowed.shape[1]}, title_of("guided rounds", rows)
    state, path, hidden = programs.run(
        spent, "decode", Call(verify_program, arguments, static, title)
    )
    batch.state, (visited, counts) = rows._replace(state=state), map(programs.get, path)
    if asking := {row: slot for row, slot in busy.items() if slot.request.options.top_logprobs}:
        end = programs.get(state.cache.length)
        found = rank(programs, spent, "decode", asking, state, hidden, (end - counts, end))
        for row, slot in asking.items():
            slot.ranks += found[row]
    seconds["compile"] += spent["compile"]
    seconds["decode"] += time.perf_counter() - began - spent["compile"]
    if not (budget and budget.room):
        return RoundStats(1) if budget else None

    is_own = np.take_along_axis(origins, visited, axis=1) > 0
    accepted = np.sum(is_own & (np.arange(visited.shape[1]) < counts[:, None]), axis=1)
    scores = np.pad(scores, ((0, 0), (0, max_nodes - scores.shape[1])), constant_values=-np.inf)
    return RoundStats(1, scores[:, None], drafted.size[:, None] - 1, accepted[:, None])


def _propose(
    programs: Programs, seconds: Seconds, batch: Batch, budget: Budget | None, max_nodes: int
) -> tuple[Any, Any]:
    """The drafter's trees and scores on the host, with room for `max_nodes` drafts or more."""
    (sampler, _, state), scores = batch.state, None
    if budget.room if budget else programs.nodes:
        arguments = programs.models, sampler, state, programs.pass_on(budget)
        title = title_of("drafting", batch.state)
        call = Call(propose_program, arguments, {"max_nodes": max_nodes}, title)
        tree, scores = jax.tree.map(programs.get, programs.run(seconds, "decode", call))
        if budget:  # With its best draft, every round says something about the drafter.
            tree = tree._replace(size=tree.size + (tree.size == 1) * np.isfinite(scores[:, 0]))
    else:
        length = programs.get(state.cache.length)[:, None]
        text = programs.get(state.tokens)
        anchor = np.take_along_axis(text, np.minimum(length, text.shape[1] - 1), axis=1)
        tree = Tree._make([anchor, np.full_like(anchor, -1), np.ones(len(anchor), np.int32)])
    room = (0, 0), (0, max(max_nodes + 1 - tree.tokens.shape[1], 0))
    return Tree._make([np.pad(tree.tokens, room), np.pad(tree.parents, room), tree.size]), scores
