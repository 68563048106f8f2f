"""Qwen3.5's own head: its logits and trees against PyTorch, and how it is found."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import specjax
from specjax import SpecjaxError, core
from specjax.drafters import DFlash, Lookup, auto
from specjax.drafters import load as drafting
from specjax.drafters.stepwise.mtp import MTP
from tests.support import slow
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.core import generate, padded, prefilled, rounds_of
from tests.support.oracle import Watching, oracle

pytest.importorskip("torch")
from tests.support.mtp import write_with_head

PROMPT = list(range(40, 61))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    return folder, write_with_head(folder, "qwen3_5")


def after_rounds(engine):
    """The text, and the state in which the head has seen a prompt of two chunks and two rounds."""
    text = list(PROMPT)
    for _ in range(13):
        text.append(int(engine.logits(text)[-1].argmax()))
    models = engine.target, Watching(oracle([text], [5]), engine.drafter)
    request = core.Sampler.create(), core.Stop.create(264, 13)
    state = generate(*models, *request, prefilled(*models, *request, *padded([PROMPT]), 64))
    assert rounds_of(state) == [6, 6]
    return text, (state.draft, engine.target, state.cache)


def check_path(engine, reference, text, state):
    drafts = [7, 200, 31, 7, 99]
    found = jax.jit(MTP.draft_path)(engine.drafter, *state, jnp.array([[text[-1], *drafts]]))
    for ours, expected in zip(found, reference.follow(text, drafts), strict=True):
        np.testing.assert_allclose(ours[0], expected, atol=2e-4 * np.abs(expected).max())


def test_logits_states_and_trees_match_the_specification(dense):
    folder, reference = dense
    engine = specjax.load(folder, "mtp", dtype="float32", nodes=24, width=3)
    text, state = after_rounds(engine)
    check_path(engine, reference, text, state)

    @functools.cache
    def after(path):
        return log_softmax(reference.follow(text, path)[0][-1].astype(float))

    for nodes, width, shape in ((24, 3, (3, 3)), (10, 1, (1, 1)), (30, None, (30, 8))):
        drafter = engine.with_drafter("mtp", nodes=nodes, width=width).drafter
        tree = jax.jit(MTP.propose)(drafter, *state, jnp.array(text[-1:]))
        expected = slow.descent(after, nodes if width == 1 else 8, nodes, *shape)
        assert set(slow.paths_of(tree)) == set(expected)
        assert max(map(len, expected)) >= 3


def test_a_head_with_separate_experts_matches_the_specification(tmp_path):
    reference = write_with_head(tmp_path, "qwen3_5_moe", separate=True)
    engine = specjax.load(tmp_path, dtype="float32", nodes=7)
    check_path(engine, reference, *after_rounds(engine))


def test_the_text_is_the_targets(dense):
    plain = specjax.load(dense[0], None, dtype="float32")
    engine = plain.with_drafter(["mtp", "lookup"], nodes=40, noise_aware=True, confidence=0.01)
    options = {"max_new_tokens": 120, "temperature": 1.0, "seed": 1, "eos_token_id": []}
    reply = engine.generate(PROMPT, **options)
    assert reply.tokens == plain.generate(PROMPT, **options).tokens and max(reply.rounds) > 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t: [t.pop(k) for k in list(t) if k.startswith("mtp.")],
            r"Missing.*mtp\.fc\.weight",
        ),
        (
            lambda t: t.update({"mtp.final.weight": t.pop("mtp.norm.weight")}),
            r"Missing tensors: mtp\.norm\.weight\. Unexpected tensors: mtp\.final\.weight",
        ),
        (
            lambda t: t.update({"mtp.fc.weight": t["mtp.fc.weight"].astype("i1")}),
            r"quantised tensors: mtp\.fc\.weight is I8",
        ),
    ],
    ids=["removed", "renamed", "quantised"],
)
def test_a_declared_head_is_never_skipped_in_silence(dense, tmp_path, caplog, edit, message):
    edit_tensors(shutil.copytree(dense[0], tmp_path / "copy"), edit)
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(tmp_path / "copy", "mtp")
    assert isinstance(specjax.load(tmp_path / "copy", nodes=3).drafter, Lookup)
    assert "without the drafter mtp" in caplog.text and "mtp." in caplog.text


def test_a_head_in_a_file_of_its_own_is_found(dense, tmp_path):
    folder, head = shutil.copytree(dense[0], tmp_path / "copy"), {}
    edit_tensors(folder, lambda t: head.update({k: t.pop(k) for k in list(t) if "mtp." in k}))
    save_file(head, folder / "model_mtp.safetensors")
    drafters = (specjax.load(path, "mtp", nodes=3).drafter for path in (folder, dense[0]))
    jax.tree.map(np.testing.assert_array_equal, *(drafter.layer for drafter in drafters))


def test_a_pass_is_run_only_on_a_path_that_is_likelier_than_its_cost(dense, monkeypatch):
    plain, stored = specjax.load(dense[0], None), load_file(dense[0] / "model.safetensors")
    head, config = sum(x.size for k, x in stored.items() if "mtp." in k), plain.target.config
    cost = (head + config.vocab_size * config.hidden_size) / config.parameter_count()
    monkeypatch.setattr(drafting, "_MOST_CONFIDENCE", 1)
    assert plain.with_drafter("mtp").drafter.search.confidence == pytest.approx(cost)
    assert plain.with_drafter("mtp", nodes=7).drafter.search.confidence == 0


def test_a_quantised_target_is_refused_by_its_format(dense, tmp_path):
    folder = shutil.copytree(dense[0], tmp_path / "copy")
    edit_json(folder / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(SpecjaxError, match="hqq"):
        specjax.load(folder, "mtp")


def test_auto_takes_the_published_drafter_or_says_why_not(
    tiny_folder, drafter_folder, monkeypatch, caplog
):
    monkeypatch.setitem(auto.PUBLISHED, str(tiny_folder).upper(), str(drafter_folder))
    engine = specjax.load(tiny_folder, ["auto", drafter_folder], nodes=3)
    assert isinstance(engine.drafter, DFlash) and not caplog.text
    monkeypatch.setitem(auto.PUBLISHED, str(tiny_folder).upper(), "/no/such/drafter")
    assert isinstance(engine.with_drafter("auto", nodes=3, confidence=0.2).drafter, Lookup)
    assert "without the drafter /no/such/drafter" in caplog.text
    assert "confidence has no effect" in caplog.text


@pytest.mark.parametrize(
    ("drafter", "given", "message"),
    [
        ("mtp", {"confidence": 1.5}, "confidence must be a number from 0"),
        ("mtp", {"confidence": "high"}, "confidence must be a number from 0"),
        ("mtp", {"sliding": "full"}, "sliding would have no effect"),
        ("lookup", {"confidence": 0.2}, "confidence would have no effect"),
    ],
)
def test_options_that_do_not_apply_are_refused(dense, drafter, given, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.load(dense[0], drafter, **given)


def test_a_target_without_a_head_says_how_to_get_one(plain):
    with pytest.raises(SpecjaxError, match=r"no MTP head.*--kind mtp"):
        plain.with_drafter("mtp")
