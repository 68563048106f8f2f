"""The programs that an `Engine` runs, compiled at the shapes of Qwen3-4B, hybrids and Gemma 4."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import pytest

from eval.common.random_models import NODES, random_drafter, random_target
from eval.common.shapes import (
    GEMMA4_26B,
    GEMMA4_E4B,
    LING_TINY,
    QWEN3_4B,
    QWEN3_5_4B,
    QWEN3_5_35B,
    QWEN3_30B,
)
from pallas_kernels import DeltaState, KeyValues, Matrix
from specjax.core import loop
from specjax.core.budget import Budget
from specjax.core.sampling import Sampler, Stop
from specjax.serving.guided.rounds import guided_program
from specjax.serving.programs import budget_program, decode_program, feed_program
from specjax.serving.state import FlatModules
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, taken, tf32_products
from tests.gpu_compile.compiler import compile_for

LAYERS, CAPACITY = QWEN3_4B["num_hidden_layers"], 8192
HYBRIDS = {
    "qwen3.5-4b": QWEN3_5_4B,
    "qwen3.5-35b": QWEN3_5_35B,
    "ling-tiny-4-layers": LING_TINY | {"num_hidden_layers": 4},
}
GEMMAS = {
    "e4b-2-layers": GEMMA4_E4B
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        **{"num_hidden_layers": 2, "num_kv_shared_layers": 0},
    },
    "e4b": GEMMA4_E4B,
    "26b-a4b": GEMMA4_26B,
}
OTHERS = {
    "smollm2-2-layers": {
        **{"model_type": "llama", "vocab_size": 49152, "num_hidden_layers": 2},
        **{"hidden_size": 576, "intermediate_size": 1536},
        **{"num_attention_heads": 9, "num_key_value_heads": 3},
    },
    "qwen3-30b-2-layers": QWEN3_30B | {"num_hidden_layers": 2},
}


def shapes_of(settings, drafter, dtype="bfloat16"):
    def build():
        target = random_target(settings, "pallas", dtype)
        return FlatModules.of((target, random_drafter(drafter, target, settings, QWEN3_4B)))

    return arguments(jax.eval_shape(build))


@functools.cache
def shapes(drafter, layers, dtype):
    """Of Qwen3-4B. With two layers, a block drafter too is cut down to two."""
    return shapes_of(QWEN3_4B | {"num_hidden_layers": layers}, drafter, dtype)


@functools.cache
def named_shapes(drafter, name):
    return shapes_of((HYBRIDS | GEMMAS | OTHERS)[name], drafter)


def arguments(models):
    """The arguments that both programs start with, the prompt's, and the state."""
    vocabulary = models.modules()[0].config.vocab_size
    prompt = jnp.zeros((1, CAPACITY), jnp.int32), jnp.ones(1, jnp.int32)
    state = jax.eval_shape(lambda flat: loop.start(*flat.modules(), *prompt, CAPACITY), models)
    return (models, Sampler.create(), Stop.create(vocabulary, 1)), prompt, state


def budget_arguments(room):
    return jnp.int32(1), jnp.int32(1), Budget(jnp.zeros((1, room + 1)), jnp.float32(1))


