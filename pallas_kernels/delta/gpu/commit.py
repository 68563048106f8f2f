"""TreeWY's commit in one launch, in place: each program owns a few rows of one head's state.

It adds the path's nodes one by one in float32, since an error in the state would stay for all later
tokens. A node that is deferred is only recorded, and the state is then no operand of the launch.
"""

import functools
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.delta import xla
from pallas_kernels.delta.gpu import twin
from pallas_kernels.delta.gpu.head import (
    PER_COLUMN,
    PER_ROW,
    SIZE,
    VECTOR,
    advanced,
    either,
    settled_rows,
)
from pallas_kernels.delta.records import DeltaPending, DeltaState
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Ref, launch, plgpu
from pallas_kernels.gpu.operation import Operation, largest_error, random_like
from pallas_kernels.gpu.registers import full, load, store

# A head's four programs can each take a block of the convolution's channels, of which it has three
# at most, and the last one is free to record a node.
_SPAN = SIZE // 4


def _node_at(refs: SimpleNamespace, step: Array) -> Array:
    node = refs.path[refs.batch, jnp.clip(step, 0, refs.path.shape[1] - 1)]
    return jnp.clip(node, 0, refs.pending.keys.shape[1] - 1)


def _record(refs: SimpleNamespace, node: Any, rows: Any, layout: Any) -> tuple[Array, Array]:
    """A node's keys and log-decays for some rows of the state."""
    keys, log_decay = (
        ref.at[refs.batch, node, refs.head] for ref in (refs.pending.keys, refs.pending.log_decay)
    )
    keys = load(keys.at[rows], layout)
    if log_decay.shape == (1,):
        return keys, plgpu.layout_cast(jnp.full(keys.shape, log_decay[0]), layout)
    return keys, load(log_decay.at[rows], layout)


def _advance_recurrent(refs: SimpleNamespace, count: Array, together: int) -> None:
    own, rows = (refs.batch, refs.head), pl.ds(refs.span * _SPAN, _SPAN)

    def add_nodes(turn: Array, state: Array) -> Array:
        """The loads of several nodes wait for memory together."""
        for step in (turn * together + offset for offset in range(together)):
            node = _node_at(refs, step)
            keys, log_decay = _record(refs, node, rows, PER_ROW)
            updates = load(refs.pending.updates.at[refs.batch, node, refs.head], PER_COLUMN)
            taken = (either(step < count, x, 0) for x in (keys, updates, log_decay))
            state = advanced(state, *taken)
        return state

    turns = lax.div(count + together - 1, together)
    store(
        refs.recurrent.at[*own, rows], lax.fori_loop(0, turns, add_nodes, settled_rows(refs, rows))
    )
    # The head's other programs may still need the deferred update, and without keys it is void.
    for ref in (refs.deferred.keys, refs.deferred.log_decay) if refs.deferred else ():
        store(ref.at[*own, rows], full((_SPAN,), 0, PER_ROW))


def _defer(refs: SimpleNamespace, count: Array) -> None:
    keys, log_decay = _record(refs, 0, slice(None), VECTOR)
    updates = load(refs.pending.updates.at[refs.batch, 0, refs.head], VECTOR)
    for ref, x in zip(refs.deferred, (keys, updates, log_decay), strict=True):
        store(ref.at[refs.batch, refs.head], either(count > 0, x, 0))


def _advance_recent(refs: SimpleNamespace, count: Array, block: Array) -> None:
    history = refs.recent.shape[1]

    def row(ref: Ref, index: Any) -> Ref:
        return ref.at[refs.batch, index, pl.ds(block * SIZE, SIZE)]

    def input_at(step: Array) -> Array:
        fresh = load(row(refs.pending.inputs, _node_at(refs, step)), VECTOR)
        kept = load(row(refs.recent, jnp.minimum(step, -1) + history), VECTOR)
        return either(step >= 0, fresh, kept)

    for slot, x in enumerate([input_at(count - history + slot) for slot in range(history)]):
        store(row(refs.recent, slot), x)


def _body(refs: SimpleNamespace, heads: int, together: int) -> None:
    count, block = (
        jnp.minimum(refs.count[refs.batch], refs.path.shape[1]),
        refs.span * heads + refs.head,
    )
    if refs.recurrent is None:
        pl.when(refs.span == SIZE // _SPAN - 1)(lambda: _defer(refs, count))
    else:
        pl.when(count > 0)(lambda: _advance_recurrent(refs, count, together))
    has_block = block < refs.recent.shape[2] // SIZE
    pl.when((count > 0) & has_block)(lambda: _advance_recent(refs, count, block))


def _kernel(
    state: DeltaState,
    pending: DeltaPending,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    *,
    card: Card,
    tiles: int,
) -> DeltaState:
    (batch, heads, _, _), handed_on = state.recurrent.shape, pending.recurrent
    found = launch(
        functools.partial(_body, heads=heads, together=tiles),
        "delta_commit",
        card,
        {"batch": batch, "head": heads, "span": SIZE // _SPAN},
        {"pending": pending._replace(recurrent=None), "path": path, "count": count},
        {},
        updated=state._asdict() | ({} if handed_on is None else {"recurrent": None}),
    )
    state = DeltaState(**found)
    return state if handed_on is None else state._replace(recurrent=handed_on)


def _tiles(state: DeltaState, pending: DeltaPending, path: Array, *_: Any, **__: Any) -> list[int]:
    """How many of the path's nodes are loaded together."""
    if state.recurrent.shape[1:] != (pending.keys.shape[2], SIZE, SIZE):
        return []
    return [min(path.shape[1], 4), *[8] * (path.shape[1] > 64)]


def _example(key: Array, *shapes: Any) -> tuple[Any, ...]:
    """A round accepts a few nodes, and a prefill, which has more than 64, accepts all."""
    state, pending, path, count = random_like(key, shapes)
    steps = path.shape[1]
    pending = pending._replace(log_decay=-jnp.abs(pending.log_decay) / 8)
    path += jnp.arange(steps, dtype=path.dtype)
    return twin.decaying(state), pending, path, count + (steps if steps > 64 else min(steps, 5))


def _error(actual: DeltaState, wanted: DeltaState, *_: Any) -> float:
    return largest_error(actual.settled(), wanted.settled())


commit = Operation(
    "delta_commit", xla.commit, _kernel, _tiles, _example, lambda *_: 2e-5, _error, updates=0
)
