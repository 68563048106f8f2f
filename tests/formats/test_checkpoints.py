"""Each array of a stored checkpoint lands in its place. The files are never rewritten."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.training.outputs.checkpoints import Checkpoints, Position
from specjax.training.outputs.folder import RunFolder
from specjax.training.recipe import Recipe
from specjax.training.step import Optimizer, TrainState

STORED = Path(__file__).parent / "optimizers"


def after_one_step(name):
    """Every array differs from every other, so one that lands in the wrong place shows."""
    parameters = {"fc.weight": jnp.arange(6.0).reshape(2, 3), "norm.weight": jnp.array([7.0, 8])}
    optimizer = Optimizer(name, 0.1, 0.0, 100.0).build()
    _, moments = optimizer.update(parameters, optimizer.init(parameters), parameters)
    return TrainState(parameters, {"fc.weight": jnp.array([1.0, 2, 3])}, moments, jnp.arange(4))


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_checkpoints(name, tmp_path):
    expected = jax.jit(after_one_step, static_argnums=0)(name)
    folder = shutil.copytree(STORED / name, tmp_path / name)
    state, position = Checkpoints(folder).restore(expected)
    assert position == Position(step=1, progress=0.5, seconds=2.0, skipped=3, anchors=4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), state, expected)

    shutil.rmtree(folder / "1/state")
    with pytest.raises(SpecjaxError, match="is damaged"):
        Checkpoints(folder).restore(expected)


def test_the_record_of_a_run(plain):
    identity = json.loads((STORED / "run.json").read_text())["identity"]
    record = RunFolder(STORED).read(identity, Recipe())
    assert (record.examples, record.plan.steps) == (18, 20)
    assert record.plan.setup(plain.target.config).config.block_size == 8
