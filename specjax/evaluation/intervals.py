"""95% confidence intervals for tokens per round, by a seeded bootstrap over prompts.

The rounds of one answer depend on each other, so whole prompts are drawn.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Rounds = Sequence[Sequence[int]]
"""For each prompt, what each of its rounds emitted."""

_RESAMPLES = 4000
_BLOCK = 100  # resamples in memory at once


class Estimate(NamedTuple):
    """There is no value without a round, and no interval without two prompts that have one."""

    value: float | None
    interval: tuple[float, float] | None


def tokens_per_round(rounds: Rounds) -> Estimate:
    """All tokens over all rounds."""
    return _estimate(_pooled(rounds), rounds)


def gain(rounds: Rounds, baseline: Rounds) -> Estimate:
    """The share by which tokens per round exceed the baseline's, drawing prompts for both alike."""
    if len(rounds) != len(baseline):
        raise ValueError("A paired comparison needs the same prompts on both sides.")
    return _estimate(_pooled(rounds) / _pooled(baseline) - 1, rounds)


def share(counts: Sequence[tuple[int, int]]) -> Estimate:
    """All the first numbers over all the second."""
    return _estimate(_ratios(counts), [range(whole) for _, whole in counts])


def _pooled(rounds: Rounds) -> Float[np.ndarray, " draws"]:
    return _ratios([(sum(each), len(each)) for each in rounds])


def _ratios(pairs: Sequence[tuple[int, int]]) -> Float[np.ndarray, " draws"]:
    """The ratio of the sums as they are, and then for each resample; NaN without a divisor."""
    totals = np.array(pairs, float).reshape(-1, 2)
    random, count = np.random.default_rng(0), len(totals)
    picks = (random.integers(count or 1, size=(_BLOCK, count)) for _ in range(_RESAMPLES // _BLOCK))
    tokens, passes = np.vstack([totals.sum(0), *(totals[each].sum(1) for each in picks)]).T
    return tokens / np.where(passes > 0, passes, np.nan)


def _estimate(draws: Float[np.ndarray, " draws"], rounds: Rounds) -> Estimate:
    if np.isnan(draws[0]):
        return Estimate(None, None)
    if sum(len(each) > 0 for each in rounds) < 2:
        return Estimate(float(draws[0]), None)
    low, high = np.nanquantile(draws[1:], [0.025, 0.975]).tolist()
    return Estimate(float(draws[0]), (low, high))
