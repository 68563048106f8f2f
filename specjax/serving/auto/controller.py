"""`nodes="auto"`: runs each stretch of rounds with the budget that a `Policy` chooses."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.serving import budgets
from specjax.serving.auto import costs
from specjax.serving.auto.policy import Account, Policy, Situation
from specjax.serving.programs import BatchState, Programs, Seconds

_HOTTEST = 2.0


class Live(NamedTuple):
    """A request in its slot, with the tokens that it holds and those that it may still add."""

    slot: int
    length: int
    left: int
    temperature: float


class Controller:
    """What an engine remembers between requests: costs, and an account for each kind of work."""

    def __init__(self, runner: Programs) -> None:
        self._runner = runner
        self._costs: dict[tuple[int, ...], costs.Costs] = {}
        self._accounts: dict[tuple[int, int], Account] = {}
        # Where budgets round differently, a seed repeats its text only if the choices repeat.
        target: Any = runner.target
        self._remembers = target.is_shape_invariant or target.precision.dtype == "float32"

    def policy(self, batch: int) -> Policy:
        return Policy(batch, budgets.sizes_for(self._runner, batch))

    def decode(
        self,
        policy: Policy,
        seconds: Seconds,
        rows: BatchState,
        live: Sequence[Live],
        max_rounds: int,
        *,
        is_last: bool,
    ) -> BatchState:
        """Up to `max_rounds` rounds, which may end with a row. `is_last` if no request waits."""
        slots, lengths, left, temperatures = map(np.array, zip(*live, strict=True))
        shape = rows.state.tokens.shape
        key = *shape, bool(temperatures.any()), costs.context_of(lengths.mean(), shape[1])
        with self._runner.lock:
            if key not in self._costs:
                rows = self._compile(seconds, rows)
                rows, self._costs[key] = costs.find(self._runner, seconds, rows, key[-1])
            began, spent = time.perf_counter(), Seconds(float)
            kind = len(live).bit_length(), round(2 * np.minimum(temperatures, _HOTTEST).mean())
            accounts = self._accounts if self._remembers else policy.accounts
            account = accounts.setdefault(kind, Account(len(live)))
            now = Situation(slots, left if is_last else None, self._costs[key], account)
            budget, rounds = policy.choose(now)
            # With no slot to refill, a rest need only end when another account takes over.
            fewest = 1 << kind[0] - 1 if is_last and not budget.nodes else len(live)
            limits = min(rounds, max_rounds), fewest
            rows, seen = budgets.decode(self._runner, spent, rows, budget, *limits)
            policy.learn(seen)
            seconds["decode"] += time.perf_counter() - began  # Choosing is part of decoding.
        return rows

    def _compile(self, seconds: Seconds, rows: BatchState) -> BatchState:
        """Every budget at once, so that no later request has to wait for one."""
        batch, spent = len(rows.state.done), Seconds(float)
        for nodes in (*budgets.sizes_for(self._runner, batch), 0):
            budget = budgets.Budget(nodes, np.zeros((1, 1)))
            rows, _ = budgets.decode(self._runner, spent, rows, budget, 0, 1)
        seconds["compile"] += spent["compile"]
        return rows
