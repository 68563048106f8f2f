"""The layer of experts from stored tensors: both layouts, the shared expert, and FP8."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import specjax
from pallas_kernels import Backend, Norm, Routing, default_implementation
from specjax.checkpoints.files import Checkpoint, check_tensors
from specjax.checkpoints.quantization import check_quantization
from specjax.checkpoints.stored import StoredWeights
from specjax.checkpoints.weights import GivenWeights, Inventory
from specjax.errors import SpecjaxError
from specjax.layers.experts import Experts, ExpertsConfig
from specjax.settings import Settings
from tests.support.checkpoints import edit_json, write_json, write_target
from tests.support.thorough import THOROUGH
from tests.targets.test_layouts import MEASURE

HIDDEN, FP8, BLOCK = 24, ml_dtypes.float8_e4m3fn, (8, 16)
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(BLOCK)}
QWEN = ExpertsConfig(Routing(4, 2, shared_gate=True), 20, shared_width=50)
LING = ExpertsConfig(
    Routing(8, 3, sigmoid=True, scale=2.5, groups=4, groups_kept=2), 20, limit=0.3,
    shared_width=20, shared_name="shared_experts", shared_limit=0.6,
)  # fmt: skip
run = jax.jit(lambda layer, x: layer(x, Norm(jax.numpy.ones(HIDDEN), 0.0), jax.numpy.array([9])))


def rerouted(config, **changes):
    return dataclasses.replace(config, router=dataclasses.replace(config.router, **changes))


def separate_tensors(config, hidden=HIDDEN):
    shapes = {"gate.weight": (config.count, hidden)}
    widths = {f"experts.{expert}": config.width for expert in range(config.count)}
    if config.shared_width:
        widths[config.shared_name] = config.shared_width
    for name, width in widths.items():
        shapes |= {f"{name}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")}
        shapes[f"{name}.down_proj.weight"] = (hidden, width)
    if config.router.shared_gate:
        shapes["shared_expert_gate.weight"] = (1, hidden)
    if config.router.sigmoid:
        shapes["gate.expert_bias"] = (config.count,)
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, "f4") / 4 for name, shape in shapes.items()}


def fuse(tensors, count):
    rest = dict(tensors)
    gate, up, down = (
        np.stack([rest.pop(f"experts.{expert}.{part}_proj.weight") for expert in range(count)])
        for part in ("gate", "up", "down")
    )
    return rest | {"experts.gate_up_proj": np.hstack([gate, up]), "experts.down_proj": down}


def mix_by_hand(tensors, config, x):
    """One token, from separate tensors."""

    def sigmoid(values):
        return 1 / (1 + np.exp(-values))

    def mlp(name, limit):
        gate, up = (tensors[f"{name}.{part}_proj.weight"] @ row for part in ("gate", "up"))
        limit = limit or np.inf
        inner = np.minimum(gate * sigmoid(gate), limit) * up.clip(-limit, limit)
        return tensors[f"{name}.down_proj.weight"] @ inner

    row = x / np.sqrt(np.mean(x * x))
    logits = tensors["gate.weight"] @ row
    scores = sigmoid(logits) if config.router.sigmoid else np.exp(logits) / np.exp(logits).sum()
    merit = (scores + tensors.get("gate.expert_bias", 0)).reshape(config.router.groups, -1)
    merit[np.argsort(np.sort(merit)[:, -2:].sum(axis=1))[: -config.router.groups_kept]] = -np.inf
    picked = np.argsort(merit.ravel())[-config.router.active :]
    weights = (
        config.router.scale * scores / (scores[picked].sum() if config.router.renormalize else 1)
    )
    shared = mlp(config.shared_name, config.shared_limit)
    if config.router.shared_gate:
        shared *= sigmoid(tensors["shared_expert_gate.weight"] @ row)
    return x + shared + sum(weights[e] * mlp(f"experts.{e}", config.limit) for e in picked)


def check_layer(layer, tensors, config):
    x = np.random.default_rng(1).standard_normal((1, 9, HIDDEN), "f4")
    expected = [mix_by_hand(tensors, config, row) for row in x[0]]
    np.testing.assert_allclose(run(layer, x)[0], expected, atol=2e-5)


@pytest.mark.parametrize("config", [QWEN, rerouted(QWEN, renormalize=False), LING])
@pytest.mark.parametrize("fused", [False, True])
def test_both_layouts_ask_for_their_tensors_and_mix_alike(config, fused):
    tensors = separate_tensors(config)
    stored = fuse(tensors, config.count) if fused else tensors
    wanted = Inventory(stored)
    Experts(wanted, HIDDEN, config)
    assert wanted.shapes == {name: tensor.shape for name, tensor in stored.items()}
    weights = GivenWeights(Backend("float32", default_implementation()), stored)
    check_layer(Experts(weights, HIDDEN, config), tensors, config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"groups": 3}, "8 experts cannot form 3 equal groups"),
        ({"groups": 8}, "groups of two or more"),
        ({"groups_kept": 5}, "of which 5 are kept"),
        ({"active": 5}, "cannot pick 5 of 4 eligible"),
    ],
)
def test_routing_that_cannot_be(changes, cause):
    with pytest.raises(SpecjaxError, match=cause):
        rerouted(LING, **changes)


def save(folder, tensors):
    """safetensors' own writer knows no FP8."""
    kinds = {
        "float32": "F32", "bfloat16": "BF16", "int32": "I32",
        "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    }  # fmt: skip
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": kinds[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.tobytes() for tensor in tensors.values())


def spread(scales, shape, block=BLOCK):
    whole = scales.astype("f4").repeat(block[0], axis=-2).repeat(block[1], axis=-1)
    return whole[..., : shape[-2], : shape[-1]]


def quantise(tensors, scale_type="f4"):
    """What is stored, and the values that it stands for. Only projections are quantised."""
    stored, values, random = dict(tensors), dict(tensors), np.random.default_rng(2)
    for name, tensor in tensors.items():
        if "_proj" in name:
            blocks = (*tensor.shape[:-2], *-(-np.array(tensor.shape[-2:]) // BLOCK))
            scales = stored[f"{name}_scale_inv"] = random.uniform(0.01, 0.1, blocks).astype(
                scale_type
            )
            stored[name] = (tensor.astype("f4") / spread(scales, tensor.shape)).astype(FP8)
            values[name] = stored[name].astype("f4") * spread(scales, tensor.shape)
    return stored, values


def read_layer(folder, stored, quantization=QUANTIZATION):
    save(folder, stored)
    write_json(folder / "config.json", {"quantization_config": quantization})
    tensors = Checkpoint(folder).tensors()
    Experts(wanted := Inventory(tensors), HIDDEN, QWEN)
    check_tensors("it", tensors, wanted.shapes)
    weights = StoredWeights(Backend("float32", default_implementation()), tensors)
    return Experts(weights, HIDDEN, QWEN)


@pytest.mark.parametrize("scale_type", ["f4", ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu])
@pytest.mark.parametrize("fused", [False, True])
def test_fp8_experts(tmp_path, fused, scale_type):
    tensors = separate_tensors(QWEN)
    stored, values = quantise(fuse(tensors, QWEN.count) if fused else tensors, scale_type)
    expected = Experts(
        GivenWeights(Backend("float32", default_implementation()), values), HIDDEN, QWEN
    )
    x = jnp.array(np.random.default_rng(0).standard_normal((1, 9, HIDDEN), "f4"))
    given = x, Norm(jnp.ones(HIDDEN), 1e-6), jnp.array([9])
    np.testing.assert_allclose(read_layer(tmp_path, stored)(*given), expected(*given), 1e-4, 1e-4)


@settings(max_examples=30)
@given(shape=st.tuples(*[st.integers(1, 40)] * 2), block=st.tuples(*[st.integers(1, 20)] * 2))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_code_is_scaled_by_its_own_block_and_rounded_once(
    tmp_path_factory, dtype, shape, block
):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("blocks")
    weight = random.integers(0, 256, (2, *shape), np.uint8).view(FP8)
    scales = random.random((2, *-(-np.array(shape) // block)), "f4")
    expected = (weight.astype("f4") * spread(scales, shape, block)).astype(dtype)
    save(folder, {"stack": weight, "stack_scale_inv": scales})
    stated = QUANTIZATION | {"weight_block_size": block}
    write_json(folder / "config.json", {"quantization_config": stated})
    found = Checkpoint(folder).tensors()["stack"].read(dtype)
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found.astype("f4"), expected.astype("f4"))


UP = "experts.1.up_proj.weight"
SCALES = f"{UP}_scale_inv"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SCALES: None}, f"{SCALES} is missing"),
        ({SCALES: np.ones((2, 1), "f4")}, f"{SCALES} is [2, 1], not [3, 2]"),
        ({SCALES: np.ones((3, 2), "i4")}, f"{SCALES} is I32"),
        ({UP: np.ones((20, HIDDEN), "f4")}, f"Unexpected tensors: {SCALES}."),
        ({UP: np.ones((20, HIDDEN), ml_dtypes.float8_e5m2)}, f"{UP} is F8_E5M2"),
        ({UP: np.ones(20, FP8)}, f"{UP} is F8_E4M3 and not a matrix"),
        ({UP: None, SCALES: None}, f"Missing tensors: {UP}."),
    ],
)
def test_a_faulty_fp8_tensor_is_named(tmp_path, changes, cause):
    stored = quantise(separate_tensors(QWEN))[0] | changes
    with pytest.raises(SpecjaxError, match=re.escape(cause)):
        read_layer(tmp_path, {name: one for name, one in stored.items() if one is not None})


def test_fp8_tensors_that_the_settings_do_not_announce(tmp_path):
    with pytest.raises(SpecjaxError, match="has no quantization_config"):
        read_layer(tmp_path, quantise(separate_tensors(QWEN))[0], None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight_block_size": [128]}, "two positive numbers"),
        ({"weight_block_size": [128, 0]}, "two positive numbers"),
        ({"weight_block_size": 128}, "a list of int"),
    ],
)
def test_a_block_is_two_positive_numbers(changes, cause):
    config = {"quantization_config": QUANTIZATION | changes}
    for values in (config, {"text_config": config}):
        with pytest.raises(SpecjaxError, match=cause):
            check_quantization(Settings(values, "config.json"))


