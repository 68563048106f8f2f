"""Training a token-by-token drafter: from scratch, and from a target's own head."""

import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import SpecjaxError, core
from specjax.checkpoints.stored import StoredWeights
from specjax.checkpoints.weights import GivenWeights
from specjax.core.interfaces import Cache
from specjax.drafters.checkpoint import open_drafter
from specjax.drafters.kinds import tensor_shapes
from specjax.drafters.search import Search
from specjax.drafters.stepwise.mtp import MTP
from specjax.evaluation.replay import Replayer, record
from specjax.training import acceptance, train
from specjax.training.initial import Steps, fresh_head
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from specjax.training.step import scaled
from tests.drafters.test_losses import ANCHORS, TEXTS, XLA, batch_of
from tests.support.core import padded, prefilled
from tests.support.thorough import THOROUGH
from tests.training.test_plan import NEEDED
from tests.training.test_run import SHAPES, assert_same_run, at_step, lines, write_prompts

PROMPTS = [f"{i} " * 3 for i in range(8)]


@pytest.fixture(scope="module")
def settings(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    files = {"data": write_prompts(folder / "p.jsonl", 8), "store": folder / "store"}
    own = {"kind": "mtp", "window": 9, "mlp_width": 128, "steps": 300, "eval_every": 999}
    return {"target": tiny_folder, **files, **SHAPES, **own}


@pytest.fixture(scope="module")
def learnt(settings, tmp_path_factory):
    train(**settings, out=(out := tmp_path_factory.mktemp("mtp")))
    return out


def test_eight_rows_are_learnt_by_heart(plain, learnt):
    """Three passes are trained, and rounds reach past them. The replay has the same rounds."""
    engine = plain.with_drafter(learnt, nodes=7)
    replies = engine.generate_many(PROMPTS, max_new_tokens=17)
    assert np.mean([count for reply in replies for count in reply.rounds]) > 4
    prompts, answers = list(map(plain.encode, PROMPTS)), [reply.tokens for reply in replies]
    recording = record(plain, prompts, engine.drafter.taps, 0, answers=answers, max_new_tokens=17)
    for index, reply in enumerate(replies):
        rounds, passes = Replayer(engine, recording).rounds_and_passes(index)
        assert rounds == reply.rounds
        assert all(emitted - 1 <= count <= 7 for emitted, count in zip(rounds, passes, strict=True))


def test_a_new_head_starts_from_the_fit_of_the_next_state(plain):
    """On states that follow from the token before, it knows the next one untrained."""
    target, random = plain.target, np.random.default_rng(0)
    recipe = check_recipe(NEEDED | {"kind": "mtp", "steps": 1})
    config, tokens = make_plan(recipe, target.config, None).drafter(target.config), np.arange(256)
    embedded = np.asarray(target.embed(jnp.asarray(tokens[None])))[0]
    states, sample = embedded @ random.normal(size=(48, 48)).astype("f4"), np.tile(tokens, 20)
    steps = Steps(sample, random.normal(size=(len(sample), 48)).astype("f4"), states[sample])
    start = fresh_head(tensor_shapes(config), target, tokens, steps, 0)
    head = MTP(GivenWeights(XLA, jax.tree.map(jnp.asarray, scaled(*start))), config, Search(4))
    head.tabulate(target, None)
    state = head.init_state(256, 8)._replace(hidden=jnp.asarray(steps.before[-256:]))
    cache = Cache((), jnp.ones(256, jnp.int32))
    logits = head.draft_path(state, target, cache, jnp.asarray(tokens[:, None]))[0][:, 0]
    expected = target.logits(jnp.asarray(states[None]))[0].argmax(axis=-1)
    assert np.mean(logits.argmax(axis=-1) == expected) > 0.7


def test_training_unrolls_the_passes_of_decoding(plain, learnt):
    target, decoding = plain.target, plain.with_drafter(learnt, nodes=7).drafter
    files = open_drafter(learnt, target.config, None)
    drafter = MTP(StoredWeights(XLA, files.tensors), files.config, Search(7))
    drafter.tabulate(target, None, training=True)
    x, _ = jax.jit(MTP.unrolled, static_argnums=3)(drafter, target, batch_of(target, (3,)), 2)
    request, follow = (core.Sampler.create(), core.Stop.create(264, 5)), jax.jit(MTP.draft_path)
    for row, text in enumerate(TEXTS):
        for place, anchor in enumerate(ANCHORS[row]):
            state = prefilled(target, decoding, *request, *padded([text[:anchor]]), 64)
            # Prefill has paired the last state with the target's own choice, which is not read.
            path = jnp.array([text[anchor : anchor + 2]], jnp.int32)
            expected, _ = follow(decoding, state.draft, target, state.cache, path)
            found = target.logits(x[row, place][None], norm=drafter.norm.operand)
            np.testing.assert_allclose(found, expected, atol=1e-3)


@THOROUGH
def test_a_run_resumes(settings, learnt, tmp_path):
    stop = at_step(7, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(**settings, out=tmp_path, progress=stop)
    train(**settings, out=tmp_path)
    assert_same_run(tmp_path, learnt)


@THOROUGH
def test_a_built_in_head_is_fine_tuned_and_keeps_its_layout(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from tests.support.mtp import write_with_head

    # Measuring would compile decoding with this head, which other tests cover.
    monkeypatch.setattr(acceptance, "measure", lambda *_: acceptance.summarise([1], 3))
    write_with_head(target := tmp_path / "target", "qwen3_5_moe", separate=True)
    files = {"data": write_prompts(tmp_path / "p.jsonl", 4), "store": tmp_path / "store"}
    own = {"kind": "mtp", "init": "mtp", "steps": 20, "unroll": 2, "remat": True}
    train(target=target, out=(out := tmp_path / "out"), **SHAPES | files | own)
    losses = [line["loss"] for line in lines(out) if "loss" in line]
    assert losses[-1] < 0.9 * losses[0]

    before = {k: v for k, v in load_file(target / "model.safetensors").items() if k[:4] == "mtp."}
    after = load_file(out / "model.safetensors")
    assert after.keys() == before.keys()
    for name, old in before.items():  # Each has moved, and is still itself.
        new = np.float32(after[name])
        assert 0 < np.linalg.norm(new - old) < 0.6 * np.linalg.norm(old), name
    config = json.loads((out / "config.json").read_text())
    assert config["architectures"] == ["Qwen3_5MoeMTP"]
    assert config["text_config"] == json.loads((target / "config.json").read_text())["text_config"]
    assert specjax.load(target, out, nodes=63).drafter.depth == 7


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "mtp", "layers": 2}, "layers would have no effect on this MTP drafter"),
        ({"kind": "mtp", "taps": [1]}, "taps would have no effect"),
        ({"kind": "mtp", "modes": 2}, "needs --kind mfd"),
        ({"kind": "mtp", "block_size": 3, "unroll": 3}, "runs only 2 passes"),
        ({"unroll": 2}, "needs --kind mtp"),
    ],
)
def test_settings_without_effect_are_refused(plain, given, message):
    with pytest.raises(SpecjaxError, match=message):
        make_plan(check_recipe(NEEDED | given), plain.target.config, None)


def test_the_two_families_do_not_start_from_each_other(plain, learnt, drafter_folder):
    for init, kind in ((learnt, "dflash"), (drafter_folder, "mtp")):
        files = open_drafter(init, plain.target.config, None)
        with pytest.raises(SpecjaxError, match="has no place for its weights"):
            make_plan(check_recipe(NEEDED | {"kind": kind}), plain.target.config, files)