def instances(kind, tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    # A state's deferred node is one row for each head, and so looks like an activation.
    leaves = [x._replace(deferred=None) if isinstance(x, DeltaState) else x for x in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def waits(drafter):
    """The loop of rounds, and the loop of passes that lets a drafter stop early."""
    return 2 if drafter in ("mtp", "assistant", "eagle3") else 1


def cases(*quick):
    whole = [
        (card, name, LAYERS, "bfloat16") for card in CARDS for name in ("dflash", "lookup", "plain")
    ]
    float32 = [(card, "dflash", 2, "float32") for card in CARDS]
    whole += [
        ("h100", name, 2, "bfloat16") for name in ("mfd", "ubtree+lookup", "dflash2", "dspark")
    ]
    marked = [pytest.param(*case, marks=pytest.mark.quick) for case in quick]
    every = [*marked, *(case for case in whole + float32 if case not in quick)]
    return pytest.mark.parametrize(("card", "drafter", "layers", "dtype"), every)


def compile_and_report(report, card, jitted, *operands, **static):
    began = time.perf_counter()
    program = compile_for(CARDS[card], jitted, *operands, **static)
    seconds, scratch = time.perf_counter() - began, program.temporary_bytes >> 20
    report(
        f"{program.launches()} kernels, {scratch} MiB of temporaries, {seconds:.0f} s to compile"
    )
    return program


def compile_prefill(report, card, common, state):
    until = jnp.ones(1, jnp.int32)
    return compile_and_report(report, card, feed_program, *common, state, until, chunk=256)


@cases(
    ("h100", "dflash", 2, "bfloat16"),
    ("rtx4090", "lookup", 2, "bfloat16"),
    ("rtxpro6000", "plain", 2, "bfloat16"),
    ("a100", "dflash", 2, "float32"),
)
def test_decode(card, drafter, layers, dtype, report):
    common, _, state = shapes(drafter, layers, dtype)
    program = compile_and_report(report, card, decode_program, *common, state, jnp.int32(1))
    caches = instances(KeyValues, state)
    assert copies(program, [caches, instances(Matrix, common[0].modules())]) == []
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    assert len(host_waits(program)) == 1, host_waits(program)
    assert program.launches("tree_attention") == len(caches)
    assert program.launches("scan_logits") == 1
    assert dtype != "float32" or tf32_products(program) == []


@pytest.mark.parametrize(
    ("layers", "nodes"),
    [pytest.param(2, 15, marks=pytest.mark.quick), (2, 0), (LAYERS, 63)],
)
def test_automatic_budgets(layers, nodes, report):
    """The programs of `nodes="auto"`."""
    common, _, state = shapes("dflash", layers, "bfloat16")
    operands = *common, state, *budget_arguments(nodes)
    program = compile_and_report(report, "h100", budget_program, *operands, max_nodes=NODES)
    caches = instances(KeyValues, state)
    assert copies(program, [caches, instances(Matrix, common[0].modules())]) == []
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    assert len(host_waits(program)) == 1, host_waits(program)
    assert program.launches("tree_attention") == (len(caches) if nodes else layers)


def test_eagle_decode(report):
    common, _, state = shapes("eagle3", 2, "bfloat16")
    program = compile_and_report(report, "h100", decode_program, *common, state, jnp.int32(1))
    caches = instances(KeyValues, state)
    assert copies(program, [caches, instances(Matrix, common[0].modules())], by_shape=True) == []
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    assert len(host_waits(program)) == waits("eagle3") <= waits("mtp"), host_waits(program)
    assert program.launches("tree_attention") == len(caches)


def test_sibling_decode(report):
    common, _, state = shapes("sibling", 2, "bfloat16")
    program = compile_and_report(report, "h100", decode_program, *common, state, jnp.int32(1))
    caches = instances(KeyValues, state)
    assert copies(program, [caches, instances(Matrix, common[0].modules())], by_shape=True) == []
    assert len(host_waits(program)) == waits("mtp"), host_waits(program)


def test_a_guided_round(report):
    common, _, state = shapes("dflash", 2, "bfloat16")
    given = jnp.zeros((1, NODES + 1, 3 + QWEN3_4B["vocab_size"] // 32), jnp.int32)
    program = compile_and_report(report, "h100", guided_program, *common, state, None, given)
    assert copies(program, instances(KeyValues, state)) == host_waits(program) == []


@cases(("h100", "dflash", 2, "bfloat16"))
def test_prefill(card, drafter, layers, dtype, report):
    common, _, state = shapes(drafter, layers, dtype)
    program = compile_prefill(report, card, common, state)
    assert copies(program, instances(KeyValues, state)) == []
    assert copies(program, taken(program, instances(Matrix, common[0].modules()))) == []
    assert host_waits(program) == []
    assert program.launches("tree_attention") == layers
    assert dtype != "float32" or tf32_products(program) == []


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        *itertools.product(HYBRIDS, ["dflash", "plain"]),
        ("qwen3.5-4b", "mtp"),
        ("qwen3.5-35b", "mtp"),
    ],
)
def test_hybrid_decode(name, drafter, report):
    common, _, state = named_shapes(drafter, name)
    program = compile_and_report(report, "h100", decode_program, *common, state, jnp.int32(1))
    caches, states = instances(KeyValues, state), instances(DeltaState, state)
    assert copies(program, [caches, states], by_shape=True) == []
    assert copies(program, instances(Matrix, common[0].modules()), by_shape=True) == []
    kept = jax.tree.leaves([caches, states])
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in kept)
    assert len(host_waits(program)) == waits(drafter), host_waits(program)
    assert program.launches("delta_commit") == len(states)


@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrid_prefill(name, report):
    common, _, state = named_shapes("dflash", name)
    program = compile_prefill(report, "h100", common, state)
    kept = instances(KeyValues | DeltaState, state)
    assert copies(program, kept, by_shape=True) == []
    assert copies(program, instances(Matrix, common[0].modules()[0]), by_shape=True) == []
    assert host_waits(program) == []
    assert program.launches("delta_commit") == len(instances(DeltaState, state))


@pytest.mark.parametrize(
    ("card", "name", "drafter"),
    [
        pytest.param("rtx4090", "e4b-2-layers", "assistant", marks=pytest.mark.quick),
        *((card, "e4b-2-layers", "assistant") for card in ("a100", "rtxpro6000")),
        ("h100", "e4b", "assistant"),
        ("h100", "e4b", "plain"),
        ("h100", "26b-a4b", "assistant"),
        ("rtx4090", "smollm2-2-layers", "ubtree+lookup"),
        ("a100", "qwen3-30b-2-layers", "plain"),
    ],
)
def test_gemma_and_other_families_decode(card, name, drafter, report):
    common, _, state = named_shapes(drafter, name)
    program = compile_and_report(report, card, decode_program, *common, state, jnp.int32(1))
    caches, (target, model) = instances(KeyValues, state), common[0].modules()
    assert copies(program, [caches, instances(Matrix, (target, model))], by_shape=True) == []
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    assert len(host_waits(program)) == waits(drafter), host_waits(program)
    layers = len(target.layers) + len(getattr(getattr(model, "members", [model])[0], "layers", ()))
    assert program.launches("tree_attention") == layers


def test_gemma_prefill(report):
    common, _, state = named_shapes("assistant", "e4b")
    program = compile_prefill(report, "h100", common, state)
    assert copies(program, instances(KeyValues, state), by_shape=True) == []
    # The layers' own inputs have 256 channels, and a chunk as many rows.
    matrices = [x for x in instances(Matrix, common[0].modules()[0]) if 256 not in x.data.shape]
    assert copies(program, matrices, by_shape=True) == []
    assert host_waits(program) == []
