"""The delta rule's GPU kernels against its definition, token by token in float64."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels import DeltaRule, delta_commit, delta_verify
from pallas_kernels.delta import snapshots
from pallas_kernels.delta.gpu.commit import commit
from pallas_kernels.delta.gpu.snapshots import snapshots as snapshot_kernels
from pallas_kernels.delta.gpu.step import step
from pallas_kernels.delta.gpu.verify import verify
from tests.kernels.delta_cases import (
    assert_a_refused_node_leaves_no_trace,
    assert_rounds_alternate,
    errors,
    random_trees,
    with_parallel_keys,
)
from tests.kernels.gpu.interpreter import interpret

# Two full tiles and a ragged one. Tests share this shape, and so their compilations.
WIDE = 37
SCALAR = DeltaRule(1, 2, 128, 128)
PER_CHANNEL = DeltaRule(2, 2, 128, 128, taps=3, per_channel=True, gate="sigmoid")
FLOORED = DeltaRule(2, 4, 128, 128, taps=2, per_channel=True, decay_floor=-5.0, eps=0.01)
decays = pytest.mark.parametrize("rule", [SCALAR, PER_CHANNEL], ids=["scalar", "per_channel"])


def kernels(rule, dtype="float32"):
    def verifying(projected, weights, state, visibility):
        operation = step if projected.shape[1] == 1 and state.deferred else verify
        return interpret(operation, projected, weights, state, visibility, rule=rule, dtype=dtype)

    return verifying, functools.partial(interpret, commit)


def largest(case, ends):
    return max(errors(case, ends, *kernels(case.rule)))


@decays
@pytest.mark.parametrize(("reach", "size", "end"), [(WIDE, WIDE, 35), (3, 17, 16), (2, 0, -1)])
@pytest.mark.cases(2)
def test_random_trees(rule, reach, size, end):
    assert largest(random_trees(rule, WIDE, [reach], [size]).deferring(), [end]) < 5e-6


@decays
@pytest.mark.cases(1)
def test_a_chain_of_nearly_parallel_keys(rule):
    case = with_parallel_keys(random_trees(rule, WIDE, [1]).deferring())
    assert largest(case, [WIDE - 1]) < 3e-5


@decays
@pytest.mark.cases(1)
def test_strong_decay_above_weak_decay(rule):
    """Sums from the root grow large, and the small gaps between them must keep their digits."""
    case = random_trees(rule, WIDE, [2]).deferring()
    case.part(4)[:, :10] += 1e4
    case.part(4)[:, 10:20] += 25
    assert largest(case, [WIDE - 1]) < 5e-6


def test_a_weak_decay_keeps_its_digits():
    """A head that remembers for thousands of tokens would add up their errors."""
    case = random_trees(PER_CHANNEL, 1, [1, 1]).deferring()
    case.part(4)[:] = np.linspace(-15, 3, case.rule.parts[4])
    found = kernels(case.rule)[0](*case.operands())[1]
    wanted = step.twin(*case.operands(), rule=case.rule)[1]
    np.testing.assert_allclose(found.log_decay, wanted.log_decay, rtol=1e-5)


def test_a_bfloat16_model_rounds_its_outputs_and_keeps_16_bits_of_its_state():
    case = with_parallel_keys(random_trees(SCALAR, WIDE, [1]).deferring())
    outputs, state = errors(case, [WIDE - 1], *kernels(case.rule, "bfloat16"))
    assert outputs < 2**-8 and state < 1e-4


@decays
def test_one_node(rule):
    assert largest(random_trees(rule, 1, [1, 1], [0, 1]).deferring(), [-1, 0]) < 5e-6


def test_trees_and_deferred_nodes_alternate_on_one_state():
    assert_rounds_alternate(SCALAR, *kernels(SCALAR))


def test_a_refused_node_leaves_no_trace():
    assert_a_refused_node_leaves_no_trace(SCALAR, *kernels(SCALAR))


@pytest.mark.parametrize("rule", [FLOORED, DeltaRule(1, 2, 16, 48)], ids=["kernel", "xla"])
def test_the_public_functions_take_a_state_that_cannot_defer(rule):
    verifying = functools.partial(delta_verify, rule=rule, dtype="f4", implementation="interpret")
    committing = functools.partial(delta_commit, implementation="interpret")
    assert max(errors(random_trees(rule, 1, [1, 1]), [0, -1], verifying, committing)) < 5e-6


def test_the_snapshot_method():
    case = random_trees(SCALAR, 6, [3, 1], [6, 2])
    verifying = functools.partial(interpret, snapshot_kernels, choice=1, rule=case.rule)
    assert max(errors(case, [5, -1], verifying, snapshots.commit)) < 5e-6


def assert_agrees_on_its_example(operation, arguments, **settings):
    shapes = jax.eval_shape(lambda: arguments)
    example = jax.jit(lambda key: operation.example(key, *shapes, **settings))(jax.random.key(0))
    found, wanted = interpret(operation, *example, **settings), operation.twin(*example, **settings)
    assert jax.eval_shape(lambda: found) == jax.eval_shape(lambda: wanted)
    limit = operation.tolerance(*shapes, **settings)
    assert operation.error(found, wanted, *example, **settings) < limit
    for wrong in (1.1, np.nan):
        spoilt = jax.tree.map(lambda x, wrong=wrong: x * wrong, found)
        assert not operation.error(spoilt, wanted, *example, **settings) < limit
    return found


@pytest.mark.parametrize(("operation", "nodes"), [(step, 1), (verify, 5)], ids=["step", "tree"])
def test_the_examples_suit_the_kernels(operation, nodes):
    case = random_trees(SCALAR, nodes, [1, 1]).deferring()
    settings = {"rule": case.rule, "dtype": "float32"}
    _, pending = assert_agrees_on_its_example(operation, case.operands(), **settings)
    assert_agrees_on_its_example(commit, (case.state, pending, *case.path_to([0, 0])))
