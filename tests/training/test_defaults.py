"""What a run does unasked: its prompts, its start, the check of its budget, and its verdict."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import SpecjaxError
from specjax.drafters import auto
from specjax.training import budget, train, verdict
from specjax.training.dataset import magpie
from specjax.training.dataset.corpus import Corpus
from specjax.training.job import TrainingJob
from specjax.training.recipe import check_recipe
from tests.support.checkpoints import END, edit_json, write_target
from tests.support.kinds import SELECTOR, write_kind
from tests.support.thorough import THOROUGH
from tests.training.test_run import FRESH, SHAPES, write_prompts

QUESTIONS = [f"What is the use of thing {number}?" for number in range(200)]
JUNK = [
    "1 + 2 + 3 + 4 =",
    "so so so so so so",
    "Say <|end|> now",
    "Hi",
    "WHAT is the use of thing 0",
]


@pytest.fixture
def settings(tiny_folder, tmp_path):
    files = {"out": tmp_path / "out", "store": tmp_path / "store"}
    return {"target": str(tiny_folder), **files, **SHAPES, "max_prompt_tokens": 80}


@pytest.fixture
def written(monkeypatch):
    """A target that writes some junk, and then the questions. Returns what it was asked."""
    asked = []

    def generate_each(engine, prompts, seed, **options):
        asked.append((engine.model.tokenizer.spell(prompts[0]), options["temperature"]))
        for number in range(seed, seed + len(prompts)):
            text = [QUESTIONS[0], *JUNK, "cut off", *QUESTIONS[1:]][number]
            reason = "length" if text == "cut off" else "stop"
            yield SimpleNamespace(tokens=[*text.encode(), END], finish_reason=reason)

    monkeypatch.setattr(specjax.Engine, "generate_each", generate_each)
    return asked


def prompts_of(job):
    texts = (job.tokenizer.spell(row.tokens.tolist()) for row in job.store.examples.rows())
    return [text.split("user\n")[1].split("<|")[0] for text in texts]


def test_without_data_the_target_writes_prompts_less_junk_and_repeats(
    settings, written, monkeypatch
):
    monkeypatch.setattr(magpie, "MIXED_TOPICS", ("",) * 8 + ("Say: ",))
    job = TrainingJob(check_recipe(settings | {"steps": 1, "examples": 5, "held_out": 2}))
    found = prompts_of(job)
    assert [text.removeprefix("Say: ") for text in found] == QUESTIONS[:7] != found
    assert job.description()["written_prompts"] == 7
    assert written[0][0].endswith("user\n") and written[0][1] == 0.9
    written.clear()
    again = TrainingJob(check_recipe(settings | {"steps": 9, "examples": 5, "held_out": 2}))
    assert prompts_of(again) == found and not written


def test_small_data_is_topped_up_and_is_both_trained_on_and_held_out(settings, written, tmp_path):
    settings |= {"data": write_prompts(tmp_path / "p.jsonl", 8), "minutes": 0.01, "held_out": 4}
    own = prompts_of(TrainingJob(check_recipe(settings | {"write_prompts": False})))
    assert len(own) == 8 and not written
    found = prompts_of(TrainingJob(check_recipe(settings)))
    assert found[:6] + found[-2:] == own and found[6:-2] == QUESTIONS[: len(found) - 8] != []


def test_a_target_without_a_template_needs_data(settings, tmp_path):
    edit_json(write_target(tmp_path / "base") / "tokenizer_config.json", chat_template=None)
    with pytest.raises(SpecjaxError, match="only under a chat template"):
        train(**settings | {"target": tmp_path / "base", "steps": 1})
    assert not magpie.is_junk("请解释一下为什么天空是蓝色的")


@pytest.fixture
def known(tiny_folder, tmp_path, monkeypatch, settings):
    """A UBTree drafter that auto takes for the target."""
    folder = write_kind(tmp_path / "known", selector=SELECTOR)
    monkeypatch.setitem(auto.PUBLISHED, str(tiny_folder), str(folder))
    settings |= {"data": write_prompts(tmp_path / "p.jsonl", 20), "steps": 1, "block_size": None}
    return folder


def test_the_start_is_autos_drafter_unless_the_settings_rule_it_out(settings, known):
    def start(**more):
        job = TrainingJob(check_recipe(settings | more))
        return job.description()["init"], job.record.plan.drafter(job._files.config).kind

    assert start() == start(init="auto") == ("known", "ubtree")
    assert start(kind="mfd") == ("known", "mfd")
    assert start(init="none") == start(**FRESH) == (None, "dflash")
    assert start(kind="mtp", block_size=4) == (None, "mtp")
    with pytest.raises(SpecjaxError, match="does not suit these settings"):
        start(init="auto", kind="mtp")
    begun = TrainingJob(check_recipe(settings | {"init": "none"}))
    settings["out"].mkdir()
    begun.folder.write(begun.record)
    assert start() == (None, "dflash")  # A run from scratch resumes so.


@pytest.mark.parametrize("limits", [(0, 1e9), (1e9, 0)])
def test_a_run_keeps_its_kind_whether_or_not_it_is_now_short(settings, monkeypatch, limits):
    def job(most_tokens, **more):
        monkeypatch.setattr("specjax.training.short_run._MOST_TOKENS", most_tokens)
        return TrainingJob(check_recipe(settings | {"minutes": 0.001, "layers": None} | more))

    monkeypatch.setattr("specjax.training.plan._TINY_TARGET", 1)
    first = job(limits[0])
    first.folder.path.mkdir()
    first.folder.write(first.record)
    assert job(limits[1]).record.plan == first.record.plan
    anew = job(limits[1], out=settings["out"].with_name("new"))
    assert anew.record.plan.unroll != first.record.plan.unroll


def test_a_start_that_training_harms_is_kept(settings, known, monkeypatch):
    from specjax.training import acceptance

    figures = iter([2.0, 1.0, 2.0])
    monkeypatch.setattr(acceptance, "measure", lambda *_: acceptance.Acceptance(next(figures), []))
    result = train(**settings, learning_rate=0.1)
    assert result["kept_start"] and result["tokens_per_round"] == 2
    assert result["verdict"].startswith("No verdict")
    before, after = (load_file(f / "model.safetensors") for f in (known, settings["out"]))
    assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("changes", [{"block_size": 6}, {"kind": "dflash"}])
def test_a_selector_grows_with_the_block_or_is_left_behind(settings, known, plain, changes):
    from specjax.training.state import Initializer

    job = TrainingJob(check_recipe(settings | changes))
    corpus = SimpleNamespace(sample_taps=lambda rows: np.ones((2, 144), "f4"))
    state = Initializer(job.record.plan, plain.target, job.init, corpus, 1).state()
    name, stored = "ubtree_selector.depth_conditioner.unary_log_scale", job.init.first_tensors()
    if "kind" in changes:
        assert state.parameters.keys() == {key for key in stored if "selector" not in key}
    else:
        np.testing.assert_array_equal(state.parameters[name], stored[name][[0, 1, 2, 2, 2]])


def test_too_few_minutes_are_refused_with_the_number_that_is_needed(settings, known, monkeypatch):
    settings |= {"steps": None, "write_prompts": False, "init": "none"}
    monkeypatch.setattr(budget, "measured_speed", lambda precision: 1e7)
    with pytest.raises(SpecjaxError, match=r"Give --minutes \d+ or more") as refusal:
        train(**settings, minutes=3)
    assert not settings["out"].exists()
    needed = int(str(refusal.value).split("--minutes ")[1].split()[0])
    TrainingJob(check_recipe(settings | {"minutes": needed})).prepare()
    with pytest.raises(SpecjaxError, match="too few"):
        TrainingJob(check_recipe(settings | {"minutes": needed - 1})).prepare()


@pytest.mark.parametrize(
    ("new", "auto", "gain", "start"),
    [
        ([2, 1.8, 2.2], [1.5, 1.4, 1.6], [0.3, 0.2, 0.4], "Use --drafter 'my own' --also lookup:"),
        ([1.04, 0.9, 1.2], [0.9, 0.8, 1.0], [0.1, 0.05, 0.2], "Keep the default, auto"),
        ([1.6, 1.4, 1.8], [1.5, 1.4, 1.6], [0.05, -0.1, 0.2], "Keep the default, auto"),
        ([0.8, 0.7, 0.9], [0.8, 0.7, 0.9], [0, -0.1, 0.1], "Use --drafter none"),
    ],
)
def test_the_verdict_names_the_new_drafter_only_if_it_is_shown_to_win(new, auto, gain, start):
    speeds = {"prompts": 12, "new": new, "auto": auto, "gain": gain}
    assert verdict.sentence(speeds, "my own").startswith(start)


@THOROUGH
def test_a_whole_run_without_data_for_a_quantised_target(shared, tmp_path):
    shutil.copytree(shared / "golden/qwen3", tmp_path / "target")
    given = {"target": tmp_path / "target", "out": tmp_path / "out", "store": tmp_path / "store"}
    sizes = {"examples": 12, "held_out": 6, "max_prompt_tokens": 64, "max_new_tokens": 16}
    result = train(**given, **sizes, steps=2, quantize="int8", layers=1, block_size=4, nodes=3)
    assert (result["data"], result["written_prompts"], result["quantize"]) == ([], 18, "int8")
    assert result["speeds"]["prompts"] == 6 and "held-out prompts" in result["verdict"]
    assert str(tmp_path) not in json.dumps(result)
    with pytest.raises(SpecjaxError, match="quantize"):
        train(**given, **sizes, steps=2, layers=1, block_size=4, nodes=3)


def test_a_rare_token_must_recur_to_take_the_place_of_a_common_one():
    counts = np.zeros((2, 50_000))
    counts[0, [40_000, 45_000]] = 1, 3
    corpus = SimpleNamespace(_counts=lambda rows: counts)
    tokens, share = Corpus.commonest_tokens(corpus, 1, 4000)
    assert (tokens.tolist(), share) == ([*range(3999), 45_000], 0.75)
