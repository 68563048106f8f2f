"""A test of whether tokens were drawn from given distributions, which may differ for every token.

It bets on several ways in which a sampler can be wrong. Each bet is a likelihood ratio, whose mean
is 1 if the sampler is right, and so is their average. By Markov's inequality, the average then
reaches `1 / rate` with a probability of at most `rate`, for any number of tokens.
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from specjax.parity.trace import log_softmax

FALSE_ALARM_RATE = 1e-6
_SHARPENINGS = np.array([-0.4, -0.2, -0.1, 0.1, 0.2, 0.5])
_REPEAT_BONUSES = np.array([-1.0, -0.3, 0.3, 1.0])
# Finer towards the tail, which is where filters cut.
_EDGES = np.array([0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99, 1])
_PRIOR_TOKENS = 32


class Evidence:
    """Bets on a wrong temperature, on repeats, and on uneven draws by rank and by token id."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._tilts = np.zeros(len(_SHARPENINGS) + len(_REPEAT_BONUSES))
        self._counts, self._unevenness = np.zeros((2, len(_EDGES) - 1)), np.zeros(2)

    def add(
        self, scores: Float[np.ndarray, " some"], is_repeat: Bool[np.ndarray, " some"], drawn: int
    ) -> None:
        """`scores` are the logits of the possible tokens, and `drawn` is an index into them."""
        logs = log_softmax(scores)
        chances = np.exp(logs)
        powers = [np.exp((1 + step) * logs).sum() for step in _SHARPENINGS]
        bonuses = 1 + np.expm1(_REPEAT_BONUSES) * chances[is_repeat].sum()
        gains = np.concatenate([_SHARPENINGS * logs[drawn], _REPEAT_BONUSES * is_repeat[drawn]])
        self._tilts += gains - np.log([*powers, *bonuses])

        # In any order of the tokens, a random point of the drawn one's stretch is uniform.
        by_rank = chances[logs > logs[drawn]].sum(), chances[logs == logs[drawn]].sum()
        by_id = chances[:drawn].sum(), chances[drawn]
        for order, (before, stretch) in enumerate((by_rank, by_id)):
            place = np.searchsorted(_EDGES[1:-1], before + stretch * self._random.random())
            counts, due = self._counts[order], _EDGES[place + 1] - _EDGES[place]
            forecast = (counts[place] + _PRIOR_TOKENS * due) / (counts.sum() + _PRIOR_TOKENS)
            self._unevenness[order] += math.log(forecast / due)
            counts[place] += 1

    @property
    def p_value(self) -> float:
        """An upper bound. A right sampler usually gets 1."""
        bets = np.concatenate([self._tilts, self._unevenness])
        return math.exp(min(0.0, math.log(len(bets)) - np.logaddexp.reduce(bets)))
