"""Recipes, the defaults that complete them, the estimates, and the clock's schedule."""

import tomllib
from pathlib import Path

import pytest

from specjax import SpecjaxError
from specjax.settings import Settings
from specjax.targets import read_target_config
from specjax.training import acceptance, estimate, fit
from specjax.training.outputs.checkpoints import Position
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from specjax.training.schedule import rate_at
from tests.support.checkpoints import TARGET
from tests.support.oracle import knowing

NEEDED = {"target": "t", "data": "d", "out": "o"}
QWEN = read_target_config(
    Settings(
        {
            **TARGET,
            **{"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36},
            **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
            **{"vocab_size": 151936, "tie_word_embeddings": True},
        },
        "target",
    )
)


def planned(platform="gpu", **settings):
    return make_plan(check_recipe(NEEDED | settings), QWEN, None, platform)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out": None}, "--out DIR"),
        ({"minutes": 3, "steps": 5}, "Choose one budget"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"steps": 0}, "steps must be"),
        ({"steps": True}, "steps must be"),
        ({"kind": "eagle"}, "kind must be dflash"),
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"temperature": -1}, "temperature must be"),
        ({"chat_template_kwargs": {"day": {1}}}, "must fit JSON"),
        ({"init": "x", "layers": 3}, "layers would have no effect"),
        ({"gamma": 3}, "gamma would have no effect"),
        ({"labels": "hard", "label_temperature": 1}, "label_temperature would have no effect"),
        ({"taps": [36]}, "numbered 0 to 35"),
        ({"mask_token_id": 151936}, "mask_token_id"),
        ({"draft_vocabulary": 200_000}, "draft_vocabulary must be"),
        ({"max_prompt_tokens": 4000, "max_new_tokens": 100}, "limit of 4096"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SpecjaxError, match=message):
        planned(**settings)


def test_defaults_follow_the_budget_and_the_device():
    short, long, cpu = (
        planned(minutes=10),
        planned(minutes=20_000),
        planned("cpu", minutes=10, kind="dflash"),
    )
    assert short.config["num_hidden_layers"] < long.config["num_hidden_layers"] == 5
    assert cpu.examples < short.examples < long.examples
    assert cpu.config["block_size"] < short.config["block_size"] == 16
    assert (cpu.draft_vocabulary, short.draft_vocabulary) == (4096, 0)
    assert max(short.config["dflash_config"]["target_layer_ids"]) == 34


def test_a_short_run_trains_a_small_head_unless_its_settings_ask_for_blocks():
    def kind(platform="cpu", **settings):
        return planned(platform, **settings).drafter(QWEN).kind

    short, given = planned("cpu", minutes=10), planned("cpu", unroll=6, learning_rate=0.1)
    assert (kind(minutes=10), short.unroll, short.answer_share) == ("mtp", 2, 0.55)
    assert (given.drafter(QWEN).depth, given.unroll, given.learning_rate) == (6, 6, 0.1)
    assert kind(labels="hard") == "mtp"
    others = kind(steps=5), kind(layers=1), kind(kind="dflash"), kind("gpu", minutes=10)
    assert set(others) == {"dflash"}


def test_the_recipes_are_valid_and_the_papers_drafter_has_its_size():
    recipes = {
        path.stem: check_recipe(NEEDED | tomllib.loads(path.read_text()))
        for path in (Path(__file__).parents[2] / "configs/train").glob("*.toml")
    }
    plan = make_plan(recipes["qwen3-4b"], QWEN, None, "gpu")
    assert estimate.drafter_size(plan, QWEN) == 537_427_200
    assert (plan.learning_rate, plan.epochs, plan.minutes, plan.examples) == (6e-4, 6, None, None)


def test_what_cannot_fit_is_refused_first(tmp_path):
    with pytest.raises(SpecjaxError, match=r"needs about .* GB"):
        estimate.check_memory(planned(batch=4096), QWEN, "bfloat16")
    arguments = QWEN, "bfloat16", 10**12, 0, tmp_path, tmp_path
    with pytest.raises(SpecjaxError, match="feature cache may take"):
        estimate.check_disk(planned(feature_cache=True), *arguments)
    small = planned("cpu", layers=1, mlp_width=8, taps=[0])
    assert estimate.check_disk(small, *arguments).feature_cache is False
    assert estimate.check_disk(small, QWEN, "bfloat16", 10, *arguments[3:]).feature_cache is True


def test_only_a_budget_of_time_is_sized_for_the_mesh():
    assert planned(steps=9, mesh="data=16") == planned(steps=9)
    one, many = planned(minutes=60), planned(minutes=60, mesh={"data": 5, "model": 2})
    assert many.sequences % 10 == 0 and many.examples == pytest.approx(10 * one.examples, abs=10)
    with pytest.raises(SpecjaxError, match="as in 'data=2,model=4'"):
        planned(mesh="rows=2")


@pytest.mark.parametrize(("devices", "at_once"), [(1, 4), (2, 6), (3, 12), (8, 16), (16, 16)])
def test_devices_share_a_steps_sequences_evenly(devices, at_once):
    assert planned(batch=4, accumulate=3).at_once(devices) == at_once


def test_the_schedule_anneals_within_the_minutes_when_the_machine_slows(monkeypatch):
    now, rates = [0.0], []
    monkeypatch.setattr(fit.time, "monotonic", lambda: now[0])

    class Slowing(fit.Trainer):
        def step(self, state, number, phase):
            now[0] += 40 if number == 0 else 1 if number < 200 else 3
            rates.append(phase.rates[0])
            return state, {"skipped": 0, "anchors": 1, "gradient_norm": 1.0}

    def measure(*_):
        now[0] += 10

    plan = planned(minutes=10)
    hooks = fit.Hooks(lambda *_: None, measure, lambda *_: None, 20, None, None)
    Slowing(plan, plan.setup(QWEN), None, None).fit(None, Position(seconds=100), hooks)
    assert 100 + now[0] + 10 == pytest.approx(600, abs=3)
    peak = rates.index(max(rates))
    assert peak > 5 and rates[peak] > 0.99 and rates[-1] < 0.001
    assert rates[peak:] == sorted(rates[peak:], reverse=True)


def test_a_run_without_a_finite_step_ends_and_saves_nothing():
    class Diverged(fit.Trainer):
        def step(self, state, number, phase):
            return state, {"skipped": 1, "anchors": 1, "gradient_norm": float("nan")}

    plan, saved = planned(steps=100), []
    hooks = fit.Hooks(lambda *_: None, lambda *_: None, lambda *x: saved.append(x), 0, None, 1)
    with pytest.raises(SpecjaxError, match="last 20 steps had no finite loss"):
        Diverged(plan, plan.setup(QWEN), None, None).fit(None, Position(), hooks)
    assert not saved


def test_the_rate_rises_and_follows_a_cosine():
    assert [rate_at(p, 0.04) for p in (0.02, 0.04, 0.52, 1)] == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize("right", [0, 3, 7])
def test_acceptance_counts_the_targets_token(plain, right):
    text = [1, 2, *plain.generate([1, 2], max_new_tokens=40).tokens]
    rounds = knowing(plain, text, right).generate([1, 2], max_new_tokens=25).rounds
    assert acceptance.summarise(rounds, 7) == (right + 1, [1.0] * right + [0.0] * (7 - right))
