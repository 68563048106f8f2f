"""95% confidence intervals, by a seeded bootstrap over prompts.

The rounds of one answer depend on each other, so whole prompts are drawn.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Rounds = Sequence[Sequence[int]]
"""For each prompt, what each of its rounds emitted."""
Draws = Float[np.ndarray, " draws"]
"""A figure as it was measured, and then in each resample. NaN where it has no divisor."""

_RESAMPLES = 4000
_MOST_VALUES = 2**20  # in one batch of resamples


class Estimate(NamedTuple):
    """There is no value without a round, and no interval without two prompts that have one."""

    value: float | None
    interval: tuple[float, float] | None


def tokens_per_round(rounds: Rounds) -> Estimate:
    """The total of tokens divided by the total of rounds."""
    return share([(sum(each), len(each)) for each in rounds])


def gain(rounds: Rounds, baseline: Rounds) -> Estimate:
    """The relative gain in tokens per round over the baseline, by a paired bootstrap."""
    if len(rounds) != len(baseline):
        raise ValueError("A paired comparison needs the same prompts on both sides.")
    ours, theirs = (_ratios([(sum(r), len(r)) for r in side]) for side in (rounds, baseline))
    return estimate(ours / theirs - 1, sum(len(each) > 0 for each in rounds))


def share(counts: Sequence[tuple[int, int]]) -> Estimate:
    """The sum of the parts divided by the sum of the wholes, from pairs of part and whole."""
    return estimate(_ratios(counts), sum(whole > 0 for _, whole in counts))


def proportion(count: int, trials: int) -> Estimate:
    """Uses Wilson's interval, since a bootstrap claims certainty whenever all trials agree."""
    from scipy import stats  # The import takes a second, which other commands should not pay.

    if not trials:
        return Estimate(None, None)
    low, high = stats.binomtest(count, trials).proportion_ci(method="wilson")
    return Estimate(count / trials, (float(low), float(high)))


def resampled_sums(
    totals: Float[np.ndarray, "prompts columns"], seed: int = 0
) -> Float[np.ndarray, "columns draws"]:
    """Each column's measured sum, then its sum in each resample. Columns draw the same prompts."""
    from scipy import stats

    measured = totals.sum(0)[:, None]
    if len(totals) < 2:
        return np.repeat(measured, 1 + _RESAMPLES, axis=1)
    found = stats.bootstrap(
        (totals,),
        np.sum,
        n_resamples=_RESAMPLES,
        batch=max(_MOST_VALUES // totals.size, 1),
        method="percentile",
        rng=np.random.default_rng(seed),
    )
    return np.hstack([measured, found.bootstrap_distribution])


def ratio(top: Draws, bottom: Draws) -> Draws:
    return top / np.where(bottom > 0, bottom, np.nan)


def estimate(draws: Draws, prompts: int) -> Estimate:
    """The value and percentile interval. `prompts` counts the prompts that contribute."""
    if np.isnan(draws[0]):
        return Estimate(None, None)
    if prompts < 2:
        return Estimate(float(draws[0]), None)
    low, high = np.nanquantile(draws[1:], [0.025, 0.975]).tolist()
    return Estimate(float(draws[0]), (low, high))


def _ratios(pairs: Sequence[tuple[int, int]]) -> Draws:
    return ratio(*resampled_sums(np.array(pairs, float).reshape(-1, 2)))
