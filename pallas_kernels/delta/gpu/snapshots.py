"""The snapshot method as kernels: the baseline that TreeWY is timed against, not used to decode.

One launch finds every node's terms. In a second, a program owns a few columns of one head's state
and visits the nodes in order. It reads a parent's snapshot only if the parent is not the node
before, whose state it still holds.
"""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import snapshots as reference
from pallas_kernels.delta import surround
from pallas_kernels.delta.gpu import twin
from pallas_kernels.delta.gpu.head import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    SIZE,
    VECTOR,
    Head,
    either,
    suits,
)
from pallas_kernels.delta.records import DeltaRule, DeltaState, DeltaWeights, Snapshots
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch, plgpu
from pallas_kernels.gpu.operation import Operation
from pallas_kernels.gpu.registers import load, per_column, per_row, store


def _store_terms(refs: SimpleNamespace, rule: DeltaRule) -> None:
    """In place of the log-decay it stores the decay, and all as vectors."""
    head = Head(refs, rule)

    def earlier(tap: int, columns: Any) -> Array:
        row = refs.tap_rows[refs.batch, refs.node, tap]
        fresh = load(head.projected.at[jnp.maximum(row, 0), columns], VECTOR)
        kept = load(
            head.recent.at[jnp.clip(row + rule.taps - 1, 0, rule.taps - 2), columns], VECTOR
        )
        return either(row >= 0, fresh, kept)

    terms = head.terms(refs.node, earlier)
    for ref, x in zip(refs.terms, terms._replace(log_decay=jnp.exp(terms.log_decay)), strict=True):
        vector = plgpu.layout_cast(jnp.broadcast_to(x, SIZE), VECTOR)
        store(ref.at[refs.batch, refs.node, refs.head], vector)


def _walk(refs: SimpleNamespace, span: int) -> None:
    columns = pl.ds(refs.span * span, span)

    def visit(node: Array, held: Array) -> Array:
        own, parent = (refs.batch, node, refs.head), refs.parents[refs.batch, node]
        queries, keys, values, decay, beta = (ref.at[own] for ref in refs.terms)
        queries, keys, decay = (per_row(load(x, PER_ROW), held) for x in (queries, keys, decay))
        values, beta = (load(x.at[columns], PER_COLUMN) for x in (values, beta))
        stored = refs.states.at[refs.batch, parent, refs.head, :, columns]
        state = decay * lax.cond(parent == node - 1, lambda: held, lambda: load(stored, MATRIX))
        state += keys * per_column(beta * (values - jnp.sum(keys * state, axis=0)), state)
        store(refs.states.at[*own, :, columns], state)
        store(refs.outputs.at[*own, columns], jnp.sum(queries * state, axis=0))
        return state

    committed = load(refs.recurrent.at[refs.batch, refs.head, :, columns], MATRIX)
    lax.fori_loop(0, refs.size[refs.batch], visit, committed)


def _kernel(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    *,
    rule: DeltaRule,
    card: Card,
    tiles: int,
) -> tuple[Float[Array, "batch nodes mixed"], Snapshots]:
    batch, nodes, _ = projected.shape
    vectors = jax.ShapeDtypeStruct((batch, nodes, rule.heads, SIZE), jnp.float32)
    inputs = {"projected": projected, "weights": weights, "recent": state.recent}
    terms = launch(
        functools.partial(_store_terms, rule=rule),
        "delta_terms",
        card,
        {"batch": batch, "node": nodes, "head": rule.heads},
        inputs | {"tap_rows": surround.tap_rows(visibility, rule.taps)},
        {"terms": [vectors] * len(surround.Terms._fields)},
    )
    tree = {"parents": surround.parents_of(visibility), "size": visibility.size}
    found = launch(
        functools.partial(_walk, span=tiles),
        "delta_snapshots",
        card,
        {"batch": batch, "head": rule.heads, "span": SIZE // tiles},
        terms | tree | {"recurrent": state.recurrent},
        {"outputs": vectors, "states": jax.ShapeDtypeStruct((*vectors.shape, SIZE), jnp.float32)},
    )
    mixed = surround.finish(found["outputs"], projected, weights, visibility.size, rule)
    return mixed, Snapshots(projected[..., : rule.channels], found["states"])


def _tiles(*_: Any, rule: DeltaRule, **__: Any) -> list[int]:
    """The columns of a program."""
    return [32, 64] if suits(rule) else []


snapshots = Operation(
    "delta_snapshots", reference.verify, _kernel, _tiles, twin.example, twin.tolerance, twin.error
)
