"""Verifies a tree of one node, in the only pass over the state that plain decoding makes.

A program holds a head's state in its registers. It applies the deferred node, writes the state back
in place, and multiplies it by the new node's key and query.
"""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.gpu import twin
from pallas_kernels.delta.gpu.head import (
    GATES,
    PER_COLUMN,
    PER_ROW,
    SIZE,
    VECTOR,
    Head,
    either,
    settled_rows,
    suits,
)
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.operation import Operation
from pallas_kernels.gpu.registers import load, per_row, relayout, store


def _body(refs: SimpleNamespace, rule: DeltaRule) -> None:
    head, own = Head(refs, rule), (refs.batch, 0, refs.head)
    # No load moves ahead of a store, so all come first and wait for memory together.
    state = settled_rows(refs, slice(None))
    gates = load(head.projected.at[0, head.columns(GATES)], VECTOR)
    norm, is_live = load(refs.weights.norm, VECTOR), refs.size[refs.batch] > 0
    terms = head.terms(0, lambda tap, columns: load(head.recent.at[tap, columns], VECTOR))
    store(refs.recurrent.at[refs.batch, refs.head], state)

    def recall(probe: Array) -> Array:
        faded = relayout(probe * jnp.exp(terms.log_decay), VECTOR, PER_ROW)
        return relayout(jnp.sum(per_row(faded, state) * state, axis=0), PER_COLUMN, VECTOR)

    updates = terms.beta * (terms.values - recall(terms.keys))
    outputs = recall(terms.queries) + jnp.sum(terms.queries * terms.keys) * updates
    mixed = surround.gated_norm(outputs, gates, norm, rule)
    store(refs.mixed.at[own], either(is_live, mixed, 0))
    store(refs.keys.at[own], terms.keys)
    store(refs.updates.at[own], updates)
    if rule.per_channel:
        store(refs.log_decay.at[own], terms.log_decay)
    else:
        refs.log_decay[*own, 0] = terms.log_decay


def results(batch: int, nodes: int, rule: DeltaRule, dtype: str) -> dict[str, jax.ShapeDtypeStruct]:
    """The next product would round `mixed` anyway, and XLA cancels the two casts."""
    sizes = {"mixed": SIZE, "keys": SIZE, "updates": SIZE, "log_decay": rule.decays}
    return {
        name: jax.ShapeDtypeStruct(
            (batch, nodes, rule.heads, size), dtype if name == "mixed" else jnp.float32
        )
        for name, size in sizes.items()
    }


def _kernel(
    projected: Float[Array, "batch 1 width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    *,
    rule: DeltaRule,
    dtype: str,
    card: Card,
    tiles: int,
) -> tuple[Float[Array, "batch 1 mixed"], DeltaPending]:
    batch = len(projected)
    inputs = {"projected": projected, "weights": weights, "size": visibility.size}
    found = launch(
        functools.partial(_body, rule=rule),
        "delta_step",
        card,
        {"batch": batch, "head": rule.heads},
        inputs | {"recent": state.recent, "deferred": state.deferred},
        results(batch, 1, rule, dtype),
        updated={"recurrent": state.recurrent},
    )
    mixed = found.pop("mixed").reshape(batch, 1, -1).astype(jnp.float32)
    return mixed, DeltaPending(projected, **found)


def _tiles(*_: Any, rule: DeltaRule, **__: Any) -> list[int]:
    """The only tile is a whole head, over which the norm runs."""
    return [SIZE] if suits(rule) else []


def _hands_on(result: Any, projected: Any, weights: Any, state: DeltaState, visibility: Any) -> Any:
    return projected, weights, state._replace(recurrent=result[1].recurrent), visibility


_twin = functools.partial(twin.verify, tile=1)
step = Operation(
    "delta_step",
    _twin,
    _kernel,
    _tiles,
    twin.example,
    twin.tolerance,
    twin.error,
    hands_on=_hands_on,
)
