"""The delta rule's kernels compile for each card, fit it, and update the state in place."""

import functools
import importlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pallas_kernels import DeltaRule, DeltaWeights, Visibility, delta_commit, delta_verify
from pallas_kernels.delta.gpu.commit import commit
from pallas_kernels.delta.gpu.snapshots import snapshots
from pallas_kernels.delta.gpu.step import step
from pallas_kernels.delta.gpu.verify import verify
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import Module, copies, host_waits
from tests.gpu_compile.compiler import compile_for
from tests.gpu_compile.kernels import each_tile
from tests.gpu_compile.traffic import round_launches

Shape = jax.ShapeDtypeStruct

QWEN = DeltaRule(16, 32, 128, 128)
LING = DeltaRule(32, 32, 128, 128, per_channel=True, decay_floor=-5.0, gate="sigmoid")
CASES = {
    "one_node": (QWEN, 1, "bfloat16"),
    "small_tree": (QWEN, 4, "bfloat16"),
    "tree": (QWEN, 64, "bfloat16"),
    "largest_tree": (QWEN, 1025, "bfloat16"),
    "float32": (QWEN, 256, "float32"),
    "eighth_of_a_small_model": (DeltaRule(2, 2, 128, 128), 16, "bfloat16"),
    "per_channel_one_node": (LING, 1, "float32"),
    "per_channel_tree": (LING, 64, "bfloat16"),
    "per_channel_float32": (LING, 256, "float32"),
}
QUICK = {("per_channel_tree", "a100"), ("one_node", "rtxpro6000")}


def operands(rule, nodes, batch=2, kernels="pallas"):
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
    state = jax.eval_shape(lambda: rule.empty_state(batch, kernels))
    return floats(batch, nodes, sum(rule.parts)), weights, state, visibility


@pytest.mark.parametrize(
    ("case", "card"),
    [
        pytest.param(case, card, marks=[pytest.mark.quick] * ((case, card) in QUICK))
        for case in CASES
        for card in CARDS
    ],
)
def test_verify_and_commit(case, card, report):
    rule, nodes, dtype = CASES[case]
    operation, arguments = step if nodes == 1 else verify, operands(rule, nodes)
    assert list(each_tile(operation, card, report, *arguments, rule=rule, dtype=dtype))
    _, pending = jax.eval_shape(functools.partial(operation.twin, rule=rule), *arguments)
    _, _, state, tree = arguments
    for _, program in each_tile(commit, card, report, state, pending, tree.depths, tree.size):
        assert program.launches("delta_commit") == 1
        assert program.aliased_bytes >= 4 * (state.recent.size + state.recurrent.size * (nodes > 1))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("rule", [QWEN, LING], ids=["scalar", "per_channel"])
def test_the_baseline(rule, card, report):
    arguments, both = operands(rule, 64, kernels="xla"), ["delta_terms", "delta_snapshots"]
    assert list(each_tile(snapshots, card, report, *arguments, kernels=both, rule=rule))


@functools.partial(jax.jit, donate_argnums=2, static_argnames="rule")
def run_rounds(projected, weights, states, tree, rule):
    """As in decoding, the path is known only when every layer has verified."""
    chosen = {"implementation": "pallas"}

    def one_round(carry):
        (states, size), records, found = carry, [], []
        for state in states:
            given = projected, weights, state, tree._replace(size=size)
            mixed, pending = delta_verify(*given, rule=rule, dtype="bfloat16", **chosen)
            records.append(pending)
            found.append(mixed[:, 0, 0].astype(jnp.bfloat16))
        count = size - (sum(found) > 0)
        pairs = zip(states, records, strict=True)
        return [delta_commit(*pair, tree.depths, count, **chosen) for pair in pairs], count

    return lax.while_loop(lambda carry: carry[1].max() > 0, one_round, (states, tree.size))[0]


@pytest.mark.quick
@pytest.mark.parametrize("card", ["h100"])
@pytest.mark.parametrize(("nodes", "passes", "megabytes"), [(1, 1, 0.2), (64, 2, 11.3)])
def test_a_loop_of_rounds(nodes, passes, megabytes, card, report):
    """A layer takes two launches, of which only one sees the state in plain decoding."""
    layers, (projected, weights, state, tree) = 3, operands(QWEN, nodes, batch=1)
    program = compile_for(
        CARDS[card], run_rounds, projected, weights, [state] * layers, tree, rule=QWEN
    )
    launches = [
        x for x in round_launches(program) if "AllocateBuffer" not in x.instruction.attributes
    ]
    ours = [one for one in launches if one.instruction.opcode == "custom-call"]
    assert len(ours) == 2 * layers
    assert len(launches) - len(ours) <= 3 + 4 * (nodes > 1)  # for the loop and for the tree
    by_name = {x.name: x for body in Module(program).computations.values() for x in body}
    whole = "f32", state.recurrent.shape
    reads = [by_name[name].arrays for one in launches for name in one.instruction.operands]
    assert reads.count([whole]) == passes * layers
    assert copies(program, state[:2], by_shape=True) == []
    assert program.aliased_bytes == layers * sum(4 * x.size for x in jax.tree.leaves(state))
    assert len(host_waits(program)) == 1
    # Both launches take the projected rows, which in a model are made anew in every round.
    moved = sum(one.passing for one in ours) / layers + 2 * 4 * projected.size
    report(f"{moved / 1e6:.2f} MB a layer")
    assert moved <= megabytes * 1e6


@pytest.mark.parametrize("card", ["h100"])
def test_a_tree_of_64_takes_a_twentieth_of_the_snapshots_memory(card, report):
    rounds, memory = map(importlib.import_module, ("eval.treewy.rounds", "eval.treewy.memory"))
    model = rounds.QWEN
    given = rounds.random_round(model.rule, 64)
    methods = (
        make(model.rule, "pallas") for make in (rounds.treewy_method, rounds.snapshot_method)
    )
    ours, theirs = (
        compile_for(
            CARDS[card], memory.whole_pass(way), given, [way.prepare(given.state)] * model.layers
        ).temporary_bytes
        for way in methods
    )
    report(f"{ours / 2**20:.1f} MiB against {theirs / 2**20:.1f} MiB")
    assert 20 * ours <= theirs
