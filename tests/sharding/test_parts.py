"""What needs no second device: parts of tensors, and the names of meshes and of hosts."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.checkpoints.files import Checkpoint
from specjax.cli.hosts import VARIABLE, join_hosts
from specjax.sharding.mesh import make_mesh
from tests.support.checkpoints import write_json
from tests.targets.test_expert_layouts import QUANTIZATION, quantise, save

SHAPE = (3, 21, 37)  # The last blocks are short.


def stored(folder):
    values = np.random.default_rng(0).standard_normal(SHAPE).astype(ml_dtypes.bfloat16)
    save(folder, quantise({"first": values[0, 0], "plain": values, "fp8_proj": values})[0])
    write_json(folder / "config.json", {"quantization_config": QUANTIZATION})
    return Checkpoint(folder).tensors()


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("parts"))


def spans(size):
    ends = st.sets(st.integers(0, size), min_size=2, max_size=2)
    return ends.map(lambda pair: slice(*sorted(pair)))


@settings(max_examples=40)
@given(index=st.tuples(*map(spans, SHAPE)), name=st.sampled_from(["plain", "fp8_proj"]))
def test_a_part_of_a_tensor(tensors, index, name):
    part, whole = tensors[name].read_part(index, "bfloat16"), tensors[name].read("bfloat16")
    np.testing.assert_array_equal(part, whole[index], strict=True)


def test_a_part_of_a_file_that_was_cut(tmp_path):
    tensor = stored(tmp_path)["plain"]
    tensor.path.write_bytes(tensor.path.read_bytes()[: tensor.offset + 100])
    with pytest.raises(SpecjaxError, match="was cut while"):
        tensor.read_part((slice(0, 1),) * 3)


@pytest.mark.parametrize(
    "mesh",
    ["", "4", "model=0", "model=1,model=1", "tensor=1", {}, {"model": 1.0}, {"data": True}, 1, [1]],
    ids=repr,
)
def test_a_malformed_mesh(mesh):
    with pytest.raises(SpecjaxError, match="as in 'data=2,model=4'"):
        make_mesh(mesh)


def test_a_mesh_that_is_too_large():
    with pytest.raises(SpecjaxError, match="needs 4096 devices"):
        make_mesh({"data": 64, "model": np.int64(64)})


@pytest.mark.parametrize("text", ["localhost", "localhost:0,2,0", "localhost:70000,2,1", "a:1,2,2"])
def test_malformed_hosts(text, monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("connected"))
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(SpecjaxError, match=f"{VARIABLE} must be"):
        join_hosts()
