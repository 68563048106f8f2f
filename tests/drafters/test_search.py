import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from specjax.core.tree import select_tree
from specjax.drafters import search
from tests.support import slow
from tests.support.core import best_tree

ANCHOR = jnp.array([3, 1])


@pytest.mark.parametrize(
    ("nodes", "width", "depth", "vocabulary"),
    [
        (1, None, 3, 5),
        (15, None, 6, 9),
        (40, None, 3, 3),
        (9, 1, 5, 7),
        (20, 3, 8, 7),
        (9, 50, 4, 7),
    ],
)
@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from([0.3, 1.0, 3.0]))
def test_the_tree_is_that_of_the_slow_search(nodes, width, depth, vocabulary, seed, spread):
    logits = spread * np.random.default_rng(seed).standard_normal((2, depth, vocabulary), "f4")
    tree = best_tree(ANCHOR, logits, nodes, width)
    assert tree.tokens[:, 0].tolist() == [3, 1]
    for row, scores in enumerate(logits):
        expected = slow.beam(scores, nodes, width) if width else slow.best_first(scores, nodes)
        assert sorted(slow.paths_of(tree, row)) == sorted(expected)


def test_a_parent_goes_before_a_child_that_ties_with_it():
    logits = jnp.broadcast_to(jnp.array([0.0, 200.0, -5.0]), (2, 6, 3))
    assert slow.paths_of(best_tree(ANCHOR, logits, 4, None)) == [(1,) * n for n in range(1, 5)]


def test_a_drafter_that_gives_nan_proposes_less():
    logits = jnp.zeros((2, 3, 2)).at[0].set(jnp.nan).at[1, 1].set(jnp.nan)
    tree = best_tree(ANCHOR, logits, 5, None)
    assert [sorted(slow.paths_of(tree, row)) for row in range(2)] == [[], [(0,), (1,)]]


@pytest.mark.parametrize("vocabulary", [5000, 5120])
def test_the_best_tokens_are_found_through_blocks(vocabulary):
    logits = np.random.default_rng(0).standard_normal((2, 3, vocabulary), "f4") - 9
    logits[0, 0, -6:] += 5  # all in the last block
    top, tokens = search.top_tokens(jnp.asarray(logits), 8)
    np.testing.assert_array_equal(tokens, np.argsort(-logits)[..., :8])
    np.testing.assert_array_equal(top, np.take_along_axis(logits, np.asarray(tokens), -1))


def every_path(depth, vocabulary):
    lengths = range(1, depth + 1)
    return [path for n in lengths for path in itertools.product(range(vocabulary), repeat=n)]


@pytest.mark.parametrize(("nodes", "width"), [(14, 14), (9, 2), (3, 1)])
def test_the_chained_tree_is_that_of_exhaustive_search(nodes, width):
    tokens = np.arange(24, dtype=np.int32).reshape(2, 4, 3) + 7
    build = jax.jit(
        lambda x: select_tree(
            ANCHOR, search.chained(jnp.asarray(tokens), x, width), nodes, -np.inf
        )[0]
    )

    @settings(max_examples=25)
    @given(st.integers(0, 2**32 - 1))
    def check(seed):
        noise = np.random.default_rng(seed).standard_normal((2, 4, 3, 3), "f4")
        tables = log_softmax(2 * noise, axis=-1)
        tree = build(tables)
        for row, table in enumerate(tables):
            scores = {p: table[range(len(p)), (0, *p[:-1]), p].sum() for p in every_path(4, 3)}
            best = slow.best_paths(scores, nodes, None if width == nodes else width)
            expected = {tuple(tokens[row, range(len(path)), path]) for path in best}
            assert set(slow.paths_of(tree, row)) == expected

    check()


@pytest.mark.parametrize(("nodes", "width"), [(12, 12), (4, 1)])
def test_the_mixture_tree_is_that_of_exhaustive_search(nodes, width):
    @jax.jit
    def build(logits, prior):
        modes = [search.independent(each, width) for each in logits]
        modes = [
            found._replace(scores=found.scores + p) for found, p in zip(modes, prior, strict=True)
        ]
        return select_tree(ANCHOR, search.merge(modes, width), nodes, -np.inf)[0]

    @settings(max_examples=25)
    @given(st.integers(0, 2**32 - 1), st.sampled_from([0.5, 3.0]))
    def check(seed, spread):
        random = np.random.default_rng(seed)
        logits, prior = spread * random.standard_normal((3, 2, 4, 3), "f4"), -random.random(3, "f4")
        tree, log_probs = build(logits, prior), log_softmax(logits, axis=-1)
        for row in range(2):
            scores = {
                path: (prior + log_probs[:, row, range(len(path)), path].sum(axis=1)).max()
                for path in every_path(4, 3)
            }
            paths = slow.paths_of(tree, row)
            if width == 1:
                assert [len(path) for path in paths] == [1, 2, 3, 4]
            else:
                assert sorted(paths) == sorted(slow.best_paths(scores, nodes))

    check()
