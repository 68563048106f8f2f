"""The hybrid and MoE families against transformers, in each layout that they are saved in."""

import json
import math
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from eval.common import shapes
from specjax.serving.model import TargetFiles
from specjax.settings import Settings
from specjax.targets import read_target_config
from tests.support.checkpoints import END, edit_json, edit_tensors, write_json, write_tokenizer
from tests.support.hybrids import MODELS, QWEN3_5, torch, transformers, write_hybrid

IDS = np.random.default_rng(0).integers(264, size=150).tolist()  # three chunks of prefill
WITH_EXPERTS = ["qwen3_5_moe", "qwen3_moe", "ling"]


def read(config):
    return read_target_config(Settings(config, "config.json"))


def relative_error(folder, model):
    expected = model(torch.tensor([IDS])).logits[0].detach().numpy()
    found = specjax.load(folder, None, dtype="float32").logits(IDS)
    return np.abs(found - expected).max() / np.abs(expected).max()


def assert_same_weights(folder, other):
    found, expected = (jax.tree.leaves(specjax.load(f, None).target) for f in (folder, other))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cases(3)
def test_logits(tmp_path, name):
    assert relative_error(tmp_path, write_hybrid(tmp_path, name)) < 2e-5


@pytest.mark.parametrize("name", ["qwen3_5_moe", "ling"])
@pytest.mark.cases(1)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(tmp_path, name):
    model, ids = write_hybrid(tmp_path, name), torch.tensor([IDS])
    exact = model(ids).logits[0].detach().numpy()
    theirs = model.bfloat16()(ids).logits[0].detach().float().numpy()
    ours = specjax.load(tmp_path, None, dtype="bfloat16").logits(IDS)
    assert 0 < np.median(np.abs(ours - exact)) < 1.1 * np.median(np.abs(theirs - exact))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_load_fused_or_apart(tmp_path, name):
    model = write_hybrid(apart := tmp_path / "apart", name)
    fused = {k: v.numpy() for k, v in model.state_dict().items() if ".experts." in k}

    def fuse(tensors):
        assert not fused.keys() & tensors.keys()
        for key in [key for key in tensors if ".experts." in key]:
            del tensors[key]
        tensors.update(fused)

    edit_tensors(shutil.copytree(apart, tmp_path / "fused"), fuse)
    assert_same_weights(tmp_path / "fused", apart)


