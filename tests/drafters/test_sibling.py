"""A smaller model drafts what it would itself write, whatever its layers and however far behind."""

import logging

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import specjax
from specjax import cli
from specjax.core import loop
from specjax.drafters import Lookup, auto
from specjax.drafters.sibling import drafter as sibling
from specjax.serving.auto.costs import forcing
from specjax.serving.compilation.compiler import Seconds
from tests.support import slow
from tests.support.checkpoints import edit_json, write_json, write_target
from tests.support.thorough import THOROUGH

PROMPT = list(range(3, 73))
OPTIONS = {"max_new_tokens": 31, "seed": 0}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def target(folder):
    return specjax.load(folder, None, dtype="float32", max_length=256)


def test_its_own_twin_is_accepted_whole_and_a_later_turn_resumes(target, folder):
    engine = target.with_drafter(folder, nodes=4, width=1)
    reply = engine.generate(PROMPT, **OPTIONS)
    assert (reply.tokens, reply.rounds) == (target.generate(PROMPT, **OPTIONS).tokens, [5] * 6)
    later = engine.generate([*PROMPT[:40], 9], **OPTIONS)
    assert (later.cached_tokens, later.rounds) == (39, [5] * 6)
    assert all(r.rounds == [5] * 6 for r in engine.generate_many([[1], PROMPT, [2, 3]], **OPTIONS))
    sampled = engine.generate(PROMPT, temperature=1.0, **OPTIONS)
    assert sampled.tokens == target.generate(PROMPT, temperature=1.0, **OPTIONS).tokens
    assert sampled.tokens_per_round > 3  # It has the sampler's noise.


@pytest.mark.parametrize("kind", ["padded", pytest.param("sliding", marks=THOROUGH), "hybrid"])
def test_each_draft_has_the_siblings_own_probability_even_after_a_rest(
    kind, target, tmp_path, monkeypatch
):
    if kind == "hybrid":
        from tests.support.hybrids import write_hybrid

        write_hybrid(tmp_path, "qwen3_5")
    else:
        own = {"vocab_size": 288} if kind == "padded" else SLIDING
        write_target(tmp_path, num_hidden_layers=1, hidden_size=32, **own)
    monkeypatch.setattr(sibling, "_SHARPNESS", 2.0)  # Random weights then give deep trees.
    engine = target.with_drafter(tmp_path, nodes=7)
    alone, programs = specjax.load(tmp_path, None, dtype="float32"), engine.scheduler.programs
    request = engine.request(PROMPT, {"max_new_tokens": 99}).options.for_loop([0], 264)
    rows = programs.prefill(Seconds(float), PROMPT, *request, 256)
    draft = jax.jit(loop.draft_tree)
    for steps in (0, 5, 14):  # It falls behind, catches up by itself, and falls behind again.
        rows, _ = programs.decode(Seconds(float), rows, steps, 1, forcing(0, 0), 7)
        tree, scores = draft(engine.target, engine.drafter, rows.sampler, rows.state)
        text = rows.state.tokens[0, : int(rows.state.cache.length[0]) + 1].tolist()
        paths = slow.paths_of(tree)
        assert len(paths) == 7 and max(map(len, paths)) > 1
        for path, score in zip(paths, scores[0], strict=True):
            logits = alone.logits([*text, *path])[len(text) - 1 : -1, :264]
            steps_of = log_softmax(sibling._SHARPNESS * logits, axis=-1)[range(len(path)), path]
            assert score == pytest.approx(steps_of.sum(), abs=2e-3)


def test_it_takes_no_pass_where_lookup_is_sure_and_may_have_a_reduced_head(target, tmp_path):
    write_target(tmp_path, num_hidden_layers=1, hidden_size=32)
    write_json(tmp_path / "draft_vocabulary.json", {"format": 1, "token_ids": [200, 201]})
    engine = target.with_drafter([tmp_path, "lookup"], nodes=15)

    programs = engine.scheduler.programs
    find = jax.jit(lambda d, t, state: d.candidates(state.draft, t, state.cache, state.anchor))

    def depths(prompt):
        request = engine.request(prompt, {"logit_bias": {5: 100}}).options.for_loop([0], 264)
        state = programs.prefill(Seconds(float), prompt, *request, 256).state
        tokens, _, scores = find(engine.drafter, engine.target, state)
        return np.flatnonzero(np.any((tokens[0] >= 200) & (scores[0] > -np.inf), axis=1)).tolist()

    assert depths(PROMPT[9:])[:3] == [0, 1, 2] and depths([5] * 40) == [0]


def test_another_tokenizer_is_refused(folder, tmp_path, capsys):
    path = write_target(tmp_path, num_hidden_layers=1) / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    assert cli.main(["generate", "Hi", "--target", str(folder), "--drafter", str(tmp_path)]) == 2
    assert "another tokenizer" in capsys.readouterr().err


def test_auto_knows_a_fine_tune_by_its_shapes_and_tokenizer(folder, tmp_path, monkeypatch, caplog):
    small = write_target(tmp_path / "small", num_hidden_layers=1, hidden_size=32)
    tuned = write_target(tmp_path / "tuned", num_hidden_layers=1)
    edit_json(tuned / "config.json", rope_theta=500.0)
    monkeypatch.setitem(auto.SHAPES, ("qwen3", 1, 48), str(folder))
    monkeypatch.setitem(auto.PUBLISHED, str(folder), str(small))
    caplog.set_level(logging.INFO, "specjax")
    assert list(map(type, specjax.load(tuned).drafter.members)) == [sibling.Sibling, Lookup]
    assert f"is {small}, because the target has the shapes and the tokenizer of" in caplog.text
    assert f"The drafter is {small}, because" in repr(specjax.load(tuned))
    path = tuned / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97'))
    assert isinstance(specjax.load(tuned).drafter, Lookup) and "is lookup, because" in caplog.text
    assert np.isin(list(auto.SHAPES.values()), [*auto.PUBLISHED, *auto._SHIPPED_FOR]).all()


@pytest.mark.parametrize("fault", ["files", "memory"])
def test_auto_goes_on_without_a_sibling_that_does_not_load(folder, tmp_path, monkeypatch, fault):
    small = write_target(tmp_path, num_hidden_layers=1, hidden_size=32)
    monkeypatch.setitem(auto.PUBLISHED, str(folder), str(small))
    if fault == "files":
        (small / "model.safetensors").unlink()
    else:  # The target leaves no room.
        rooms = iter([10**9, 10**9, 0])
        monkeypatch.setattr("specjax.serving.model.room_for_weights", lambda: next(rooms))
    engine = specjax.load(folder)
    assert isinstance(engine.drafter, Lookup) and "is lookup, because" in engine.choice
