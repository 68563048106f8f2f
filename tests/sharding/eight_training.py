"""Training on eight devices. `make test-sharding` runs this file, and the suite does not."""

import math
import shutil
import signal

import jax
import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.sharding.mesh import make_mesh
from specjax.training import acceptance, train
from specjax.training.outputs.checkpoints import Checkpoints
from tests.formats.test_checkpoints import STORED, after_one_step
from tests.sharding.models import write_family, write_step_drafter
from tests.training.test_run import SHAPES, at_step, losses, write_prompts


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Twelve sequences a step, so that eight devices take a full pass and one with padding."""
    # Decoding with each drafter has its own tests, and would double the time of these.
    monkeypatch.setattr(acceptance, "measure", lambda *_: acceptance.summarise([1], 1))
    data = tmp_path / "p.jsonl"
    write_prompts(data, 8, response="One two three, and four five six.")
    files = {"data": data, "store": tmp_path / "store", "keep_answers": True, "answer_batch": None}
    return SHAPES | files | {"batch": 1, "accumulate": 12, "steps": 6}


def test_a_run_moves_between_meshes(settings, tmp_path, monkeypatch):
    settings |= {"target": write_family(tmp_path / "target", "llama"), "kind": "ubtree"}
    settings |= {"layers": 1, "draft_vocabulary": 64}
    train(**settings, out=tmp_path / "one")

    held, save = [], Checkpoints.save

    def noting(self, state, position):
        arrays = jax.tree.leaves((state.parameters, state.optimizer))
        on_one = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in arrays)
        held.append(on_one / sum(x.size for x in arrays))
        save(self, state, position)

    monkeypatch.setattr(Checkpoints, "save", noting)
    settings |= {"out": tmp_path / "moved"}
    for mesh, last in ((None, 1), ("data=8", 3), ({"model": 2}, 5)):
        with pytest.raises(KeyboardInterrupt):
            train(**settings, mesh=mesh, progress=at_step(last, lambda: signal.raise_signal(2)))
    train(**settings)
    np.testing.assert_allclose(losses(tmp_path / "moved"), losses(tmp_path / "one"), rtol=1e-3)
    assert held == pytest.approx([1, 1 / 8, 1 / 2, 1], abs=0.02)


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("qwen3_moe", {"kind": "mfd", "modes": 2, "layers": 1, "optimizer": "adamw"}),
        ("qwen3_5_moe", {"kind": "mtp", "remat": True}),
        ("gemma4", {"kind": "mtp"}),
    ],
    ids=["mfd", "mtp", "assistant"],
)
def test_each_kind_has_the_same_losses(family, own, settings, tmp_path):
    settings |= own | {"target": write_family(tmp_path / "target", family), "feature_cache": False}
    if own["kind"] == "mtp":
        settings["init"] = write_step_drafter(tmp_path / "init", family)
    train(**settings, out=tmp_path / "one")
    train(**settings, out=tmp_path / "eight", mesh="data=2,expert=2,model=2")
    np.testing.assert_allclose(losses(tmp_path / "eight"), losses(tmp_path / "one"), rtol=1e-3)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_a_checkpoint_of_an_earlier_release_opens_on_a_mesh(name, tmp_path):
    expected = jax.jit(after_one_step, static_argnums=0)(name)
    folder = shutil.copytree(STORED / name, tmp_path / name)
    state, _ = Checkpoints(folder).restore(expected, make_mesh("data=3"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), state, expected)
    assert state.parameters["fc.weight"].addressable_data(0).shape == (2, 1)


def test_an_answer_batch_that_the_mesh_does_not_divide():
    with pytest.raises(SpecjaxError, match="answer_batch must be a multiple of 4"):
        train(target="t", data="d", out="o", mesh="data=4", answer_batch=6)
