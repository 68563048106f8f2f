"""How far the delta rule's kernels are from the recurrence."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from eval.common.report import verdict
from eval.common.timing import compile_all
from eval.treewy.rounds import Method, Model, Round, random_round, snapshot_method, treewy_method
from pallas_kernels import DeltaState, Implementation

# Outputs may be rounded to the type, so their limits are looser than the state's.
TOLERANCES = {
    "bfloat16": {"outputs": 1e-2, "state": 2e-4},
    "float32": {"outputs": 2e-5, "state": 2e-5},
}


def one_layer(method: Method, given: Round) -> tuple[Array, DeltaState]:
    given = given._replace(state=method.prepare(given.state))
    mixed, pending = method.verify(*given[:4])
    return mixed, method.commit(given.state, pending, given.path, given.count).settled()


def largest_error(actual: Any, wanted: Any) -> float:
    """As a share of the largest value."""
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (actual, wanted)), strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs]))


def check_kernels(model: Model, kernels: Implementation, nodes: Sequence[int]) -> Iterator[bool]:
    """Each kernel against the recurrence in XLA. On a GPU, `dtype` sets the products' precision."""
    rule = model.rule
    methods = {f"TreeWY, {dtype}": treewy_method(rule, kernels, dtype) for dtype in TOLERANCES}
    methods["snapshots, float32"] = snapshot_method(rule, kernels)
    twin = snapshot_method(rule, "xla")
    programs = iter(
        compile_all(
            jax.jit(functools.partial(one_layer, method)).lower(random_round(rule, count))
            for count in nodes
            for method in (twin, *methods.values())
        )
    )
    for count in nodes:
        recurrence, *others = (next(programs) for _ in range(len(methods) + 1))
        for shape in ("tree", "similar") if count == max(nodes) else ("tree",):
            given = random_round(rule, count, shape)
            wanted = recurrence(given)
            for name, program in zip(methods, others, strict=True):
                errors = map(largest_error, program(given), wanted)
                limits = TOLERANCES[name.split()[-1]]
                for (part, limit), error in zip(limits.items(), errors, strict=True):
                    case = f"{model.name}, {name}, {shape}, {count} nodes: {part}"
                    yield verdict(case, error, limit)
