"""Gemma 4's assistant: its passes against transformers', and its clustered head."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import specjax
from eval.common.shapes import GEMMA4_E4B
from pallas_kernels import picked_products, prepare_stack
from specjax import SpecjaxError, core
from specjax.checkpoints.weights import Inventory
from specjax.drafters.checkpoint import drafter_config
from specjax.drafters.kinds import tensor_shapes
from specjax.drafters.stepwise.assistant import Assistant
from specjax.drafters.stepwise.clustered import ORDERING
from specjax.settings import Settings
from specjax.targets import build_target
from tests.drafters.test_mtp import PROMPT, after_rounds
from tests.support import slow
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.core import padded, prefilled
from tests.support.gemma import follow, torch, transformers, write_assistant, write_gemma

DRAFTS = [7, 200, 31, 7, 99]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def written(name):
        folders = [tmp_path_factory.mktemp(name) for _ in range(2)]
        models = write_gemma(folders[0], name), write_assistant(folders[1], name)
        return folders, functools.partial(follow, *models)

    return written


def check_path(engine, reference, text, state):
    found = jax.jit(Assistant.draft_path)(engine.drafter, *state, jnp.array([[text[-1], *DRAFTS]]))
    for ours, expected in zip(found, reference(text, DRAFTS), strict=True):
        largest = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(ours[0], expected, atol=2e-4 * largest)


def test_logits_states_and_trees_match_transformers_past_the_window(written):
    """This target scales its embeddings and caps its logits. The assistant has only the scale."""
    folders, reference = written("edge")
    engine = specjax.load(*folders, dtype="float32", nodes=24, width=3)
    text, state = after_rounds(engine)
    check_path(engine, reference, text, state)

    @functools.cache
    def after(path):
        return log_softmax(reference(text, path)[0][-1].astype(float))

    tree = jax.jit(Assistant.propose)(engine.drafter, *state, jnp.array(text[-1:]))
    expected = slow.descent(after, 8, 24, 3, 3)
    assert set(slow.paths_of(tree)) == set(expected) and max(map(len, expected)) >= 3


@pytest.mark.parametrize(("name", "kernels"), [("moe", ""), ("edge", "interpret")])
def test_logits_and_states_match_transformers_in_a_ring_that_is_not_full(
    written, monkeypatch, name, kernels
):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    folders, reference = written(name)
    engine = specjax.load(*folders, dtype="float32", nodes=7)
    request = core.Sampler.create(), core.Stop.create(264, 5)
    state = prefilled(engine.target, engine.drafter, *request, *padded([PROMPT[:5]]), 64)
    text = np.asarray(state.tokens)[0, :6].tolist()
    check_path(engine, reference, text, (state.draft, engine.target, state.cache))


@pytest.mark.parametrize("kernels", ["xla", ""])
def test_picked_clusters_give_their_own_products(plain, kernels):
    random = np.random.default_rng(0)
    stack, x = (random.standard_normal(shape, np.float32) for shape in ((9, 11, 24), (2, 3, 24)))
    picks, size = random.integers(1, 9, (2, 3, 4), np.int32), jnp.array([3, 2], jnp.int32)
    expected = np.einsum("bni,bnpoi->bnpo", x, stack[picks]).reshape(2, 3, -1)
    stack[0] = np.nan
    matrix = prepare_stack([stack], (11,), "float32", kernels or plain.kernels)
    found = jax.jit(picked_products)(jnp.asarray(x), matrix, jnp.asarray(picks), size)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-4)
    np.testing.assert_allclose(found[1, :2], expected[1, :2], atol=1e-4)


def test_a_clustered_head_does_the_arithmetic_of_its_clusters_alone(written, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    (target, clustered), _ = written("edge")
    write_assistant(tmp_path, "edge", use_ordered_embeddings=False)
    plain = specjax.load(target, None, dtype="float32")

    def operations(folder):
        drafter = plain.with_drafter(folder, nodes=7).drafter
        given = drafter, plain.target, jnp.ones((1, 8, 24)), jnp.array([8], jnp.int32)
        return jax.jit(Assistant._score).lower(*given).cost_analysis()["flops"]

    assert operations(clustered) < 0.45 * operations(tmp_path)  # 24 centroids and 55 of 264 rows


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda f: edit_json(f / "config.json", backbone_hidden_size=64), "for another target"),
        (lambda f: edit_json(f / "config.json", num_centroids=7), "cannot form 7 equal clusters"),
        (lambda f: edit_tensors(f, lambda t: t[ORDERING].fill(3)), "every token once"),
        (
            lambda f: edit_tensors(f, lambda t: t.update({ORDERING: np.float32(t[ORDERING])})),
            "Indices that are not integers: masked_embedding",
        ),
    ],
    ids=["width", "centroids", "repeats", "floats"],
)
def test_a_faulty_assistant_is_refused(written, tmp_path, edit, message):
    (target, assistant), _ = written("edge")
    edit(folder := shutil.copytree(assistant, tmp_path / "copy"))
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(target, folder, nodes=7)


def test_a_stored_copy_of_the_tied_table_is_accepted_and_another_head_refused(written, tmp_path):
    (target, assistant), _ = written("edge")
    folder, table = shutil.copytree(assistant, tmp_path / "copy"), "model.embed_tokens.weight"
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t[table].copy()}))
    plain = specjax.load(target, None)
    assert isinstance(plain.with_drafter(folder, nodes=7).drafter, Assistant)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": -t[table]}))
    with pytest.raises(SpecjaxError, match=r"Unexpected tensors: lm_head\.weight"):
        plain.with_drafter(folder, nodes=7)


def test_an_assistant_needs_a_gemma(plain, written):
    with pytest.raises(SpecjaxError, match="the target is no Gemma 4"):
        plain.with_drafter(written("edge")[0][1])


def test_the_real_configuration_wants_transformers_tensors(shared):
    settings = json.loads((shared / "model-configs/gemma-4-E2B-it-assistant.json").read_text())
    e2b = GEMMA4_E4B | {"hidden_size": 1536, "num_key_value_heads": 1}
    target = build_target(Settings(e2b, "target"), Inventory()).config
    wanted = tensor_shapes(drafter_config(Settings(settings, "assistant"), target))
    with torch.device("meta"):
        config = transformers.Gemma4AssistantConfig(**settings)
        tensors = transformers.Gemma4AssistantForCausalLM(config).state_dict()
    assert wanted == {k: tuple(v.shape) for k, v in tensors.items() if k != "lm_head.weight"}
