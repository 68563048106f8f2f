import importlib
import json
import shutil
import tomllib
from pathlib import Path

import pytest

from specjax import SpecjaxError
from specjax.evaluation import experiment, report
from specjax.evaluation.replay import record, replay
from specjax.evaluation.speed import time_rounds
from specjax.training.recipe import check_recipe
from tests.evaluation.conftest import PROMPTS, TAPS
from tests.support.checkpoints import edit_tensors
from tests.support.thorough import THOROUGH

RECIPE = """
[train]
target = "TARGET"
dtype = "float32"
minutes = 2
examples = 9
[drafters.first]
[drafters.second]
seed = 1
[[rows]]
name = "A"
drafter = "first"
[[rows]]
name = "B"
drafter = ["second"]
over = "A"
temperatures = [1]
"""


def read(recipe, folder):
    return experiment.read_experiment(
        tomllib.loads(recipe), folder, ["data"], folder, (0.0, 1.0), check_recipe
    )


@THOROUGH
def test_one_command_makes_the_table_and_redoes_only_what_changed(
    engine, small_target, small_drafter, tmp_path, capsys, monkeypatch
):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(str, PROMPTS)))
    recipe = RECIPE.replace("TARGET", str(small_target)).replace("minutes", "steps")
    (tmp_path / "recipe.toml").write_text(recipe)
    for name in ("first", "second"):
        shutil.copytree(small_drafter, tmp_path / "drafters" / name)
    script = importlib.import_module("eval.methods.__main__")
    monkeypatch.setattr(script, "train", lambda **settings: {"steps": 1234})
    monkeypatch.setattr(script, "prepare_for_training", lambda: None)

    def run(*flags):
        files = [
            tmp_path / "recipe.toml",
            "--out",
            tmp_path,
            "--prompts",
            tmp_path / "prompts.jsonl",
        ]
        sizes = ["--nodes", 15, "--max-new-tokens", 60, "--anchors", 20, "--data", "data"]
        assert script.main([*map(str, [*files, *sizes, *flags])]) == 0
        return json.loads((tmp_path / "table.json").read_text())["cells"], *capsys.readouterr()

    cells, table, _ = run("--only", "train")
    assert (cells, table.count("1,234")) == ([], 2)
    cells, table, _ = run()
    assert [(cell["row"], cell["temperature"]) for cell in cells] == [("A", 0), ("A", 1), ("B", 1)]
    replies = engine.generate_many(PROMPTS, temperature=1, max_new_tokens=60, seed=0)
    last, timing = cells[2], cells[2]["timing"]
    assert last["tokens_per_round"] == 5 * 59 / sum(len(reply.rounds) for reply in replies)
    assert last["chimera_count"]["nodes"] == 20 * 15
    assert last["speedup"] == pytest.approx(
        last["tokens_per_round"] * timing["plain_token_seconds"] / timing["round_seconds"]
    )
    assert timing["same_text"] == timing["same_rounds"] == timing["prompts"] > 0
    assert "+0.0% [+0.0%, +0.0%] over A" in table
    assert "differ" not in table and "B over A" in (tmp_path / "gains.svg").read_text()
    assert run() == (cells, table, run("--only", "rounds")[2])

    def negate(tensors):
        tensors["norm.weight"] = -tensors["norm.weight"]

    edit_tensors(tmp_path / "drafters" / "second", negate)
    changed, _, log = run()
    assert changed[:2] == cells[:2]
    assert changed[2]["gains"]["A"]["value"] != 0
    work = [line.split(",")[0] for line in log.splitlines() if line.startswith(("Re", "Timing"))]
    assert work == ["Replaying B", "Timing B"]


def test_a_timing_reports_where_decoding_left_the_replay(engine):
    options, plain = {"temperature": 1, "max_new_tokens": 20}, engine.with_drafter(None)
    recording = record(engine, PROMPTS, TAPS, 0, **options)
    rounds = replay(engine, recording)
    rounds[0] = rounds[1] = [19]
    recording.tokens[-1] += 1
    timing = time_rounds(engine, plain, recording, rounds, 1e9, 0, options)
    assert timing[2:] == (5, 4, 3)
    cell = {"row": "A", "nodes": 15, "temperature": 1.0, "timing": timing._asdict()}
    assert "differ in A (15 nodes, temperature 1)" in report._agreement([cell])
    assert time_rounds(engine, plain, recording, rounds, 1e-9, 0, options).prompts == 1


def test_every_answer_is_written_before_the_clock_starts(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(experiment.jax, "clear_caches", lambda: None)

    def train(out, init=None, steps=None, minutes=None, temperature=None, **settings):
        calls.append((steps, minutes, temperature, init))
        Path(out).mkdir(parents=True, exist_ok=True)
        Path(out, "training.json").write_text('{"finished": true}')

    (tmp_path / "start").mkdir()
    study = read(RECIPE + '[drafters.hot]\ntemperature = 1.0\ninit = "start"', tmp_path)
    study.train(train)
    study.train(train)
    hot = (1.0, str(tmp_path / "start"))
    timed = [(None, 2, None, "none"), (None, 2, None, "none"), (None, 2, *hot)]
    assert calls == [(1, None, None, "none"), (1, None, *hot), *timed, *timed]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('target = "TARGET"', "", "names no target"),
        ("examples = 9", "", "give minutes and examples"),
        ("seed = 1", "sed = 1", "second: Unknown setting sed"),
        ("seed = 1", 'dtype = "bfloat16"', "dtype is decided outside"),
        ("drafters.first", 'drafters."../first"', "names a folder"),
        ('"first"', '"third"', "drafter must be"),
        ('name = "B"', 'name = "A"', "Two rows"),
        ('name = "B"', "", "no name"),
        ('over = "A"', 'over = ["C"]', "other rows"),
        ('over = "A"', "widht = 1", "widht"),
        ('over = "A"', "nodes = 1", "nodes is decided outside"),
        ("[1]", "[0.7]", "temperatures must be"),
        ('name = "A"', 'name = "A"\ntemperatures = 0', "share no temperature"),
    ],
)
def test_a_mistake_is_named_before_training(tmp_path, old, new, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(RECIPE.replace(old, new), tmp_path)
