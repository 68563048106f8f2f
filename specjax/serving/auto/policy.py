"""Whether to draft, and how much: arithmetic on costs and on what was accepted, with no clock.

Gains and losses are counted in plain rounds of the same batch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from specjax.serving.auto.costs import Costs
from specjax.serving.budgets import LONGEST_STRETCH, Budget, Seen

# An account keeps at most this much of what one row has gained, and opens with that much.
_SAVINGS, _OPENING = 8.0, 2.0
# A round without drafts pays off this much debt: more at first, and a third after each failed try.
_FIRST_ALLOWANCE, _LEAST_ALLOWANCE = 0.06, 1 / 150
# A new request is new text, and gets a try unless the debt is larger than its share of this.
_OVERDRAFT = 1.0
_HOPELESS = 0.9  # a forecast of the speed-up
# A stretch of rounds risks the balance and this much more.
_STAKE = 0.3
# Each stretch returns to Python, which is not free.
_FIRST_STRETCH, _SHORTEST_REST = 8, 8
# Measured rounds emit nothing, and so leave out the choice and commit of accepted tokens. And the
# measured plain round is dearer than plain decoding: it starts cold, and the drafter observes it.
_UNMEASURED = 1.06
# With the choosing and the reports between them, a call takes about twice its measured time.
_CALLS = 2
# A path's true chance is taken to be the drafter's, to the one of these powers that best explains
# what was accepted. That keeps the order of nodes, and lets an error grow with depth.
_POWERS = 1.2 ** np.arange(-6, 24, dtype=np.float32)
# A drafter starts as if this many nodes with even chances had borne it out. Evidence then fades.
_CREDIT, _FADING = 4, 0.98
_REMEMBERED = 32  # rows' rounds, at least, from whose chances the next are foreseen
# How far a request may end from where its limit suggests: a share of what is left, and tokens.
_SPREAD_SHARE, _SPREAD_TOKENS = 0.15, 2.0


class Account:
    """What drafting has gained on one kind of work. In debt it stops, until that is paid off.

    So in the long run it loses at most the least allowance, however bad the drafter.
    """

    def __init__(self, rows: int) -> None:
        # The luck of many rows evens out, so they need less patience.
        self._savings, self._patience = _SAVINGS / math.sqrt(rows), 3 * _FIRST_ALLOWANCE / rows
        self.balance, self.allowance = _OPENING / rows, self._patience

    def book(self, gain: float) -> None:
        self.balance = min(self.balance + gain, self._savings)
        if self.balance >= self._savings / 8:
            self.allowance = self._patience

    def fail(self) -> None:
        self.allowance = max(self.allowance / 3, _LEAST_ALLOWANCE)

    def give_up(self, debt: float) -> None:
        """What is saved need not be lost in order to learn what a forecast already says."""
        self.balance, self.allowance = -debt, _LEAST_ALLOWANCE

    def rest(self, rounds: int) -> None:
        self.balance = max(self.balance, min(self.balance + rounds * self.allowance, 0))


class Situation(NamedTuple):
    """The live `slots` of a batch. If no request waits, `left` has the tokens that each may add."""

    slots: Int[np.ndarray, " rows"]
    left: Int[np.ndarray, " rows"] | None
    costs: Costs
    account: Account


class Policy:
    """The choices for one batch, among trees of some `sizes`. They hold for a stretch of rounds."""

    def __init__(self, batch: int, sizes: Sequence[int]) -> None:
        self.accounts: dict[tuple[int, int], Account] = {}  # unless the engine keeps them
        self._sizes, self._batch = sizes, batch
        self._surplus = np.zeros((batch, len(_POWERS)))  # promised by each power, less accepted
        # Hopeful, so that a costly drafter gets to show what it can do.
        self._chances, self._owners = 0.8 ** np.arange(1, max(sizes) + 1)[None], np.zeros(1, int)
        self._budget, self._worth = Budget(0, np.zeros((1, 1))), np.ones(batch)
        self._situation: Situation | None = None
        self._stretch, self._left, self._has_news = 0, 0, False

    def admit(self, slot: int) -> None:
        self._surplus[slot] = 0
        self._has_news = True

    def choose(self, now: Situation) -> tuple[Budget, int]:
        """The budget, and for how many rounds it holds. `learn` must follow."""
        before, account = self._situation, now.account
        if before and self._left and not self._has_news and len(before.slots) == len(now.slots):
            return self._budget, self._left
        rows, was_drafting = len(now.slots), bool(self._budget.nodes)
        overdraft = _OVERDRAFT / rows if self._has_news else 0
        loss = max(_relative(now.costs, rows, min(self._sizes), 1) - 1, 1e-3)
        if account.balance >= -overdraft:
            self._budget, forecast = self._best(now)
            if forecast < _HOPELESS and account.balance > 0:
                account.give_up(loss)
        if account.balance >= -overdraft:
            affordable = math.ceil((max(account.balance, 0) + _STAKE) / loss)
            self._stretch = min(
                max(2 * self._stretch, _FIRST_STRETCH // rows, 1), LONGEST_STRETCH, affordable
            )
            self._left = self._stretch
        else:
            if was_drafting:
                account.fail()
            rounds = max(math.ceil(-account.balance / account.allowance), _SHORTEST_REST)
            self._budget, self._left, self._stretch = self._budget._replace(nodes=0), rounds, 0
        self._situation, self._has_news = now, False
        return self._budget, self._left

    def learn(self, seen: Seen) -> None:
        assert self._situation
        (slots, _, costs, account), rounds = self._situation, int(seen.rounds)
        self._left -= rounds
        if not self._budget.nodes:
            account.rest(rounds)
            return
        chances, verified, emitted = (record[slots, :rounds] for record in seen[1:])
        tried = np.where(np.arange(chances.shape[-1]) < verified[..., None], chances, 0)
        accepted = np.maximum(emitted - 1, 0)
        logs = np.log(np.maximum(tried, 1e-30), dtype=np.float32)[..., None] * _POWERS
        surplus = np.exp(np.maximum(logs, -30)).sum(axis=-2) - accepted[..., None]
        self._surplus[slots] *= _FADING**rounds
        self._surplus[slots] += _FADING ** np.arange(rounds)[::-1] @ surplus

        was_active, kept = emitted > 0, max(_REMEMBERED, self._batch)
        turns, owners = np.nonzero(was_active.T)
        self._chances = np.concatenate([self._chances, chances[owners, turns]])[-kept:]
        self._owners = np.concatenate([self._owners, slots[owners]])[-kept:]

        counts = np.maximum(was_active.sum(axis=0), 1)
        progress = 1 + self._worth[slots] @ accepted / counts
        spent = _relative(costs, len(slots), self._budget.nodes, verified.sum(axis=0) / counts)
        # Plain decoding would have gone on without this call.
        spent += _CALLS * costs.call / costs.of(len(slots), 0) / max(rounds, 1)
        for gain in (progress - spent).tolist():
            account.book(gain)

    def _best(self, now: Situation) -> tuple[Budget, float]:
        """The budget for which the latest chances promise the greatest speed-up, and that.

        A node is worth verifying if it is likelier than the tokens that its time would yield.
        """
        rows = len(now.slots)
        self._worth = np.ones(self._batch)
        self._worth[now.slots] = _worth(now)
        powers = _POWERS[np.abs(self._surplus + _CREDIT * (0.5**_POWERS - 0.5)).argmin(axis=1)]
        gains = self._chances ** powers[self._owners, None] * self._worth[self._owners, None]

        def appraised(nodes: int) -> tuple[float, int, list[float]]:
            tokens = 1 + np.cumsum([0, *np.sort(gains[:, :nodes], axis=None)[::-1]]) / len(gains)
            live = np.arange(len(tokens)) / len(gains)
            rates = tokens / _relative(now.costs, rows, nodes, live)
            # The nodes of many rows share one price. A single row's first nodes are the cheapest.
            span = min(2, nodes)
            starts = np.arange(max(self._sizes)) if rows == 1 else live[[rates.argmax()]]
            starts = np.minimum(starts, nodes - span)
            low, high = (_relative(now.costs, rows, nodes, starts + step) for step in (0, span))
            times = np.maximum.accumulate(np.maximum(high - low, 0)) / span
            return rates.max(), nodes, (max(rates.max(), 1) * times).tolist()

        forecast, nodes, prices = max(map(appraised, self._sizes))
        floors = (prices / np.maximum(self._worth, 1e-3)[:, None]) ** (1 / powers[:, None])
        # A try that verifies nothing shows little, so it takes a node if that is cheap.
        least = int(now.account.balance <= 0 and prices[0] < _STAKE)
        return Budget(nodes, floors, least), forecast


def _relative(costs: Costs, rows: int, nodes: int, live: Any) -> Any:
    """In plain rounds."""
    return _UNMEASURED * costs.of(rows, nodes, live) / costs.of(rows, 0)


def _worth(now: Situation) -> Float[np.ndarray, " rows"]:
    """Of a token of each row, with a mean of 1.

    A batch that is not refilled lasts as long as its slowest row. Only that row's tokens save the
    part of a round's cost that does not depend on the number of rows.
    """
    rows = len(now.slots)
    if now.left is None:
        return np.ones(rows)
    is_last = np.exp(
        (now.left - now.left.max()) / (_SPREAD_SHARE * now.left.max() + _SPREAD_TOKENS)
    )
    fixed = min(now.costs.of(1, 0) / now.costs.of(rows, 0), 1)
    return 1 - fixed + fixed * is_last / is_last.mean()
