"""How far the delta rule's kernels are from the recurrence."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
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

TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-5}
"""For outputs, which may be rounded to the type. States are held to `STATE_TOLERANCES`."""
STATE_TOLERANCES = {"bfloat16": 2e-4, "float32": 2e-5}


class ErrorRow(NamedTuple):
    """The largest errors against the recurrence, as shares of the largest value."""

    model: str
    case: str
    outputs: float
    state: float
    passed: bool

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{verdict:9}{self.model:16}{self.case:42}{self.outputs:9.1e}{self.state:9.1e}"


def one_layer(method: Method, given: Round) -> tuple[Array, DeltaState]:
    mixed, pending = method.verify(*given[:4])
    return mixed, method.commit(given.state, pending, given.path, given.count)


def largest_error(actual: Any, wanted: Any) -> float:
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (actual, wanted)), strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs]))


def error_rows(
    model: Model, kernels: Implementation, nodes: Sequence[int] = (1, 13, 65)
) -> list[ErrorRow]:
    """Each kernel against the recurrence in XLA. On a GPU, `dtype` sets the products' precision."""
    rule, rows = model.rule, []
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
                outputs, state = map(largest_error, program(given), wanted)
                dtype = name.split()[-1]
                passed = outputs <= TOLERANCES[dtype] and state <= STATE_TOLERANCES[dtype]
                case = f"{name}, {shape}, {count} nodes"
                rows.append(ErrorRow(model.name, case, outputs, state, passed))
    return rows
