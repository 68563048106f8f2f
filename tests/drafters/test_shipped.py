"""What `"auto"` chooses, for the drafter and for its nodes."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import specjax
from specjax.drafters import DFlash, Lookup, auto
from specjax.drafters import load as drafting
from tests.support import slow
from tests.support.checkpoints import edit_tensors, write_drafter, write_json, write_target
from tests.support.core import best_tree


def test_the_package_holds_a_finished_drafter_of_at_most_20_mb():
    (folder,) = auto.SHIPPED.iterdir()
    assert sum(path.stat().st_size for path in folder.iterdir()) < 20e6
    assert json.loads((folder / "training.json").read_text())["finished"]


def test_auto_knows_a_target_by_its_weights(plain, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(auto, "SHIPPED", tmp_path / "shipped")
    folder = write_drafter(tmp_path / "shipped/tiny")
    record = {"format": 1, "target_fingerprint": plain.target.fingerprint()}
    write_json(folder / "training.json", record)
    copy = write_target(tmp_path / "copy")
    union = specjax.load(copy).drafter
    assert [type(member) for member in union.members] == [DFlash, Lookup] and union.noise_aware
    union = plain.with_drafter(["lookup", "auto"], noise_aware=False).drafter
    assert [type(member) for member in union.members] == [Lookup, DFlash] and not union.noise_aware
    assert not caplog.text

    edit_tensors(copy, lambda tensors: tensors["model.norm.weight"].put(0, 3))
    tuned = specjax.load(copy)
    assert isinstance(tuned.drafter, Lookup)
    assert isinstance(tuned.with_drafter(folder).drafter, DFlash)
    assert "trained for another target" in caplog.text


@pytest.mark.parametrize("text", ['{"epochs": 3}', '{"format": 2}'])
def test_another_tools_training_json_stops_no_drafter(plain, tmp_path, text):
    (write_drafter(tmp_path) / "training.json").write_text(text)
    assert isinstance(plain.with_drafter(tmp_path).drafter, DFlash)


def test_a_cut_training_json_is_refused(plain, tmp_path):
    (write_drafter(tmp_path) / "training.json").write_text("[1")
    with pytest.raises(specjax.SpecjaxError, match=r"training\.json is cut"):
        plain.with_drafter(tmp_path)


def test_only_automatic_nodes_leave_out_unlikely_paths(plain, drafter_folder, monkeypatch):
    monkeypatch.setattr(drafting, "row_cost", lambda implementation: 0.1)
    floors = [
        plain.with_drafter(drafter_folder, **given).drafter.search.floor
        for given in ({}, {"nodes": 15}, {"width": 1})
    ]
    assert floors == [pytest.approx(math.log(0.2)), -math.inf, -math.inf]

    logits = 4 * np.random.default_rng(0).standard_normal((4, 20), np.float32)
    tree = best_tree(jnp.array([0]), jnp.array(logits[None]), 15, None, floors[0])
    scores, best = log_softmax(logits, axis=-1), slow.best_first(logits, 15)
    likely = {path for path in best if scores[range(len(path)), path].sum() > floors[0]}
    assert set(slow.paths_of(tree)) == likely and 1 < len(likely) < 15
