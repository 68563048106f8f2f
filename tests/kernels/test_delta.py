"""The delta rule in XLA and on a CPU against its definition, token by token in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import DeltaRule, delta_commit, delta_verify
from pallas_kernels.cpu.build import VARIANTS, supported_variants
from pallas_kernels.delta import snapshots
from tests.kernels.delta_cases import (
    assert_a_refused_node_leaves_no_trace,
    assert_rounds_alternate,
    errors,
    random_trees,
    with_parallel_keys,
)

NATIVE = supported_variants()[0]
# Several full tiles and a ragged one. Tests share this shape, and so their compilations.
WIDE, ROWS = 70, 2
RULES = {
    "scalar": DeltaRule(1, 2, 16, 48),
    "per_channel": DeltaRule(2, 2, 48, 16, per_channel=True, gate="sigmoid"),
    "floored": DeltaRule(1, 1, 16, 112, taps=3, per_channel=True, decay_floor=-5.0, gate="sigmoid"),
    "odd": DeltaRule(2, 4, 72, 5, taps=2, decay_floor=-2.0, eps=0.01),
}
decays = pytest.mark.parametrize("rule", ["scalar", "per_channel"])
paths = pytest.mark.parametrize("implementation", ["xla", NATIVE])


@functools.cache
def treewy(rule, implementation):
    verify = functools.partial(
        delta_verify, rule=rule, dtype="float32", implementation=implementation
    )
    return jax.jit(verify), jax.jit(functools.partial(delta_commit, implementation=implementation))


def forest(rule, nodes, reach, sizes=None, seed=0):
    return random_trees(RULES[rule], nodes, reach, sizes, seed)


def assert_follows_the_recurrence(case, ends, implementation, limit=5e-6):
    assert max(errors(case, ends, *treewy(case.rule, implementation))) < limit


@st.composite
def trees(draw, nodes):
    """For each row, how far back a parent may be, the tree's size, and the node to commit."""
    reach = [draw(st.sampled_from([1, 2, 6, nodes])) for _ in range(ROWS)]
    sizes = [draw(st.just(nodes) | st.integers(0, nodes)) for _ in range(ROWS)]
    return reach, sizes, [draw(st.just(x - 1) | st.integers(-1, x - 1)) for x in sizes]


@paths
@decays
@settings(max_examples=12)
@given(tree=trees(WIDE), seed=st.integers(0, 2**32 - 1))
def test_random_trees(rule, implementation, tree, seed):
    reach, sizes, ends = tree
    assert_follows_the_recurrence(forest(rule, WIDE, reach, sizes, seed), ends, implementation)


@pytest.mark.parametrize(
    ("rule", "nodes", "implementation"),
    [
        *(("floored", 1, name) for name in ("xla", NATIVE)),
        ("odd", 1, "xla"),
        ("odd", 5, NATIVE),  # which leaves such sizes to XLA
        *(("floored", 9, name) for name in VARIANTS),
    ],
)
def test_small_trees(rule, nodes, implementation):
    case = forest(rule, nodes, [1, 3, 3], [nodes, nodes, 0])
    for node in range(-1, nodes):
        assert_follows_the_recurrence(case, [node, nodes - 2 - node, -1], implementation)


@paths
@decays
def test_a_chain_of_nearly_parallel_keys(rule, implementation):
    case = with_parallel_keys(forest(rule, WIDE, [1, 1], [64, WIDE]))
    assert_follows_the_recurrence(case, [63, WIDE - 1], implementation, limit=3e-5)


@paths
@decays
@pytest.mark.parametrize("strength", [25, 1e4])
def test_strong_decay_above_weak_decay(rule, implementation, strength):
    """Sums from the root grow large, and the small gaps between them must keep their digits."""
    case = forest(rule, WIDE, [1, 4])
    case.part(4)[:, :50] += strength
    assert_follows_the_recurrence(case, [WIDE - 1] * ROWS, implementation)


