"""The programs that an `Engine` runs, compiled at the shapes of Qwen3-4B and of hybrids."""

import functools
import time

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import DeltaState, KeyValues, Matrix
from specjax import loop
from specjax.drafters import Lookup, Plain, Union
from specjax.drafters.block_config import TargetSizes
from specjax.drafters.kinds import KINDS, read_drafter_config
from specjax.drafters.search import Search
from specjax.runner import Flat, decode_program, prefill_program
from specjax.sampling import Sampler, Stop
from specjax.settings import Settings
from specjax.targets import build_target
from specjax.weights import Precision, RandomWeights
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for
from tests.support.shapes import LING_TINY, QWEN3_5_4B, QWEN3_5_35B

HIDDEN, VOCABULARY, LAYERS, NODES, CAPACITY = 2560, 151936, 36, 63, 8192
BLOCK = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
HYBRIDS = {
    "qwen3.5-4b": QWEN3_5_4B,
    "qwen3.5-35b": QWEN3_5_35B,
    "ling-tiny-4-layers": LING_TINY | {"num_hidden_layers": 4},
}


def build_models(drafter, layers, dtype):
    """Qwen3-4B and a drafter. With fewer layers, DFlash too is cut down, to two."""
    weights = RandomWeights(Precision(dtype, "pallas"))
    config = {**BLOCK, "num_hidden_layers": layers, "tie_word_embeddings": True}
    target = build_target(Settings(config, "target"), weights)
    return with_drafter(
        target, drafter, [1, 9, 17, 25, 33] if layers == LAYERS else [0, 1], weights
    )


def build_hybrid(drafter, name):
    weights = RandomWeights(Precision("bfloat16", "pallas"))
    target = build_target(Settings(HYBRIDS[name], name), weights)
    taps = list(range(1, len(target.layers), 7))[:5]
    return with_drafter(target, drafter, taps, weights)


def with_drafter(target, drafter, taps, weights):
    if drafter in ("lookup", "plain"):
        return Flat.of((target, Lookup(NODES) if drafter == "lookup" else Plain()))
    sizes = TargetSizes(target.config.hidden_size, target.config.vocab_size, len(target.layers))
    draft = {"block_size": 16, "mask_token_id": 151669, "target_layer_ids": taps}
    values = {**BLOCK, "num_hidden_layers": len(taps), "block_size": 16, "dflash_config": draft}
    values |= {"hidden_size": sizes.hidden_size, "vocab_size": sizes.vocab_size}
    kind = KINDS["ubtree" if drafter == "union" else drafter]
    settings = Settings(kind.configure(values, {}), "draft")
    config = read_drafter_config(settings, sizes)
    model = kind(weights, config, Search(NODES, prior="gate" if drafter == "mfd" else None))
    model.tabulate(target, None)
    if drafter == "union":
        model = Union([model, Lookup(NODES)], Search(NODES), noise_aware=True)
    return Flat.of((target, model))


@functools.cache
def shapes(drafter, layers, dtype):
    return arguments(jax.eval_shape(lambda: build_models(drafter, layers, dtype)))


@functools.cache
def hybrid_shapes(drafter, name):
    return arguments(jax.eval_shape(lambda: build_hybrid(drafter, name)))


def arguments(models):
    """The arguments that both programs start with, the prompt's, and the state."""
    vocabulary = models.modules()[0].config.vocab_size
    prompt = jnp.zeros((1, CAPACITY), jnp.int32), jnp.ones(1, jnp.int32)
    state = jax.eval_shape(lambda flat: loop.start(*flat.modules(), *prompt, CAPACITY), models)
    return (models, Sampler.create(), Stop.create(vocabulary, 1)), prompt, state


def instances(kind, tree):
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def cases(*quick):
    whole = [
        (card, name, LAYERS, "bfloat16") for card in CARDS for name in ("dflash", "lookup", "plain")
    ]
    float32 = [(card, "dflash", 2, "float32") for card in CARDS]
    whole += [("h100", name, 2, "bfloat16") for name in ("mfd", "union")]
    marked = [pytest.param(*case, marks=pytest.mark.quick) for case in quick]
    every = [*marked, *(case for case in whole + float32 if case not in quick)]
    return pytest.mark.parametrize(("card", "drafter", "layers", "dtype"), every)


def compile_and_report(report, card, jitted, *operands):
    began = time.perf_counter()
    program = compile_for(CARDS[card], jitted, *operands)
    seconds, scratch = time.perf_counter() - began, program.temporary_bytes >> 20
    report(
        f"{program.launches()} kernels, {scratch} MiB of temporaries, {seconds:.0f} s to compile"
    )
    return program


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
    assert program.launches("score_cutoff") == 1
    assert dtype != "float32" or tf32_products(program) == []


@cases(("h100", "dflash", 2, "bfloat16"))
def test_prefill(card, drafter, layers, dtype, report):
    common, prompt, state = shapes(drafter, layers, dtype)
    program = compile_and_report(report, card, prefill_program, *common, *prompt)
    # Before its loop, prefill makes the caches, and may fill one by copying another's zeros.
    assert copies(program, instances(KeyValues, state), in_loops_only=True) == []
    assert copies(program, instances(Matrix, common[0].modules())) == []
    assert len(host_waits(program)) == 1, host_waits(program)
    assert program.launches("tree_attention") == layers
    assert dtype != "float32" or tf32_products(program) == []


@pytest.mark.parametrize("drafter", ["dflash", "plain"])
@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrid_decode(name, drafter, report):
    common, _, state = hybrid_shapes(drafter, name)
    program = compile_and_report(report, "h100", decode_program, *common, state, jnp.int32(1))
    caches, states = instances(KeyValues, state), instances(DeltaState, state)
    assert copies(program, [caches, states], by_shape=True) == []
    assert copies(program, instances(Matrix, common[0].modules()), by_shape=True) == []
    kept = jax.tree.leaves([caches, states])
    assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in kept)
    assert len(host_waits(program)) == 1, host_waits(program)
    assert program.launches("delta_commit") == len(states)


@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrid_prefill(name, report):
    common, prompt, state = hybrid_shapes("dflash", name)
    program = compile_and_report(report, "h100", prefill_program, *common, *prompt)
    kept = instances(KeyValues | DeltaState, state)
    assert copies(program, kept, in_loops_only=True, by_shape=True) == []
    assert copies(program, instances(Matrix, common[0].modules()[0]), by_shape=True) == []
    assert len(host_waits(program)) == 1, host_waits(program)
    assert program.launches("delta_commit") == len(instances(DeltaState, state))
