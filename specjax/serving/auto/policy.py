"""The rule of `nodes="auto"`. It reads no clock, and counts time in plain rounds.

A row verifies as many drafts as are expected to yield more tokens than their time would at the
current speed. A draft's chance is the drafter's probability, raised to the power that best explains
what was accepted lately. The time that drafting saves or loses goes into a balance. While that is
negative the drafter rests, and each plain round pays off a little of the debt.
"""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from specjax.core.budget import MAX_RECORDED_ROUNDS, Budget, RoundStats

Curves = Mapping[int, Float[np.ndarray, " drafts"]]
"""For each program's room, the time of a round by the number of drafts that a row verifies."""

ALLOWANCE = 0.007  # Bounds a bad drafter's cost at 0.7% of decoding time.
_OPENING, _SAVINGS = 4, 32  # the first balance and the largest, for one row
_MEMORY = 128  # the rounds of single rows from which the power and the speed are estimated
_POWERS = 1.15 ** np.arange(-8, 30, dtype=np.float32)
_REST = Budget(np.zeros((1, 1), np.float32), np.float32(1))


class Policy:
    """The choices for a batch of at most so many `rows`, with trees of at most `drafts` drafts.

    Rounds are timed on random text, where a sibling stops at once. So each draft that is as likely
    as `confidence`, and was therefore expanded, is taken to add `pass_cost` to its round.
    """

    def __init__(self, rows: int, drafts: int, confidence: float = 0, pass_cost: float = 0) -> None:
        self._expanded, self._pass_cost = math.log(confidence or 1), pass_cost * bool(confidence)
        self.balance, self._savings = _OPENING / rows, _SAVINGS / rows
        self._scores = np.log(0.7, dtype=np.float32) * np.arange(1, drafts + 1)[None]
        # For each power, the tokens that it promised less those accepted. It starts out as if four
        # drafts with even chances had borne the drafter out.
        self._surplus = 4 * (0.5**_POWERS - 0.5)

    @property
    def power(self) -> np.float32:
        return _POWERS[np.abs(self._surplus).argmin()]

    def choose(self, curves: Curves) -> tuple[Budget, int]:
        """A budget, and the number of rounds for which it holds."""
        if self.balance < 0:
            return _REST, math.ceil(-self.balance / ALLOWANCE)
        tokens, passes = self._tokens(self._scores), self._passes(self._scores).mean()
        curves = {room: times + passes for room, times in curves.items()}
        speed, room = max((_best_speed(tokens, times), room) for room, times in curves.items())
        # The budget holds for as long as the balance could pay for rounds that gain nothing.
        rounds = self.balance / max(curves[room].max() - 1, ALLOWANCE)
        budget = Budget(np.float32(max(speed, 1) * curves[room][None]), self.power)
        return budget, min(1 + int(rounds), MAX_RECORDED_ROUNDS)

    def learn(self, stats: RoundStats, times: Float[np.ndarray, " drafts"] | None) -> None:
        """Take in the rounds of the last budget, whose curve is `times` unless it was a rest."""
        if times is None:
            self.balance += stats.rounds * ALLOWANCE
            self._surplus *= math.exp(-min(stats.rounds / _MEMORY, 1))  # The text moves on.
            return
        is_active = stats.verified.T >= 0
        scores, verified, accepted = (record.swapaxes(0, 1)[is_active] for record in stats[1:])
        was_judged = np.arange(scores.shape[1]) < np.maximum(verified, 1)[:, None]
        promised = np.exp(np.maximum(scores[was_judged][:, None] * _POWERS, -30)).sum(axis=0)
        self._surplus = self._surplus * math.exp(-len(scores) / _MEMORY) + promised - accepted.sum()
        self._scores = np.concatenate([self._scores, scores])[-_MEMORY:]
        # Expected tokens vary far less than accepted ones, and the power keeps their sums equal.
        gains = self._tokens(scores)[np.arange(len(scores)), verified] - times[verified]
        gains -= self._passes(scores)
        self.balance = min(self.balance + stats.rounds * float(gains.mean()), self._savings)

    def _passes(self, scores: Float[np.ndarray, "rounds drafts"]) -> Float[np.ndarray, " rounds"]:
        return np.asarray(self._pass_cost * (scores >= self._expanded).sum(axis=1), np.float32)

    def _tokens(self, scores: Float[np.ndarray, "rounds drafts"]) -> Float[np.ndarray, "rounds _"]:
        """The tokens that each round is expected to emit, by the number of drafts verified."""
        chances = np.exp(np.maximum(self.power * scores, -30))
        return np.concatenate([np.ones((len(scores), 1)), chances], axis=1).cumsum(axis=1)


def _best_speed(tokens: Float[np.ndarray, "rounds _"], times: Float[np.ndarray, " _"]) -> float:
    """The speed that these rounds reach if each is cut at prices that follow from that speed."""
    tokens, speed = tokens[:, : len(times)], 1.0
    for _ in range(3):
        counts = np.argmax(tokens - speed * times, axis=1)
        speed = float(tokens[np.arange(len(tokens)), counts].sum() / times[counts].sum())
    return speed
