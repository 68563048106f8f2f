"""Qwen2, Mistral, SmolLM3, Qwen3-Next and Gemma 4 12B against transformers."""

import functools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.errors import SpecjaxError
from specjax.serving.model import TargetFiles
from tests.support.checkpoints import edit_json, edit_tensors, write_json, write_tokenizer
from tests.support.families import MODELS, VARIANTS, torch, transformers, write_family
from tests.support.oracle import knowing
from tests.support.thorough import THOROUGH, thorough
from tests.targets.test_hybrids import assert_same_weights, count_in_transformers, read

IDS = np.random.default_rng(0).integers(256, size=40).tolist()
SLIDING = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, write_family(folder, name)

    return write


@pytest.mark.parametrize("name", [*MODELS, *map(thorough, VARIANTS)])
def test_logits(saved, name):
    folder, model = saved(name)
    expected = model(torch.tensor([IDS])).logits[0].detach().numpy()
    found = specjax.load(folder, None).logits(IDS)
    assert np.abs(found - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("name", [n if n == "qwen3_next" else thorough(n) for n in MODELS])
def test_forked_trees_give_transformers_greedy_tokens(saved, name):
    folder, model = saved(name)
    text = model.generate(torch.tensor([IDS]), max_new_tokens=33, do_sample=False)[0].tolist()
    engine = knowing(specjax.load(folder, None), text)
    reply = engine.generate(IDS, max_new_tokens=33, eos_token_id=[])
    assert (IDS + reply.tokens, reply.rounds) == (text, [16, 16])


@pytest.fixture(scope="module")
def with_head(saved, tmp_path_factory):
    """Qwen3-Next as it is released: with an MTP head that `config.json` does not mention."""

    def add_head(tensors):
        last = "model.layers.1."
        for key in [key for key in tensors if key.startswith(last)]:
            tensors[key.replace(last, "mtp.layers.0.")] = tensors[key]
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = np.zeros(48, "f4")
        tensors["mtp.fc.weight"] = np.eye(48, 96, dtype="f4")

    folder = shutil.copytree(saved("qwen3_next")[0], tmp_path_factory.mktemp("next") / "released")
    edit_tensors(folder, add_head)
    return folder


def test_qwen3_next_loads_as_it_is_released(saved, with_head):
    names = load_file(with_head / "model.safetensors")
    assert "model.layers.0.mlp.experts.7.up_proj.weight" in names
    assert "model.layers.0.linear_attn.in_proj_qkvz.weight" in names
    assert_same_weights(with_head, saved("qwen3_next")[0])
    assert specjax.load(with_head, "auto").drafter.nodes > 0


@THOROUGH
def test_qwen3_next_drafts_with_its_head_once_that_is_declared(saved, with_head, tmp_path):
    model, folder = saved("qwen3_next")[1], shutil.copytree(with_head, tmp_path / "declared")
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    text = model.generate(torch.tensor([IDS]), max_new_tokens=8, do_sample=False)[0].tolist()
    assert IDS + specjax.load(folder, "mtp").generate(IDS, max_new_tokens=8).tokens == text


def test_gemma_is_stored_with_embedders_that_are_skipped(saved):
    folder = saved("gemma4_unified")[0]
    stored = load_file(folder / "model.safetensors")
    text = {key: tensor for key, tensor in stored.items() if "language_model" in key}
    assert {"vision_embedder", "embed_audio"} <= {key.split(".")[1] for key in stored}
    assert TargetFiles(folder).config.parameter_count() == sum(t.size for t in text.values())


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("qwen2", {}),
        ("qwen2", {"use_sliding_window": True, "num_attention_heads": 64}),
        ("qwen2", {"num_key_value_heads": None, "num_attention_heads": 64}),
        ("qwen2", {"attention_bias": False, "mlp_bias": True}),
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "attention_bias": True, "mlp_bias": True}),
        ("smollm3", {}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 8, "num_key_value_heads": None}),
        ("qwen3_next", {}),
        ("qwen3_next", {"num_hidden_layers": 4, "decoder_sparse_step": 2}),
        ("qwen3_next", {"num_hidden_layers": 4, "num_experts": 0}),
        ("gemma4_unified_text", {}),
    ],
)
def test_absent_settings_default_as_in_transformers(family, stated):
    least = {"model_type": family, **stated}
    found = read(least)
    assert found == read(transformers.AutoConfig.for_model(**least).to_dict())
    scalars = len(found.layers) * family.startswith("gemma")  # buffers in transformers
    assert found.parameter_count() == count_in_transformers(least) + scalars


def test_a_null_window_is_none_also_inside_a_wrapper():
    text = {"model_type": "mistral", "sliding_window": None}
    assert read({"text_config": text}).layers[0].attention.window is None


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", SLIDING, "need use_sliding_window"),
        ("qwen2", {"is_causal": False}, "is_causal"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ("mistral", {**SLIDING, "sliding_window": None}, "need sliding_window"),
        ("mistral", {"hidden_act": "gelu"}, "hidden_act"),
        ("smollm3", {**SLIDING, "sliding_window": 8}, "need use_sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers has 2 entries for 36"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_next", {"num_experts": 4}, "10 of 4"),
        ("gemma4_unified", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read({"model_type": family, **changes})


@pytest.mark.parametrize(
    ("family", "declared"),
    [
        ("qwen2", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("mistral", "LlamaTokenizer"),
        ("mistral", "GPT2Tokenizer"),
        ("smollm3", "PreTrainedTokenizerFast"),
        ("qwen3_next", "Qwen2Tokenizer"),
        ("gemma4_unified_text", "GemmaTokenizer"),
    ],
)
def test_the_tokenizer_has_the_class_that_transformers_chooses(tmp_path, family, declared):
    write_json(tmp_path / "config.json", {"model_type": family})
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    found = TargetFiles(tmp_path).tokenizer().of_transformers
    assert type(found) is type(transformers.AutoTokenizer.from_pretrained(tmp_path))