def test_a_whole_fp8_model_loads_as_its_values_do(tmp_path):
    first, second = (write_target(tmp_path / name) for name in ("fp8", "plain"))
    stored, values = quantise(load_file(first / "model.safetensors"))
    edit_json(first / "config.json", quantization_config=QUANTIZATION)
    save(first, stored)
    save(second, values)
    found, expected = (specjax.load(folder, None).target for folder in (first, second))
    assert found.precision.dtype == "bfloat16"
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@THOROUGH
def test_loading_never_holds_two_copies_of_the_experts(tiny_folder, tmp_path):
    """Its layers take turns between the two layouts."""
    sizes = {"num_experts": 32, "moe_intermediate_size": 128, "hidden_size": 512}
    names = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    write_target(tmp_path, num_hidden_layers=24, **sizes, **names)
    tensors = {k: v for k, v in load_file(tmp_path / "model.safetensors").items() if "mlp" not in k}
    layer = separate_tensors(ExpertsConfig(Routing(32, 8), 128), 512)
    layer = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in layer.items()}
    for index, layout in enumerate([layer, fuse(layer, 32)] * 12):
        tensors |= {f"model.layers.{index}.mlp.{name}": one for name, one in layout.items()}
    save(tmp_path, tensors)
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, tiny_folder, tmp_path]))
    assert 0.9 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.25
