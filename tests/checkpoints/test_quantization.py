"""Reading released quantised tensors, and refusing those that cannot be read."""

import json
import logging
import re
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax.checkpoints import quantization, tensors
from specjax.checkpoints.files import Checkpoint, check_tensors
from specjax.checkpoints.quantization import check_quantization
from specjax.errors import SpecjaxError
from specjax.parity.reference import digests
from specjax.serving import model
from specjax.serving.model import TargetFiles
from specjax.settings import Settings
from tests.support.checkpoints import edit_json, edit_tensors, write_json, write_target
from tests.support.releases import (
    EVEN,
    FLOAT8,
    FORMATS,
    INT4,
    compressed,
    of_compressed,
    of_gptq,
    save,
    write_release,
)

SHAPE, NAME = (40, 160), "up_proj.weight"
MADE = Path(__file__).with_name("made_by_libraries")


def one_matrix(folder, form, **changes):
    """The tensors of a checkpoint with one matrix, and its values. None removes a part."""
    (settings, code), random = FORMATS[form], np.random.default_rng(0)
    parts, values = code(random, NAME, random.standard_normal(SHAPE, "f4"))
    save(folder, {f"up_proj.{k}": v for k, v in (parts | changes).items() if v is not None})
    write_json(folder / "config.json", {"quantization_config": settings})
    return Checkpoint(folder).tensors(), values


@pytest.mark.parametrize("form", FORMATS)
def test_any_part_has_the_values_that_were_packed(tmp_path, monkeypatch, form):
    monkeypatch.setattr(tensors, "_BAND", 7 * SHAPE[1])
    found, values = one_matrix(tmp_path, form)
    check_tensors("it", found, {NAME: SHAPE})
    np.testing.assert_array_equal(found[NAME].read(), values)
    for index in np.s_[0:40, 0:160], np.s_[3:21, 32:96], np.s_[17:18, 5:77]:
        np.testing.assert_array_equal(found[NAME].read_codes(index).widen(), values[index])
        rounded = found[NAME].read_part(index, "bfloat16")
        np.testing.assert_array_equal(rounded, values[index].astype("bfloat16"), strict=True)
    assert found[NAME].read_codes(np.s_[0:8, 0:160]).coding.group % 32 == 0


def test_a_stack_of_packed_experts(tmp_path):
    random = np.random.default_rng(0)
    parts, values = compressed(random, "", random.random((3, 12, 64)), symmetric=False)
    save(tmp_path, {f"experts.{name}": part for name, part in parts.items()})
    settings = FORMATS["packed with zero points"][0]
    write_json(tmp_path / "config.json", {"quantization_config": settings})
    found = Checkpoint(tmp_path).tensors()["experts.weight"].read_codes(np.s_[1:3, 5:11, 32:64])
    np.testing.assert_array_equal(found.widen(), values[1:3, 5:11, 32:64])


def test_matrices_that_the_libraries_packed_and_unpacked():
    """See `libraries.py`."""
    forms = json.loads((MADE / "settings.json").read_text())
    stored = {tensor.name: tensor for tensor in tensors.list_tensors(MADE / "model.safetensors")}
    assert len(forms) > 10
    for form, settings in forms.items():
        own = {name: tensor for name, tensor in stored.items() if name.startswith(f"{form}.")}
        scheme = check_quantization(Settings({"quantization_config": settings}, form))
        found = quantization.gather(own, scheme)
        assert found.keys() == {f"{form}.weight", f"{form}.values"}
        values = found[f"{form}.values"].read()
        np.testing.assert_allclose(found[f"{form}.weight"].read(), values, 1e-6, err_msg=form)


