"""The GPU top-k and top-p kernel, interpreted, against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import score_cutoff
from pallas_kernels.sampling import reference
from tests.kernels.gpu_cases import watch_memory

kernel = functools.partial(score_cutoff, implementation="interpret")
actual_cutoff, expected_cutoff = jax.jit(kernel), jax.jit(reference.score_cutoff)
FILTERS = [(0, 1), (1, 1), (20, 1), (3000, 1), (10**6, 1), (0, 0), (0, 0.3), (0, 0.95), (40, 0.8)]


def operands(scores, filters):
    top_k, top_p = zip(*filters, strict=True)
    scores = np.broadcast_to(np.asarray(scores, np.float32), (len(filters), len(scores)))
    return jnp.asarray(scores), jnp.array(top_k, jnp.int32), jnp.array(top_p, jnp.float32)


def check(scores, filters=FILTERS):
    scores, top_k, top_p = operands(scores, filters)
    actual = np.asarray(actual_cutoff(scores, top_k, top_p))
    # Sums in another order may move the cutoff as far as a tiny change of p does.
    highest, lowest = (
        np.asarray(expected_cutoff(scores, top_k, jnp.where(top_p < 1, top_p + shift, top_p)))
        for shift in (-1e-5, 1e-5)
    )
    assert ((lowest <= actual) & (actual <= highest)).all(), (lowest, actual, highest)
    assert np.isin(actual, [*np.asarray(scores[0]), -np.inf]).all()


@pytest.mark.parametrize("vocabulary", [1, 50, 4096, 20011])
def test_vocabulary_sizes(vocabulary):
    check(np.random.default_rng(0).standard_normal(vocabulary) * 3)


def test_best_scores_that_share_a_lane():
    scores = np.random.default_rng(1).standard_normal(20011)
    scores[7::4096] += 12
    check(scores, [(k, 1) for k in range(1, 7)] + [(0, 0.9), (4, 0.99), (5, 0.7)])


@pytest.mark.parametrize(
    "values",
    [[0.0, -0.0], [2.5], [1.0, -np.inf, -np.inf], [3e38, -3e38, 1e-30, -1e-30], [-80.0, -81.0]],
)
def test_ties_and_extreme_scores(values):
    check(np.resize(values, 50))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    filters=st.lists(
        st.tuples(st.integers(0, 300), st.just(1.0) | st.floats(0, 0.999)), min_size=9, max_size=9
    ),
    spread=st.sampled_from([0.01, 1, 5, 100]),
    decimals=st.sampled_from([0, 1, 6]),
    banned=st.sampled_from([0, 0.5, 0.995]),
    seed=st.integers(0, 2**16),
)
def test_random_rows(filters, spread, decimals, banned, seed):
    random = np.random.default_rng(seed)
    scores = (random.standard_normal(20011) * spread).round(decimals)
    scores[random.random(20011) < banned] = -np.inf
    check(scores, filters)


def test_rows_are_read_in_bounds_and_no_more_than_their_filters_need():
    scores = np.random.default_rng(2).standard_normal(9001) * 4
    arguments = operands(scores, [(0, 1), (20, 1), (20, 0.9), (8000, 1)])
    with watch_memory() as accesses:
        kernel(*arguments)
    assert accesses.out_of_bounds() == []
    assert (accesses.times_stored((4,)) == 1).all()
    passes = np.bincount(np.concatenate(accesses.loads[4, 9001])[:, 0]) / 9001
    assert list(passes[:3]) == [0, 1, 2]
    assert 2 < passes[3] <= 18