@pytest.mark.parametrize("implementation", ["xla", NATIVE])
def test_the_largest_and_deepest_tree(implementation):
    assert_follows_the_recurrence(forest("scalar", 1025, [2]), [1024], implementation)


def test_bfloat16_inputs_are_widened_and_nothing_else_is_rounded():
    case = forest("scalar", WIDE, [1, 6])
    case = case._replace(projected=case.projected.astype(jnp.bfloat16).astype(np.float32))
    verify, commit = treewy(case.rule, NATIVE)

    def narrow(projected, *rest):
        return verify(projected.astype(jnp.bfloat16), *rest)

    assert max(errors(case, [WIDE - 1, 40], narrow, commit)) < 5e-6


@pytest.mark.parametrize("variant", VARIANTS)
@decays
def test_cpu_kernels_give_plain_decoding_to_the_bit(rule, variant):
    case = forest(rule, WIDE, [3, 3])
    verify, commit = treewy(case.rule, variant)
    path, count = case.path_to([WIDE - 1, -1])
    outputs, pending = verify(*case.operands())
    committed = commit(case.state, pending, path, count)

    state = case.state
    for node in np.asarray(path)[0, : count[0]]:
        single = case._replace(
            projected=case.projected[:, [node]],
            parents=case.parents[:, :1],
            size=np.array([1, 0], np.int32),
            state=state,
        )
        output, pending = verify(*single.operands())
        np.testing.assert_array_equal(output[0, 0], outputs[0, node])
        state = commit(state, pending, *single.path_to([0, -1]))
    assert count[0] > 16
    jax.tree.map(np.testing.assert_array_equal, state, committed)


@pytest.mark.parametrize("implementation", ["xla", NATIVE])
def test_the_snapshot_method(implementation):
    case = forest("floored", 9, [1, 3, 3], [9, 7, 0])
    verify = functools.partial(snapshots.verify, rule=case.rule, implementation=implementation)
    commit = functools.partial(snapshots.commit, implementation=implementation)
    for ends in ([8, 6, -1], [0, -1, -1]):
        assert max(errors(case, ends, verify, commit)) < 5e-6


def test_trees_and_deferred_nodes_alternate_on_one_state():
    assert_rounds_alternate(RULES["odd"], *treewy(RULES["odd"], "xla"))


def test_a_refused_node_leaves_no_trace_in_a_state_that_defers():
    """The CPU kernels leave such a state to XLA."""
    assert_a_refused_node_leaves_no_trace(RULES["floored"], *treewy(RULES["floored"], NATIVE))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"heads": 3}, "3 heads cannot share 2 key heads"),
        ({"key_size": 0}, "must be positive"),
        ({"taps": 1}, "at least 2 taps"),
        ({"decay_floor": 5.0}, "must be negative"),
    ],
)
def test_impossible_rules_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        DeltaRule(**{"key_heads": 2, "heads": 4, "key_size": 16, "value_size": 16} | fields)


def test_arrays_that_disagree_with_the_rule_are_refused():
    case = forest("scalar", 3, [1])
    projected, weights, state, visibility = case.operands()
    verify = treewy(case.rule, "xla")[0]
    with pytest.raises(ValueError, match="Projected rows have 227 columns"):
        verify(projected[..., 1:], weights, state, visibility)
    with pytest.raises(ValueError, match="`convolution` as float32 \\(4, 128\\)"):
        verify(projected, weights._replace(convolution=weights.convolution.T), state, visibility)
    with pytest.raises(ValueError, match=r"`recent` .* not bfloat16"):
        verify(
            projected, weights, state._replace(recent=state.recent.astype("bfloat16")), visibility
        )
    narrow = jax.tree.map(lambda x: x[:, :1], case.deferring().state.deferred)
    with pytest.raises(ValueError, match=r"`keys` as float32 \(1, 2, 16\)"):
        verify(projected, weights, state._replace(deferred=narrow), visibility)
