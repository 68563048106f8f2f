"""The device memory that verifying one request takes, by the size of its tree."""

from collections.abc import Iterable

import jax

from pallas_kernels import DeltaState
from specjax.engine import Engine

_USUAL_NODES = (4, 16, 64, 256)


def memory_by_width(plain: Engine, measured: Iterable[int]) -> list[dict[str, int | None]]:
    """Compute memory from shapes, at the measured budgets and at typical ones between them.

    `snapshot_bytes` adds the recurrent state at every node, which TreeWY does without. It is None
    for a target that has no such state.
    """
    counts = {count for count in measured if count}
    counts |= {usual for usual in _USUAL_NODES if not any(0.5 < usual / n < 2 for n in counts)}
    footprint = plain.scheduler.footprint
    cache = jax.eval_shape(lambda: plain.target.init_cache(1, plain.scheduler.programs.smallest))
    entries = jax.tree.leaves(cache, is_leaf=lambda entry: isinstance(entry, DeltaState))
    states = [entry for entry in entries if isinstance(entry, DeltaState)]
    states = [entry._replace(recent=None, deferred=None) for entry in states]
    state, rows = footprint.size_of(states), []
    for nodes in sorted(counts):
        held = footprint.of_round(nodes)
        snapshots = held + (nodes + 1) * state if state else None
        rows.append({"nodes": nodes, "round_bytes": held, "snapshot_bytes": snapshots})
    return rows
