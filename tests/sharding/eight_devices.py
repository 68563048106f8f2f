"""Decoding on eight devices. `test_meshes.py` runs this file in a process that has them."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import specjax
from pallas_kernels import score_cutoff
from specjax import SpecjaxError, core
from specjax.sharding.mesh import make_mesh
from tests.drafters.test_published import REDUCED_MARKOV, tree_of
from tests.sharding.models import STEP_DRAFTERS, write_family, write_step_drafter
from tests.support import kinds, published
from tests.support.oracle import Library, oracle

EVERY_AXIS = "data=2,expert=2,model=2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def engine(folder):
    return functools.cache(lambda name, mesh=None: specjax.load(folder(name), None, mesh=mesh))


@jax.jit
def two_passes(target):
    """The logits of a tree, before and after one of its branches is committed."""
    parents = jnp.tile(jnp.array([-1, 0, 0, 2, 3, 4]), (2, 1))
    tree = core.Tree(jnp.arange(12).reshape(2, 6) * 23, parents, jnp.array([6, 4]))
    path = core.Path(jnp.tile(jnp.array([0, 2, 3, 4, 5, 5]), (2, 1)), jnp.array([5, 2]))

    def once(cache, _):
        features, pending = target(tree, cache)
        logits = jnp.where(tree.live()[..., None], target.logits(features.hidden), 0)
        return target.commit(cache, pending, path), logits

    return jax.lax.scan(once, target.init_cache(2, 16), length=2)[1]


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        pytest.param("llama", "model=8", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "expert=8", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", "expert=2,model=4", marks=pytest.mark.slow),
        pytest.param("ling", "expert=4,model=2", marks=pytest.mark.slow),
        ("gemma4", EVERY_AXIS),
    ],
)
def test_each_family_has_the_same_logits(engine, family, mesh):
    expected = two_passes(engine(family).target)
    np.testing.assert_allclose(two_passes(engine(family, mesh).target), expected, atol=1e-4)


def test_a_batch_gives_the_same_tokens(engine):
    prompts = [[5, 6, 7], list(range(30, 50)), [9]]
    options = {"max_new_tokens": 20, "temperature": 0.8, "top_k": 20}
    plain = engine("qwen3_5_moe")
    expected = [plain.generate(p, seed=i, **options).tokens for i, p in enumerate(prompts)]
    texts = oracle([a + b for a, b in zip(prompts, expected, strict=True)], [0, 15, 4], 64)
    spread = specjax.Engine(engine("qwen3_5_moe", EVERY_AXIS).model, Library(texts))
    replies = spread.generate_many(prompts, batch_size=2, seed=0, **options)
    assert [reply.tokens for reply in replies] == expected
    assert [reply.rounds for reply in replies] == [[1] * 19, [16, 3], [5, 5, 5, 4]]
    with pytest.raises(SpecjaxError, match="a multiple of 2"):
        spread.generate_many(prompts, batch_size=3)


def test_a_device_holds_its_share_of_the_weights_and_of_the_cache(engine):
    def on_one_device(tree):
        shapes = (x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(tree))
        return sum(map(math.prod, shapes))

    whole, spread = (engine("qwen3_5_moe", mesh).target for mesh in (None, EVERY_AXIS))
    assert on_one_device(spread) < 0.32 * on_one_device(whole)
    # Half of the rows, and one of the two key-value heads.
    cache = spread.layers[1].self_attn.init_cache(4, 8)
    assert cache.keys.sharding.shard_shape(cache.keys.shape) == (2, 1, 8, 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["interpret"])
def test_the_pallas_kernels(engine, folder, monkeypatch, name):
    @jax.jit
    def one_row(target):
        tree = core.Tree.chain(jnp.array([[7]]))
        logits = target.logits(target(tree, target.init_cache(1, 16))[0].hidden)[0]
        scores, top_k = logits * jnp.arange(1.0, 5)[:, None], jnp.array([3, 0, 9, 1])
        kernels = target.precision.implementation
        return logits, score_cutoff(scores, top_k, jnp.full(4, 0.9), implementation=kernels)

    plain = engine("qwen3_5_moe").target
    monkeypatch.setenv("SPECJAX_KERNELS", name)
    spread = specjax.load(folder("qwen3_5_moe"), None, mesh=EVERY_AXIS).target
    for run in (two_passes, one_row):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4), run(spread), run(plain)
        )


DRAFTERS = {
    "dflash2": lambda path: published.write(
        path,
        published.nested("DFlash2DraftModel", **published.CONVOLUTIONS),
        published.DFLASH2_TENSORS | published.OWN_TABLES,
    ),
    "dspark": lambda path: published.write(
        path,
        published.speculators(
            "dspark", draft_vocab_size=len(published.REDUCED), **published.MARKOV
        ),
        REDUCED_MARKOV,
    ),
    "mfd and ubtree": lambda path: kinds.write_kind(path, kinds.MODES, kinds.SELECTOR),
}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "dflash2")) for kind in DRAFTERS],
)
def test_each_block_drafter_has_the_same_tree(kind, tiny_folder, tmp_path):
    drafter = DRAFTERS[kind](tmp_path)
    pair = (
        specjax.load(tiny_folder, drafter, dtype="float32", nodes=9, mesh=mesh)
        for mesh in (None, "data=2,model=4")
    )
    jax.tree.map(np.testing.assert_array_equal, *(tree_of(e.drafter, e.target) for e in pair))


@pytest.mark.slow
@pytest.mark.parametrize("family", STEP_DRAFTERS)
def test_each_token_by_token_drafter_has_the_same_tree(family, engine, tmp_path):
    @jax.jit
    def tree(target, drafter):
        state = core.start(target, drafter, jnp.arange(32).reshape(2, 16), jnp.array([9, 3]), 16)
        request = core.Sampler.create([0, 1]), core.Stop.create(264, 4, batch=2)
        state = core.prefill(target, drafter, *request, state, 8)
        return drafter.propose(state.draft, target, state.cache, jnp.array([5, 6]))

    drafter = write_step_drafter(tmp_path, family)
    pair = (engine(family, mesh).with_drafter(drafter, nodes=9) for mesh in (None, EVERY_AXIS))
    jax.tree.map(np.testing.assert_array_equal, *(tree(e.target, e.drafter) for e in pair))


@pytest.mark.slow
def test_a_quantised_sibling_drafts_on_a_mesh(engine, folder):
    options = {"max_new_tokens": 21, "temperature": 0}
    given = {"nodes": 4, "width": 1, "quantize_drafter": "int8"}
    spread = engine("llama", "data=2,model=2").with_drafter(folder("llama"), **given)
    reply = spread.generate([1, 2, 3], **options)
    assert reply.tokens == engine("llama").generate([1, 2, 3], **options).tokens
    assert reply.tokens_per_round > 3


def test_automatic_budgets_are_measured_and_run_on_a_mesh(engine, real_costs, monkeypatch):
    monkeypatch.setattr(specjax.serving.auto.costs, "find", real_costs)
    monkeypatch.setattr(specjax.serving.auto.costs, "_STEADY", 0)  # so that nothing is kept
    prompts, options = [[1, 2] * 5, [3], [4, 4]], {"max_new_tokens": 12, "repetition_penalty": 0.3}
    spread = engine("llama", "data=2,model=2").with_drafter("lookup")
    replies = spread.generate_many(prompts, batch_size=2, **options)
    expected = [engine("llama").generate(prompt, **options).tokens for prompt in prompts]
    assert [reply.tokens for reply in replies] == expected


def test_a_mesh_of_the_users_keeps_its_devices_in_their_places():
    given = Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ("model", "data"))
    np.testing.assert_array_equal(make_mesh(given).devices[:, 0], given.devices.T)


def test_meshes_that_do_not_suit(folder, monkeypatch, caplog):
    with pytest.raises(SpecjaxError, match="has no experts"):
        specjax.load(folder("llama"), mesh="expert=2")
    with pytest.raises(SpecjaxError, match="8 experts cannot be dealt evenly to 3"):
        specjax.load(folder("ling"), mesh="expert=3")
    monkeypatch.setenv("SPECJAX_KERNELS", "portable")
    with caplog.at_level(logging.WARNING), pytest.raises(SpecjaxError, match="run on a mesh"):
        specjax.load(folder("llama"), mesh="model=4")
    assert "attention into 2 and vocabulary into 2 only" in caplog.text
