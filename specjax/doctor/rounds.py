"""Times whole steps and rounds, in the programs that an engine runs."""

import statistics
from typing import NamedTuple

import jax

from specjax.core.budget import Budget
from specjax.doctor.limits import work
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.programs import TRIAL_ROUNDS, Programs
from specjax.serving.state import BatchState, without_end
from specjax.sharding.mesh import group_size

_SAMPLES = 5


class RoundTime(NamedTuple):
    """A round that verifies so many `drafts`, and the bytes of the target that a device reads."""

    drafts: int
    seconds: float
    bytes: float

    def share_of(self, bandwidth: float) -> float:
        return self.bytes / self.seconds / bandwidth


def time_round(
    programs: Programs, rows: BatchState, context: int, budget: Budget | None = None
) -> RoundTime:
    """With `context` tokens cached: the median of a few calls, after one that warms up."""
    drafts, samples = budget.room if budget else programs.nodes, []
    for _ in range(1 + _SAMPLES):
        spent = Seconds(float)
        start = jax.block_until_ready(programs.put(without_end(rows, context)))
        end, _ = programs.decode(spent, start, TRIAL_ROUNDS, 1, budget, drafts)
        samples.append(spent["decode"] / max(int(programs.get(end.state.round_count)[0]), 1))
    devices = group_size(programs.mesh) if programs.mesh else 1
    size, _ = work(programs.target, 1 + drafts, context)
    return RoundTime(drafts, statistics.median(samples[1:]), size / devices)
