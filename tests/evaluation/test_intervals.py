import numpy as np
import pytest

from specjax.evaluation.intervals import gain, tokens_per_round


def test_the_interval_is_that_of_a_ratio_of_sums():
    random = np.random.default_rng(1)
    rounds = [[random.integers(1, 7)] * random.integers(1, 30) for _ in range(300)]
    tokens, passes = np.array([(sum(each), len(each)) for each in rounds]).T
    ratio = tokens.sum() / passes.sum()
    margin = 1.96 * np.linalg.norm(tokens - ratio * passes) / passes.sum()  # the delta method
    value, interval = tokens_per_round(rounds)
    assert value == ratio
    assert interval == pytest.approx((ratio - margin, ratio + margin), abs=0.08 * margin)
    assert tokens_per_round(rounds).interval == interval


def test_a_gain_is_paired():
    """Prompts differ widely, and each gains the same."""
    faster, baseline = ([[size * k] * (6 // k) for size in (1, 9, 3, 5)] for k in (3, 2))
    value, interval = gain(faster, baseline)
    assert (value, *interval) == pytest.approx((0.5, 0.5, 0.5))


def test_too_few_rounds_give_no_figure():
    assert tokens_per_round([[], []]) == (None, None)
    assert tokens_per_round([[], [1, 2]]) == (1.5, None)
    assert tokens_per_round([[], [1], [3]]) == (2, (1, 3))
