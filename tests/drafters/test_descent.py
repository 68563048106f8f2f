"""The search of token-by-token drafters, on a model that is a table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from specjax.core.tree import pick, select_tree
from specjax.drafters.search import Search
from specjax.drafters.stepwise.descent import Offer, Shape, descend, passes_of
from tests.support import slow

STATES, TOKENS, DEPTH = 97, 9, 5
CASES = [
    (Shape(DEPTH, 1, 1), Search(5)),
    (Shape(DEPTH, 8, 3), Search(12)),
    (Shape(DEPTH, 8, 3), Search(12, min_probability=0.02, confidence=0.3)),
]
calls = []


@functools.partial(jax.jit, static_argnums=(2, 3))
def search_table(table, anchor, shape, search):
    """A row's state is a hash of its path, so a wrong parent shows. Anchor 0 is idle."""

    def expand(states, beam):
        jax.debug.callback(lambda size: calls.append(np.array(size)), beam.size, ordered=True)
        states = (pick(states, beam.parents) * 31 + beam.tokens) % STATES
        return states, Offer(jnp.arange(TOKENS)[None, None], table[states])

    states = jnp.zeros((len(anchor), shape.beam), int)
    found = descend(expand, states, anchor, anchor > 0, shape, search)
    return select_tree(anchor, found, search.nodes, search.floor)[0], passes_of(found)


def run(table, anchors, shape, search):
    calls.clear()
    found = search_table(jnp.asarray(table, jnp.float32), jnp.array(anchors), shape, search)
    jax.effects_barrier()
    return found


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.sampled_from([0.5, 2, 4]), st.sampled_from(CASES))
def test_the_tree_is_that_of_a_search_that_never_skips(seed, sharpness, case):
    (shape, search), anchors = case, [2, 7]
    table = sharpness * np.random.default_rng(seed).standard_normal((STATES, TOKENS))
    tree, passes = run(table, anchors, shape, search)
    for row, anchor in enumerate(anchors):

        def after(path, anchor=anchor):
            state = functools.reduce(lambda state, x: (state * 31 + x) % STATES, path, anchor)
            return log_softmax(table[state])

        expected = slow.descent(after, DEPTH, search.nodes, *shape[1:], search.confidence)
        wanted = {path for path, score in expected.items() if score > search.floor}
        assert set(slow.paths_of(tree, row)) == wanted
        assert passes[row] == sum(size[row] > 0 for size in calls)
    assert len(calls) == max(passes)


def test_passes_that_cannot_help_are_not_run():
    flat = np.random.default_rng(0).standard_normal((STATES, TOKENS)) / 10
    counts = []
    for table, case in ((400 * flat, CASES[2]), (flat, CASES[1]), (flat, CASES[2])):
        run(table, [2, 7], *case)
        counts.append(len(calls))
    assert counts == [DEPTH, 3, 1]


def test_an_idle_row_does_not_keep_the_passes_going():
    table = np.random.default_rng(0).standard_normal((STATES, TOKENS)) / 10
    table[::2] *= 4000
    _, passes = run(table, [0, 7], *CASES[2])
    assert passes.tolist() == [0, 1] and [size.tolist() for size in calls] == [[0, 1]]


def test_logits_that_are_not_numbers_give_no_nodes():
    tree, _ = run(np.full((STATES, TOKENS), np.nan), [2, 7], *CASES[1])
    assert tree.size.tolist() == [1, 1] and len(calls) == 1
