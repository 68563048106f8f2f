"""The CPU kernels' beam and merge against their twins in JAX."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import Backend, Norm
from pallas_kernels.cpu.build import VARIANTS
from specjax.checkpoints.weights import GivenWeights
from specjax.drafters import search, union
from specjax.drafters.block.selector import Codebook, Selector
from specjax.drafters.noise import Noise
from specjax.layers.basic import Linear
from specjax.targets import Decoder
from tests.drafters.test_union import scored_paths

pytestmark = pytest.mark.parametrize("variant", VARIANTS)
seeds = st.integers(0, 2**32 - 1)
BATCH, DEPTH, HIDDEN, RANK, COLUMNS = 2, 3, 8, 19, 70


def assert_same_paths(actual, expected):
    for row in range(BATCH):
        ours, theirs = (scored_paths([part[row:] for part in x]) for x in (actual, expected))
        assert ours == pytest.approx(theirs, abs=1e-4)


@functools.partial(jax.jit, static_argnames=("variant", "count", "width"))
def beams(tensors, hidden, logits, noise, variant, count, width):
    weights = GivenWeights(Backend("float32", "xla"), tensors)
    factors = (Codebook(weights, name, COLUMNS, RANK) for name in ("phi", "psi"))
    selector = Selector(Linear(weights, {"p": RANK}, HIDDEN), *factors, tuple(tensors["scales"]))
    target = mock.Mock(Decoder, precision=Backend("float32", variant))
    selector.tabulate(target, jnp.arange(COLUMNS), training=False)
    given = target, jnp.array([5, 60]), hidden, Norm(jnp.ones(HIDDEN), 1e-6), logits, count, noise
    columns, table = selector.transitions(*given)
    return selector.beam(*given, width, -0.25), search.chained(columns, table - 0.25, width)


def beam_inputs(seed):
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype="f4")
    tensors = {name: 0.3 * normal((COLUMNS, RANK)) for name in ("phi", "psi")}
    tensors |= {"p.weight": 0.5 * normal((RANK, HIDDEN)), "scales": 0.3 * normal((2, DEPTH))}
    noise = Noise(np.float32([[[1]], [[0.6]]]), normal((BATCH, DEPTH, COLUMNS)))
    return tensors, normal((BATCH, DEPTH, HIDDEN)), 2 * normal((BATCH, DEPTH, COLUMNS)), noise


@pytest.mark.parametrize(("count", "width"), [(3, 12), (21, 5), (100, 1)])
@settings(max_examples=10)
@given(seeds)
def test_the_beam(variant, count, width, seed):
    assert_same_paths(*beams(*beam_inputs(seed), variant, count, width))


def test_a_beam_over_scores_that_are_not_numbers_is_empty_from_there_on(variant):
    tensors, hidden, logits, noise = beam_inputs(0)
    hidden[0, 1], logits[1, 2] = np.nan, np.nan
    found, _ = beams(tensors, hidden, logits, noise, variant, 21, 5)
    assert np.isfinite(found.scores).sum(axis=2).tolist() == [[5, 0, 0], [5, 5, 0]]
    assert not np.isnan(found.scores).any()


@functools.partial(jax.jit, static_argnames=("variant", "width"))
def merges(logits, variant, width):
    sources = [search.independent(x, own) for x, own in zip(logits, (7, 2, 4), strict=True)]
    return [union.pool(sources, width, implementation) for implementation in (variant, "xla")]


@pytest.mark.parametrize("width", [3, 20])
@settings(max_examples=25)
@given(seeds)
def test_the_merge(variant, width, seed):
    random = np.random.default_rng(seed)
    logits = [2 * random.standard_normal((BATCH, depth, 3), "f4") for depth in (2, 5, 4)]
    assert_same_paths(*merges(logits, variant, width))