@pytest.mark.parametrize("name", WITH_EXPERTS)
@pytest.mark.cases(2)
def test_fp8_logits(tmp_path, name):
    """transformers runs the same weights, widened here."""
    model, random = write_hybrid(wide := tmp_path / "wide", name), np.random.default_rng(0)
    narrow, codes = shutil.copytree(wide, tmp_path / "narrow"), {}

    def quantise(tensors):
        for key in [key for key in tensors if re.search(r"layers.*(proj\w*|dense)\.weight", key)]:
            rows, columns = tensors[key].shape
            scales = random.uniform(2e-3, 2e-2, (-(-rows // 16), -(-columns // 32))).astype("f4")
            spread = scales.repeat(16, axis=0).repeat(32, axis=1)[:rows, :columns]
            rounded = (tensors[key] / spread).astype(ml_dtypes.float8_e4m3fn)
            codes.update({key: rounded, f"{key}_scale_inv": scales})
            tensors[key] = rounded.astype("f4") * spread

    edit_tensors(wide, quantise)
    edit_tensors(narrow, lambda tensors: tensors.update(codes))
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    edit_json(narrow / "config.json", quantization_config=settings)
    assert relative_error(narrow, model) > 1e-3
    assert relative_error(narrow, type(model).from_pretrained(wide)) < 2e-5


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_qwen3_5_loads_under_either_root(tmp_path, name):
    wrapper = write_hybrid(whole := tmp_path / "whole", name).config
    assert any("visual" in key for key in load_file(whole / "model.safetensors"))
    edit_tensors(whole, lambda tensors: tensors.update({"mtp.fc.weight": np.ones((48, 96), "f4")}))
    text = wrapper.text_config
    text.tie_word_embeddings = wrapper.tie_word_embeddings
    model = transformers.AutoModelForCausalLM.from_pretrained(whole, config=text)
    for root, as_loaded in (("model.language_model", True), ("model", False)):
        model.save_pretrained(tmp_path / root, save_original_format=as_loaded)
        assert "text_config" not in json.loads((tmp_path / root / "config.json").read_text())
        assert f"{root}.norm.weight" in load_file(tmp_path / root / "model.safetensors")
        assert_same_weights(tmp_path / root, whole)


def test_without_generation_settings_the_tokenizers_end_token_ends_a_reply(tmp_path):
    write_hybrid(tmp_path, "qwen3_5")
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|end|>")
    edit_json(tmp_path / "config.json", eos_token_id=256)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": 7})
    assert TargetFiles(tmp_path).defaults.options.eos_token_id == (7, END)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    assert TargetFiles(tmp_path).defaults.options.eos_token_id == (256, END)


def test_qwen3_5_keeps_combining_marks_in_their_words(tmp_path):
    """The first consonant and its vowel sign meet in a merge, which Qwen2's rule never reaches."""
    write_json(tmp_path / "config.json", {"model_type": "qwen3_5", "text_config": QWEN3_5})
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    model |= {"vocab": model["vocab"] | {"¦à": 256}, "merges": [["¦", "à"]]}
    edit_json(tmp_path / "tokenizer.json", model=model, added_tokens=[])
    found = TargetFiles(tmp_path).tokenizer().tokenize("दुनिया")
    assert 256 in found
    assert found == transformers.AutoTokenizer.from_pretrained(tmp_path).encode("दुनिया")


def test_ling_loads_as_it_is_released(tmp_path):
    write_hybrid(saved := tmp_path / "saved", "ling")
    released, prefix = shutil.copytree(saved, tmp_path / "released"), "model.layers.0.attention"
    stated = {"architectures": ["BailingMoeV3ForCausalLM"], "model_type": "bailing_hybrid"}
    stated |= {"partial_rotary_factor": 0.5, "score_function": "sigmoid", "rope_scaling": None}
    write_json(released / "config.json", MODELS["ling"][1] | stated)

    def as_released(tensors):
        tensors[f"{prefix}.o_proj.weight"] = tensors.pop(f"{prefix}.dense.weight")
        tensors["model.layers.2.eh_proj.weight"] = np.ones((48, 96), "f4")

    edit_tensors(released, as_released)
    assert_same_weights(released, saved)
    assert read(MODELS["ling"][1] | stated) == specjax.load(saved, None).target.config


def count_in_transformers(config):
    """Of the language model, with the routers' biases, which it holds as buffers."""
    text = transformers.AutoConfig.for_model(**config).get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text)
    biases = [value for key, value in model.named_buffers() if "correction_bias" in key]
    return sum(math.prod(tensor.shape) for tensor in (*model.parameters(), *biases))


@pytest.mark.parametrize("name", ["4B", "9B", "27B", "35B-A3B", "397B-A17B"])
def test_real_configurations_have_transformers_parameters(shared, name):
    config = json.loads((shared / f"model-configs/Qwen3.5-{name}.json").read_text())
    assert read(config).parameter_count() == count_in_transformers(config)
    if known := getattr(shapes, f"QWEN3_5_{name.partition('-')[0]}", None):
        assert read(known) == read(config)


@pytest.mark.parametrize(
    "name", ["QWEN3_5_4B", "QWEN3_5_35B", "QWEN3_30B", "LING_FLASH", "LING_TINY"]
)
def test_absent_settings_default_as_in_transformers(name):
    least = getattr(shapes, name)
    assert read(least) == read(transformers.AutoConfig.for_model(**least).to_dict())
    assert read(least).parameter_count() == count_in_transformers(least)


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("QWEN3_5_4B", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("QWEN3_5_4B", {"attn_output_gate": False}, "attn_output_gate"),
        ("QWEN3_5_4B", {"hidden_act": "gelu"}, "hidden_act"),
        ("QWEN3_5_4B", {"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
        ("QWEN3_5_4B", {"full_attention_interval": 33}, "without any full_attention"),
        ("QWEN3_5_4B", {"linear_num_key_heads": 5}, "32 linear value heads cannot share 5"),
        ("QWEN3_5_4B", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("QWEN3_5_4B", {"partial_rotary_factor": 1.5}, "partial_rotary_factor = 1.5"),
        ("QWEN3_5_4B", {"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ("QWEN3_5_4B", {"model_type": "jamba"}, "architecture jamba"),
        ("QWEN3_5_35B", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("QWEN3_5_35B", {"num_experts_per_tok": 300}, "300 of 256"),
        ("QWEN3_30B", {"num_local_experts": 64}, "num_experts is given twice"),
        ("LING_TINY", {"architectures": ["BailingMoeV2_5ForCausalLM"]}, "BailingMoeV2_5"),
        ("LING_TINY", {"no_kda_lora": False}, "no_kda_lora"),
        ("LING_TINY", {"score_function": "softmax"}, "score_function"),
        ("LING_TINY", {"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ("LING_TINY", {"kda_lower_bound": 5}, "kda_lower_bound"),
        ("LING_TINY", {"expert_swiglu_limit_list": [4]}, "expert_swiglu_limit_list"),
        ("LING_TINY", {"mlp_layer_types": ["dense"]}, "1 entries for 24 layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model, changes, cause):
    with pytest.raises(specjax.SpecjaxError, match=cause):
        read(getattr(shapes, model) | changes)
