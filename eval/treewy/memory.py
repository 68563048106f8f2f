"""The working memory of each method, and the requests that then fit a card."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eval.common.report import Row
from eval.common.timing import compile_all
from eval.treewy.rounds import Method, Model, Round, random_round, snapshot_method, treewy_method
from pallas_kernels import DeltaState, Implementation

CARD_BYTES = 80 * 10**9


def whole_pass(method: Method) -> Any:
    """A round in which each layer's input depends on the layer before, as in a model."""

    def run(given: Round, states: list[DeltaState]) -> list[DeltaState]:
        projected, pending = given.projected, []
        for state in states:
            mixed, new = method.verify(projected, given.weights, state, given.visibility)
            projected = jnp.tile(mixed, -(-projected.shape[2] // mixed.shape[2]))
            projected = projected[..., : given.projected.shape[2]]
            pending.append(new)
        count = given.count - jnp.isnan(projected.sum())
        pairs = zip(states, pending, strict=True)
        return [method.commit(state, new, given.path, count) for state, new in pairs]

    return jax.jit(run, donate_argnums=1)


def memory_rows(model: Model, kernels: Implementation, nodes: Sequence[int]) -> Iterator[Row]:
    """From the compiler's analysis; nothing is run. A request also holds a state and a cache."""
    rounds = [random_round(model.rule, count) for count in nodes]
    programs = compile_all(
        whole_pass(method).lower(given, [method.prepare(given.state)] * model.layers)
        for given in rounds
        for method in (treewy_method(model.rule, kernels), snapshot_method(model.rule, kernels))
    )
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    working = [analysis.temp_size_in_bytes for analysis in analyses]
    held = model.cache_bytes + model.layers * sum(
        x.nbytes for x in jax.tree.leaves(rounds[0].state)
    )
    for count, treewy, snapshots in zip(nodes, working[::2], working[1::2], strict=True):
        yield {
            "nodes": count,
            "TreeWY MiB": round(treewy / 2**20, 1),
            "snapshots MiB": round(snapshots / 2**20, 1),
            "ratio": round(snapshots / treewy, 1),
            "TreeWY requests": (CARD_BYTES - model.weight_bytes) // (held + treewy),
            "snapshots requests": (CARD_BYTES - model.weight_bytes) // (held + snapshots),
        }
