"""The delta rule's kernels compile for each card, fit it, and commit in place.

The interpreted checks that are too slow for the default suite are here as well.
"""

import functools
import importlib

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import DeltaRule, DeltaWeights, Visibility, delta_commit, delta_verify
from pallas_kernels.delta import snapshots
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for
from tests.kernels.delta_cases import assert_gpu_kernels_stay_in_bounds, errors, random_case

MOST_SPILLED_BYTES = 256
Shape = jax.ShapeDtypeStruct

QWEN = DeltaRule(16, 32, 128, 128)
LING = DeltaRule(32, 32, 128, 128, per_channel=True, decay_floor=-5.0, gate="sigmoid")
CASES = {
    "one_node": (QWEN, 1, "bfloat16"),
    "small_tree": (QWEN, 4, "bfloat16"),
    "tree": (QWEN, 65, "bfloat16"),
    "largest_tree": (QWEN, 1025, "bfloat16"),
    "float32": (QWEN, 64, "float32"),
    "odd_sizes": (DeltaRule(1, 3, 24, 40, taps=3), 7, "float32"),
    "per_channel_one_node": (LING, 1, "bfloat16"),
    "per_channel_tree": (LING, 64, "bfloat16"),
}


def operands(rule, nodes, batch=2):
    def floats(*shape):
        return Shape(shape, jnp.float32)

    weights = DeltaWeights(
        floats(rule.taps, rule.channels),
        floats(rule.heads),
        floats(rule.heads, rule.decays),
        floats(rule.value_size),
    )
    per_node, per_row = Shape((batch, nodes), jnp.int32), Shape((batch,), jnp.int32)
    visibility = Visibility(Shape((batch, nodes, nodes), bool), per_node, per_row, per_row)
    state = jax.eval_shape(lambda: rule.empty_state(batch))
    return floats(batch, nodes, sum(rule.parts)), weights, state, visibility, per_node, per_row


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("case", CASES)
def test_verify_and_commit(case, card, report):
    rule, nodes, dtype = CASES[case]

    @functools.partial(jax.jit, donate_argnums=2)
    def call(projected, weights, state, visibility, path, count):
        mixed, pending = delta_verify(
            projected, weights, state, visibility, rule=rule, dtype=dtype, implementation="pallas"
        )
        state = delta_commit(state, pending, path, count, implementation="pallas")
        return mixed.astype(dtype), state

    arguments = operands(rule, nodes)
    program = compile_for(CARDS[card], call, *arguments)
    used = {name: program.resources(name) for name in program.ptx if name.startswith("delta_")}
    report({name: tuple(figures) for name, figures in used.items()})
    assert len(used) == (2 if nodes <= 16 else 4)
    for figures in used.values():
        assert figures.shared_bytes <= CARDS[card].shared_kib << 10
        assert figures.spilled_bytes <= MOST_SPILLED_BYTES
    # The others prepare the tree, once for all the layers of a pass.
    assert program.launches() <= len(used) + (0 if nodes == 1 else 4)
    assert program.aliased_bytes == sum(4 * x.size for x in arguments[2])
    assert " copy(" not in program.hlo
    assert host_waits(program) == []
    assert tf32_products(program) == []


@pytest.mark.parametrize("rule", [QWEN, LING], ids=["scalar", "per_channel"])
def test_the_baseline_compiles_without_spills(rule):
    call = jax.jit(functools.partial(snapshots.verify, rule=rule, implementation="pallas"))
    program = compile_for(CARDS["h100"], call, *operands(rule, 64)[:4])
    assert program.resources("delta_snapshots").spilled_bytes == 0


def test_a_tree_of_64_takes_a_twentieth_of_the_snapshots_memory(report):
    rounds, memory = map(importlib.import_module, ("eval.treewy.rounds", "eval.treewy.memory"))
    model = rounds.QWEN
    given = rounds.random_round(model.rule, 64)
    ours, theirs = (
        compile_for(
            CARDS["h100"],
            memory.whole_pass(method(model.rule, "pallas")),
            given,
            [given.state] * model.layers,
        ).temporary_bytes
        for method in (rounds.treewy_method, rounds.snapshot_method)
    )
    report(f"{ours / 2**20:.1f} MiB against {theirs / 2**20:.1f} MiB")
    assert 20 * ours <= theirs


@pytest.mark.parametrize("per_channel", [False, True], ids=["scalar", "per_channel"])
@pytest.mark.parametrize(
    ("nodes", "dtype"), [(1, "float32"), (20, "bfloat16"), (33, "float32"), (140, "bfloat16")]
)
def test_every_access_is_in_bounds(nodes, dtype, per_channel):
    rule = DeltaRule(1, 2, 40, 5, taps=3, per_channel=per_channel)
    assert_gpu_kernels_stay_in_bounds(rule, nodes, dtype)


def test_the_baseline_follows_the_recurrence():
    case = random_case(DeltaRule(1, 2, 20, 40), [[-1, 0, 1, 0, 2, 4, 3]] * 2, [7, 4])
    verify = functools.partial(snapshots.verify, rule=case.rule, implementation="interpret")
    assert max(errors(case, [5, -1], verify, snapshots.commit)) < 5e-6
