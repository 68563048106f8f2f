"""The working memory of each method, and the requests that then fit a card."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from eval.treewy.rounds import (
    Method,
    Model,
    Round,
    compile_all,
    random_round,
    snapshot_method,
    treewy_method,
)

from pallas_kernels import DeltaState, Implementation

CARD_BYTES = 80 * 10**9


class MemoryRow(NamedTuple):
    """A request's working bytes in all linear layers, and how many requests then fit a card."""

    nodes: int
    treewy: int
    snapshots: int
    treewy_requests: int
    snapshot_requests: int

    def __str__(self) -> str:
        sizes = f"{self.treewy / 2**20:11.1f}{self.snapshots / 2**20:11.1f}"
        requests = f"{self.treewy_requests:11}{self.snapshot_requests:11}"
        return f"{self.nodes:6}{sizes}{self.snapshots / self.treewy:7.1f}{requests}"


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


def memory_rows(
    model: Model, kernels: Implementation, nodes: Sequence[int] = (4, 16, 64, 256)
) -> list[MemoryRow]:
    """From the compiler's analysis; nothing is run. A request also holds a state and a cache."""
    rounds = [random_round(model.rule, count) for count in nodes]
    programs = compile_all(
        whole_pass(method(model.rule, kernels)).lower(given, [given.state] * model.layers)
        for given in rounds
        for method in (treewy_method, snapshot_method)
    )
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    working = [analysis.temp_size_in_bytes for analysis in analyses]
    held = model.cache_bytes + model.layers * sum(x.nbytes for x in rounds[0].state)
    requests = [(CARD_BYTES - model.weight_bytes) // (held + size) for size in working]
    columns = nodes, working[::2], working[1::2], requests[::2], requests[1::2]
    return list(map(MemoryRow, *columns))