@pytest.mark.parametrize(
    ("form", "changes", "cause"),
    [
        ("awq", {"qzeros": None}, "up_proj.qzeros is missing"),
        ("awq", {"scales": np.ones((4, 40), "f2")}, "up_proj.scales is [4, 40], not [5, 40]"),
        ("awq", {"qweight": np.ones((160, 5), "f4")}, "up_proj.qweight is F32, not I32"),
        ("awq", {"qweight": np.ones(5, "i4")}, "up_proj.qweight is not a matrix"),
        ("awq", {"qweight": None}, "Missing tensors: up_proj.weight"),
        ("awq", {"weight": np.ones(SHAPE, "f4")}, "Unexpected tensors: up_proj.qweight"),
        ("awq", {"scales": np.full((5, 40), np.nan, "f2")}, "up_proj.scales in "),
        ("gptq", {"qzeros": np.ones((5, 10), "i4")}, "up_proj.qzeros is [5, 10], not [5, 5]"),
        ("gptq", {"g_idx": np.full(160, 5, "i4")}, "holds groups outside 0 to 4"),
        ("gptq", {"g_idx": np.zeros(16, "i4")}, "up_proj.g_idx is [16], not [160]"),
        ("gptq", {"bias": np.ones(40, "f2")}, "Unexpected tensors: up_proj.bias"),
        ("gptq in activation order", {"g_idx": None}, "up_proj.g_idx is missing"),
        ("packed", {"weight_shape": None}, "up_proj.weight_shape is missing"),
        ("packed", {"weight_shape": np.array([40, 80])}, "packed is [40, 20], not [40, 10]"),
        ("packed", {"weight_global_scale": np.ones(1)}, "tensors: up_proj.weight_global_scale"),
        ("packed with zero points", {"weight_zero_point": None}, "weight_zero_point is missing"),
        ("packed in activation order", {"weight_g_idx": None}, "up_proj.weight_g_idx is missing"),
        ("bytes of 4 bits", {"weight": np.full(SHAPE, 8, "i1")}, "integers of more than 4 bits"),
        ("floats by tensor", {"weight_zero_point": np.ones(1, "f4")}, "holds zero points"),
        ("floats by tensor", {"weight": np.ones(SHAPE, "i1")}, "none of the config_groups"),
        ("fp8 by tensor", {"weight_scale": np.ones(2, "f4")}, "weight_scale is [2], not [1, 1]"),
        ("fp8 by block", {"weight": np.ones(SHAPE, "i1")}, "up_proj.weight is I8, not F8_E4M3"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, form, changes, cause):
    found, _ = one_matrix(tmp_path, form, **changes)
    with pytest.raises(SpecjaxError, match=re.escape(cause)):
        check_tensors("it", found, {NAME: SHAPE})
        found[NAME].read()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"quant_method": name}, f"with {name},") for name in ("bitsandbytes", "mxfp4", "hqq")),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype is 'fp4'"),
        ({"quant_method": "fp8", "routed_experts_quant_method": "mxfp4"}, "is 'mxfp4'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "is 'inverse'"),
        ({"quant_method": "awq", "version": "gemv"}, "awq whose version is 'gemv'"),
        ({"quant_method": "awq", "w_bit": 3}, "awq whose bits is 3"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend is 'llm-awq'"),
        (of_gptq(3), "gptq whose bits is 3"),
        (of_gptq(dynamic={"+:.*": {"bits": 2}}), "gptq whose bits is 2"),
        (of_gptq(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (of_gptq(pack_dtype="int16"), "pack_dtype is 'int16'"),
        (of_gptq(rotation="hadamard"), "rotation is 'hadamard'"),
        (of_compressed("nvfp4-pack-quantized", INT4), "format is 'nvfp4-pack-quantized'"),
        (of_compressed("mixed-precision", INT4, FLOAT8 | {"num_bits": 4}), "float of 4 bits"),
        (of_compressed("pack-quantized", INT4 | {"strategy": "tensor_group"}), "'tensor_group'"),
        (of_compressed("pack-quantized", INT4, transform_config={"a": 1}), "transform_config"),
        (of_compressed("int-quantized", INT4, sparsity_config={"format": "sparse-24"}), "sparse"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, cause):
    config = {"quantization_config": settings}
    for values in (config, {"text_config": config}):
        with pytest.raises(SpecjaxError, match=f"{cause}.*model with quantize"):
            check_quantization(Settings(values, "config.json"))


def test_a_scheme_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.files / "config.json", quantization_config=of_gptq(3))
    with pytest.raises(SpecjaxError, match="bits is 3"):
        TargetFiles("some/model")
    assert hub.asked and not any("safetensors" in name for name in hub.asked)


def test_unused_activation_scales_are_mentioned_once(tmp_path, caplog):
    quantization._notice_activations.cache_clear()
    with caplog.at_level(logging.INFO, "specjax"):
        one_matrix(tmp_path, "awq")
        assert not caplog.records
        one_matrix(tmp_path, "bytes")
        one_matrix(tmp_path, "fp8 by tensor")
    assert caplog.text.count("also quantises activations") == 1


def test_an_early_release_of_autogptq(tmp_path, monkeypatch):
    """Its scheme is only in quantize_config.json, which also names the file of weights."""
    narrow = write_release(wide := write_target(tmp_path / "a", **EVEN), "gptq with zero biases")
    edit_json(narrow / "config.json", quantization_config=None)
    (narrow / "model.safetensors").rename(narrow / "gptq_model-4bit-32g.safetensors")
    write_json(narrow / "quantize_config.json", {"bits": 4, "group_size": 32})
    found, values = TargetFiles(narrow).contents().tensors, load_file(wide / "model.safetensors")
    assert found.keys() == values.keys()
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor.read(), values[name])

    room = TargetFiles(wide).weight_bytes("bfloat16") - 1
    monkeypatch.setattr(model, "room_for_weights", lambda: room)
    TargetFiles(narrow).check_memory("auto")
    with pytest.raises(SpecjaxError, match="quantize int4"):
        TargetFiles(wide).check_memory("auto")


@pytest.mark.parametrize("form", ["awq", "gptq by row", "fp8 by block"])
def test_the_memory_of_a_release_follows_from_its_bits(tmp_path, form):
    sizes = EVEN | {"hidden_size": 128, "intermediate_size": 512}
    files = TargetFiles(write_release(write_target(tmp_path / "a", **sizes), form))
    stored = sum(tensor.size for tensor in files.contents().tensors.values())
    assert 0.99 < files.weight_bytes("bfloat16") / stored < 1.05


def test_a_release_in_float16_runs_in_bfloat16(tmp_path):
    wide = write_target(tmp_path / "a", **EVEN, torch_dtype="float16")
    edit_tensors(wide, lambda all: all.update({k: v.astype("f2") for k, v in all.items()}))
    for folder, dtype in (write_release(wide, "awq"), "bfloat16"), (wide, "float32"):
        files = TargetFiles(folder)
        assert files.resolve_dtype("auto") == files.stated_dtype("auto") == dtype


def test_digests_cover_the_scales_but_stay_those_of_format_1(tmp_path):
    codes = one_matrix(tmp_path, "fp8 by block")[0][NAME].coded.parts[0].read()
    before = zlib.crc32(codes.tobytes(), zlib.crc32(b"(40, 160)"))
    assert digests(Checkpoint(tmp_path))[NAME] == before
    one_matrix(tmp_path, "awq")
    first = digests(Checkpoint(tmp_path))
    one_matrix(tmp_path, "awq", scales=np.ones((5, 40), "f2"))
    assert digests(Checkpoint(tmp_path))[NAME] != first[NAME]
