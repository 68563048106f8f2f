"""A round whose tree passes through the host, which fits it to each request's grammar.

One program verifies that tree and drafts the next, since each call has a cost of its own.
"""

import functools
import time
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.core import loop
from specjax.core.budget import Budget, RoundStats
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Tree
from specjax.layers.placement import place_rows
from specjax.serving.batch import Batch
from specjax.serving.compilation.compiler import Call, Seconds
from specjax.serving.guided.ranks import rank
from specjax.serving.programs import Programs, title_of
from specjax.serving.state import FlatModules

# What passes between the host and the program is packed, as each array has a cost too. A column of
# the nodes' table is one of these, and the last two hold one number for each row.
_TOKEN, _PARENT, _SCORE, _VISITED, _SIZE, _COUNT = range(6)


class _Drafted(NamedTuple):
    """The trees that were drafted after a state's `text`, within a budget of this `room`."""

    text: weakref.ref[Array]
    room: int | None
    table: Int[np.ndarray, "batch nodes 6"]


@functools.partial(jax.jit, donate_argnames="state")
def guided_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    budget: Budget | None,
    given: Int[Array, "batch nodes columns"],
) -> tuple[loop.State, Int[Array, "batch nodes 6"], Float[Array, "batch nodes hidden"]]:
    """A node is `given` as its token, its parent, the tree's size and then the bits that it allows.

    A row whose tree has no nodes only drafts.
    """
    (target, drafter), nodes, before = models.modules(), given.shape[1], state.done
    drafter = drafter.narrowed(nodes - 1) if budget else drafter
    tree = Tree(given[..., 0], given[..., 1], given[:, 0, 2])
    guide = loop.Guide(tree, given[..., 3:].view(jnp.uint32))
    state, seen = loop.run_round(target, drafter, sampler, stop, state, guide=guide)
    state = state._replace(done=jnp.where(tree.size > 0, state.done, before))
    tree, scores = loop.draft_tree(target, drafter, sampler, state, budget)

    def column(values: Array, filler: float = 0) -> Array:
        padding = (0, 0), (0, nodes - values.shape[1])
        return jnp.pad(values, padding, constant_values=filler).view(jnp.int32)

    scores = jnp.zeros((len(before), 0), jnp.float32) if scores is None else scores
    columns = column(tree.tokens), column(tree.parents), column(scores, -np.inf), seen.path.nodes
    sizes = column(tree.size[:, None]), column(seen.path.length[:, None])
    table = jnp.stack([*columns, *sizes], axis=-1)
    return place_rows((state, table, seen.hidden), target.precision.mesh)


def guided_round(
    programs: Programs, seconds: Seconds, batch: Batch, budget: Budget | None, max_nodes: int
) -> RoundStats | None:
    """One round. Within a budget it has statistics, which leave out the grammar's own drafts."""
    began, spent, room = time.perf_counter(), Seconds(float), budget and budget.room
    words = -(-programs.vocab_size // 32)
    given = np.full((len(batch.slots), max_nodes + 1, 3 + words), -1, np.int32)

    def run() -> tuple[np.ndarray, Array]:
        arguments = programs.models, *batch.state, *programs.pass_on((budget, given.copy()))
        call = Call(guided_program, arguments, {}, title_of("guided rounds", batch.state))
        state, table, hidden = programs.run(spent, "decode", call)
        batch.state = batch.state._replace(state=state)
        batch.drafted = _Drafted(weakref.ref(state.tokens), room, programs.get(table))
        return batch.drafted.table, hidden

    drafted: Any = batch.drafted
    if not (drafted and drafted.text() is batch.state.state.tokens and drafted.room == room):
        given[..., :3] = 0
        run()
    table = batch.drafted.table
    scores, sizes = table[:, :-1, _SCORE].copy().view(np.float32), table[:, 0, _SIZE]
    if room:  # With its best draft, every round says something about the drafter.
        sizes = sizes + (sizes == 1) * np.isfinite(scores[:, 0])
    sizes = sizes * np.array([slot is not None for slot in batch.slots])
    given[..., :2], given[:, 0, 2] = table[..., [_TOKEN, _PARENT]], sizes
    is_drafters = np.tile(np.arange(max_nodes + 1) > 0, (len(given), 1))
    busy = {row: slot for row, slot in enumerate(batch.slots) if slot}
    for row, slot in busy.items():
        if slot.matcher:
            fitted = slot.matcher.fit(*given[row, : sizes[row], :2].T.tolist(), max_nodes + 1)
            for index, node in enumerate(fitted):
                given[row, index, :3] = node.token, node.parent, len(fitted)
                given[row, index, 3:], is_drafters[row, index] = (
                    node.allowed.view("i4"),
                    node.origin > 0,
                )

    table, hidden = run()
    counts, state = table[:, 0, _COUNT], batch.state.state
    if asking := {row: slot for row, slot in busy.items() if slot.request.options.top_logprobs}:
        end = programs.get(state.cache.length)
        found = rank(programs, spent, "decode", asking, state, hidden, (end - counts, end))
        for row, slot in asking.items():
            slot.ranks += found[row]
    seconds["compile"] += spent["compile"]
    seconds["decode"] += time.perf_counter() - began - spent["compile"]
    if not room:
        return RoundStats(1) if budget else None
    on_path = np.take_along_axis(is_drafters, table[..., _VISITED], axis=1)
    accepted = np.sum(on_path & (np.arange(max_nodes + 1) < counts[:, None]), axis=1)
    return RoundStats(1, scores[:, None], sizes[:, None] - 1, accepted[:, None])
