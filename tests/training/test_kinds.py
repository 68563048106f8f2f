"""Planning and training the kinds that add to DFlash."""

import json
import logging
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import SpecjaxError
from specjax.cli.recipes import read_recipe
from specjax.drafters.checkpoint import DrafterFiles
from specjax.drafters.losses import Objective
from specjax.training import train
from specjax.training.modes import mode_usage
from specjax.training.plan import make_plan
from specjax.training.recipe import Recipe, check_recipe
from specjax.training.schedule import phase_at
from tests.support.kinds import MODES, write_kind
from tests.support.thorough import THOROUGH
from tests.training.test_plan import NEEDED, planned
from tests.training.test_run import SHAPES, assert_same_run, at_step, lines, write_prompts


@THOROUGH
def test_both_parts_train_from_dflash_and_resume(tiny_folder, drafter_folder, tmp_path):
    settings = SHAPES | {
        **{"target": tiny_folder, "init": drafter_folder, "store": tmp_path / "store"},
        **{"data": write_prompts(tmp_path / "p.jsonl", 4), "steps": 40, "eval_every": 99},
        **{"kind": "mfd+ubtree", "modes": 3, "mode_layer": 1, "default_path": True},
        **{"proposer_share": 0.25, "support": 50, "block_size": 4},
    }
    record = train(**settings, out=(out := tmp_path / "out"))
    steps = [line for line in lines(out) if "loss" in line]
    for stage in (steps[:10], steps[10:]):
        assert stage[-1]["loss"] < 0.9 * stage[0]["loss"]
    assert record["kind"] == "mfd+ubtree" and 1.5 < record["effective_modes"] <= 3
    assert "Modes in use" in (out / "README.md").read_text()
    assert json.loads((out / "config.json").read_text())["dflash_config"]["mode_switch"] == 3
    tensors = load_file(out / "model.safetensors")
    assert all(np.abs(np.float32(tensor)).min(axis=-1).max() > 0 for tensor in tensors.values())

    stop = at_step(7, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train(**settings, out=tmp_path / "broken", progress=stop)
    train(**settings, out=tmp_path / "broken")
    assert_same_run(tmp_path / "broken", out)


def test_ubtree_has_the_papers_two_stages():
    plan = planned(
        **read_recipe(
            str(Path(__file__).parents[2] / "configs/train/qwen3-4b-ubtree.toml"), vars(Recipe())
        )
    )
    objective = Objective("hard", 1.0, plan.position_weights, 7.0, 1, False)
    first, second = (phase_at(x, plan, objective) for x in (0.75 * 0.04, 0.75 + 0.25 * 0.04))
    assert plan.learning_rate * np.array([first.rates, second.rates]) == pytest.approx(
        np.array([[6e-4, 0], [2e-5, 6e-4]])
    )
    assert (first.objective.selects, first.objective.position_weights) == (False, "decay")
    assert (second.objective.selects, second.objective.position_weights) == (True, "uniform")
    assert plan.config["ubtree_config"]["factorizer_hidden_width"] == 1024


def test_defaults_are_the_papers():
    assert (planned(kind="ubtree").temperature, planned(kind="ubtree").support) == (1, 256)
    plan = planned(kind="mfd")
    assert (plan.config["dflash_config"]["num_modes"], plan.anchors) == (8, 64)
    assert plan.temperature is None
    objective = Objective(plan.labels, 1.0, "dpace", 7.0, 2**20, False)
    first, second = (phase_at(at, plan, objective) for at in (0.1, 0.9))
    assert (first.objective.has_modes, first.objective.labels, first.rates[1]) == (False, "soft", 0)
    assert (second.objective.has_modes, second.objective.labels) == (True, "soft")
    assert plan.proposer_anchors == 512


@pytest.mark.parametrize(
    ("parts", "settings", "cause"),
    [
        (None, {"modes": 4}, "it needs --kind mfd"),
        (None, {"kind": "mfd", "support": 9}, "it needs --kind ubtree"),
        (None, {"kind": "mfd", "mode_layer": 9}, "mode_layer is 9"),
        (None, {"kind": "ubtree", "proposer_share": 1}, "from 0 to 0.99"),
        ((MODES, None), {"kind": "mtp"}, "no place for its weights"),
        ((MODES, None), {"modes": 4}, "the drafter of init decides it"),
    ],
)
def test_bad_settings_are_named(plain, tmp_path, parts, settings, cause):
    target = plain.target.config
    init = parts and DrafterFiles(write_kind(tmp_path, *parts), target)
    with pytest.raises(SpecjaxError, match=cause):
        make_plan(check_recipe(NEEDED | settings), target, init)


def test_a_collapse_of_the_modes_shows(caplog):
    caplog.set_level(logging.WARNING)
    assert mode_usage([[3, 1, 0, 2], [1, 3, 4, 2]])["effective_modes"] == 4 and not caplog.text
    assert mode_usage([[9, 0, 0, 0]]) == {"mode_shares": [1, 0, 0, 0], "effective_modes": 1}
    assert "collapsing" in caplog.text
