import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import core
from specjax.drafters import Lookup
from tests.support import slow
from tests.support.core import generate, padded, prefilled


@jax.jit
def _propose(drafter, state, length, anchor):
    return drafter.propose(state, None, core.Cache((), length), anchor)


def propose(drafter, text):
    state = np.ones((1, 64), np.int32)  # What lies past the text must not count.
    state[0, : len(text) - 1] = text[:-1]
    return slow.paths_of(_propose(drafter, state, np.array([len(text) - 1]), np.array(text[-1:])))


@pytest.mark.parametrize("arguments", [(1,), (7, 1), (15,), (15, 3, 0.1), (70,)])
@settings(max_examples=60)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=64))
def test_the_tree_holds_the_likeliest_paths_of_the_slow_trie(arguments, text):
    drafter = Lookup(*arguments)
    scores = slow.lookup_scores(text, drafter.width, drafter.depth)
    best = sorted(
        (score for score in scores.values() if score > drafter.search.floor), reverse=True
    )
    paths = propose(drafter, text)
    assert len(set(paths)) == len(paths)
    np.testing.assert_allclose([scores[path] for path in paths], best[: drafter.nodes], atol=1e-4)


def test_it_follows_the_longest_match_and_forks_between_equal_ones():
    assert propose(Lookup(3, 1), list(b"xabc12 bc34 abc"))[-1] == tuple(b"12 ")
    assert {bytes(path) for path in propose(Lookup(2), list(b"xab1 yab2 zab"))} == {b"1", b"2"}


def test_a_period_continues_past_the_end_of_the_text():
    assert propose(Lookup(6, 1), list(b"ababa"))[-1] == tuple(b"bababa")


def test_without_a_match_it_proposes_nothing():
    assert propose(Lookup(15), list(b"abc")) == []


def test_its_state_is_the_committed_text(plain):
    drafter, stop = Lookup(7), core.Stop.create(264, 30)
    sampler = core.Sampler.create(repetition_penalty=0.3)
    state = prefilled(plain.target, drafter, sampler, stop, *padded([list(b"abcde" * 4)]), 64)
    state = generate(plain.target, drafter, sampler, stop, state)
    assert state.round_count[0] < 29
    np.testing.assert_array_equal(state.draft, jnp.where(jnp.arange(64) < 49, state.tokens, 0))
