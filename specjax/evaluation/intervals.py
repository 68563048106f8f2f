"""95% confidence intervals, by a seeded bootstrap over prompts.

The rounds of one answer depend on each other, so whole prompts are drawn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Rounds = Sequence[Sequence[int]]
"""For each prompt, what each of its rounds emitted."""
Draws = Float[np.ndarray, " draws"]
"""A figure as it was measured, and then in each resample. NaN where it has no divisor."""

_RESAMPLES = 4000
_BLOCK = 100  # resamples in memory at once
_NORMAL_QUANTILE = 1.959964


class Estimate(NamedTuple):
    """There is no value without a round, and no interval without two prompts that have one."""

    value: float | None
    interval: tuple[float, float] | None


def tokens_per_round(rounds: Rounds) -> Estimate:
    """All tokens over all rounds."""
    return estimate(_pooled(rounds), sum(len(each) > 0 for each in rounds))


def gain(rounds: Rounds, baseline: Rounds) -> Estimate:
    """The share by which tokens per round exceed the baseline's, drawing prompts for both alike."""
    if len(rounds) != len(baseline):
        raise ValueError("A paired comparison needs the same prompts on both sides.")
    return estimate(_pooled(rounds) / _pooled(baseline) - 1, sum(len(each) > 0 for each in rounds))


def share(counts: Sequence[tuple[int, int]]) -> Estimate:
    """All the first numbers over all the second."""
    return estimate(_ratios(counts), sum(whole > 0 for _, whole in counts))


def proportion(count: int, trials: int) -> Estimate:
    """With Wilson's interval. A bootstrap would claim certainty whenever all trials agree."""
    if not trials:
        return Estimate(None, None)
    square = _NORMAL_QUANTILE**2
    margin = _NORMAL_QUANTILE * math.sqrt(count * (trials - count) / trials + square / 4)
    low, high = ((count + square / 2 + side * margin) / (trials + square) for side in (-1, 1))
    return Estimate(count / trials, (low if count else 0.0, high if count < trials else 1.0))


def resampled_sums(
    totals: Float[np.ndarray, "prompts columns"], seed: int = 0
) -> Float[np.ndarray, "columns draws"]:
    """Each column's sum as it is, and then in each resample. All columns draw the same prompts."""
    random, count = np.random.default_rng(seed), len(totals)
    sums = [totals.sum(0)]
    for _ in range(_RESAMPLES // _BLOCK):
        picks = random.integers(count or 1, size=(_BLOCK, count))
        picks += count * np.arange(_BLOCK)[:, None]
        times = np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)
        sums.append(np.einsum("dp,pc->dc", times.astype(float), totals))
    return np.vstack(sums).T


def ratio(top: Draws, bottom: Draws) -> Draws:
    return top / np.where(bottom > 0, bottom, np.nan)


def estimate(draws: Draws, prompts: int) -> Estimate:
    """`prompts` counts those that have a say in the figure."""
    if np.isnan(draws[0]):
        return Estimate(None, None)
    if prompts < 2:
        return Estimate(float(draws[0]), None)
    low, high = np.nanquantile(draws[1:], [0.025, 0.975]).tolist()
    return Estimate(float(draws[0]), (low, high))


def _pooled(rounds: Rounds) -> Draws:
    return _ratios([(sum(each), len(each)) for each in rounds])


def _ratios(pairs: Sequence[tuple[int, int]]) -> Draws:
    return ratio(*resampled_sums(np.array(pairs, float).reshape(-1, 2)))
