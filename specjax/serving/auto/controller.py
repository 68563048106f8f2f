"""`nodes="auto"` in a scheduler: finds the costs and the policy for the batch at hand."""

import collections
import dataclasses
import time
from typing import Any

import numpy as np

from specjax.core.budget import Budget, RoundStats
from specjax.drafters.search import Search
from specjax.serving.auto import costs
from specjax.serving.auto.policy import Curves, Policy
from specjax.serving.batch import Batch
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.programs import Programs

_HOTTEST = 2.0  # Higher temperatures share this one's policy.
_PATIENCE = 1000  # The times that a busy machine gave serve for so many rounds.


@dataclasses.dataclass
class _Stretch:
    """The rounds of one budget. A stream runs them in many calls, and gets the same budgets."""

    policy: Policy
    curves: Curves
    budget: Budget
    rounds_left: int
    calls: list[RoundStats] = dataclasses.field(default_factory=list)

    def finish(self) -> None:
        counts, *records = zip(*self.calls, strict=True)
        joined = [np.concatenate(parts, axis=1) for parts in records if parts[0] is not None]
        self.policy.learn(RoundStats(sum(counts), *joined), self.curves.get(self.budget.room))


class Controller:
    """Keeps the costs of each shape, and a policy for each number of rows and temperature."""

    def __init__(self, programs: Programs) -> None:
        self.costs: dict[tuple[int, ...], costs.Costs] = {}
        self.policies: dict[tuple[int, ...], Policy] = {}
        self._programs = programs
        self._stretch: _Stretch | None = None
        self._compiled: set[tuple[int, ...]] = set()
        self._work, self._rounds = (), collections.Counter[tuple[int, ...]]()

    def start_call(self) -> None:
        """Where budgets round differently, a seed repeats its text only if the choices repeat."""
        self._finish_stretch()
        target: Any = self._programs.target
        if not (target.is_shape_invariant or target.precision.dtype == "float32"):
            self.policies.clear()

    def choose(self, batch: Batch, seconds: Seconds) -> tuple[Budget, int]:
        """The budget of the next rounds, and their greatest number. `record` must follow."""
        temperatures = np.minimum([s.request.options.temperature for s in batch.busy], _HOTTEST)
        rows, shape = len(temperatures), batch.state.state.tokens.shape
        context = costs.context_of(sum(slot.length for slot in batch.busy) / rows)
        if shape not in self._compiled:
            batch.state = costs.compile_budgets(self._programs, seconds, batch.state)
            self._compiled.add(shape)
        self._work = work = shape[0], bool(temperatures.any()), context
        insists = self._rounds[work] >= _PATIENCE and not self.costs[work].is_steady
        if insists or work not in self.costs:
            given, self._rounds[work] = (self._programs, seconds, batch.state, context), 0
            batch.state, self.costs[work] = costs.find(*given, insists=insists)

        began = time.perf_counter()
        kind = shape[0], rows.bit_length(), round(2 * temperatures.mean())
        if kind not in self.policies:
            search = getattr(self._programs.drafter, "search", None)
            passes = (search.confidence, search.pass_cost) if isinstance(search, Search) else ()
            self.policies[kind] = Policy(shape[0], self.costs[work].grid.widest, *passes)
        policy, stretch = self.policies[kind], self._stretch
        if not (stretch and stretch.rounds_left and stretch.policy is policy):
            self._finish_stretch()
            curves = self.costs[work].curves(rows)
            stretch = self._stretch = _Stretch(policy, curves, *policy.choose(curves))
        seconds["decode"] += time.perf_counter() - began
        return stretch.budget, stretch.rounds_left

    def record(self, stats: RoundStats) -> None:
        assert self._stretch
        self._stretch.rounds_left -= stats.rounds
        self._rounds[self._work] += stats.rounds
        self._stretch.calls.append(stats)

    def _finish_stretch(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch and any(call.rounds for call in stretch.calls):
            stretch.finish()
