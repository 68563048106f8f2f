"""Targets against transformers, on tiny checkpoints that transformers wrote."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import core
from specjax.checkpoints.weights import Inventory
from specjax.settings import Settings
from specjax.targets import build_target, read_target_config
from tests.support.oracle import knowing
from tests.support.thorough import thorough

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 264,
    "hidden_size": 96,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 64}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3 with yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3 with windows": ("qwen3", {"head_dim": 16, **SLIDING}),
}
IDS = np.random.default_rng(0).integers(264, size=5001).tolist()


def written(folder, name, dtype=None, **saving):
    family, changes = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **json.loads(json.dumps(changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.15 + (weight.ndim == 1) * 0.5
    model.to(dtype or torch.float32).save_pretrained(folder, **saving)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def relative_error(engine, model, ids):
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    return np.abs(engine.logits(ids) - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.cases(3)
def test_logits_and_greedy_tokens(tmp_path, name):
    model, prompt = written(tmp_path, name, max_shard_size="100KB"), IDS[:70]
    assert (tmp_path / "model.safetensors.index.json").exists()
    engine = specjax.load(tmp_path, None)
    assert engine.dtype == "float32"
    assert relative_error(engine, model, IDS[:300]) < 2e-5
    text = model.generate(torch.tensor([prompt]), max_new_tokens=33, do_sample=False)[0].tolist()
    reply = knowing(engine, text).generate(prompt, max_new_tokens=33)
    assert (prompt + reply.tokens, reply.rounds) == (text, [16, 16])


@pytest.mark.parametrize("name", ["llama 3", thorough("qwen3 with yarn")])
@pytest.mark.cases(1)
def test_scaled_rope_at_position_5000(tmp_path, name):
    model = written(tmp_path, name)
    assert relative_error(specjax.load(tmp_path, None), model, IDS) < 2e-4


@pytest.mark.parametrize("kernels", ["", "xla"])
@pytest.mark.parametrize(("stored", "chosen"), [("bfloat16", "bfloat16"), ("float16", "float32")])
@pytest.mark.cases(2)
def test_sixteen_bit_checkpoints(tmp_path, monkeypatch, kernels, stored, chosen):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    model = written(tmp_path, "qwen3", getattr(torch, stored))
    assert specjax.load(tmp_path, None).dtype == chosen
    assert relative_error(specjax.load(tmp_path, None, dtype="float32"), model, IDS[:80]) < 2e-5
    assert (
        1e-4
        < relative_error(specjax.load(tmp_path, None, dtype="bfloat16"), model, IDS[:80])
        < 3e-2
    )


def test_a_tap_is_the_stream_that_leaves_its_layer(tmp_path):
    model = written(tmp_path, "qwen3")
    states = model(torch.tensor([IDS[:9]]), output_hidden_states=True).hidden_states
    target = specjax.load(tmp_path, None).target
    features, _ = target(core.Tree.chain(jnp.array([IDS[:9]])), target.init_cache(1, 1), (1, 0))
    expected = torch.cat([states[2], states[1]], dim=-1).detach().numpy()
    np.testing.assert_allclose(features.taps, expected, atol=1e-4)


def test_options_mean_what_they_mean_in_transformers(tmp_path):
    model, prompt = written(tmp_path, "llama"), IDS[:40]
    engine = specjax.load(tmp_path, None)
    first = engine.generate(prompt, max_new_tokens=1).tokens
    options = {"repetition_penalty": 1.3, "min_new_tokens": 7, "eos_token_id": first}
    text = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False, **options)
    assert prompt + engine.generate(prompt, max_new_tokens=30, **options).tokens == text[0].tolist()

    options = {"temperature": 1.3, "top_k": 12, "top_p": 0.85, "min_p": 0.1, "max_new_tokens": 1}
    returns = {"output_scores": True, "return_dict_in_generate": True}
    scores = model.generate(torch.tensor([prompt]), do_sample=True, **returns, **options).scores
    drawn = {reply.tokens[0] for reply in engine.generate_many([prompt] * 400, seed=0, **options)}
    assert drawn == set(np.flatnonzero(scores[0][0].isfinite()))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_absent_settings_default_as_in_transformers(family):
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    least = {"model_type": family, "num_attention_heads": 32, **dict.fromkeys(sizes, 64)}
    whole = transformers.AutoConfig.for_model(**least).to_dict()
    assert read_target_config(Settings(least, "")) == read_target_config(Settings(whole, ""))


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Qwen3-4B", "Qwen3-8B"])
def test_real_configurations_want_transformers_tensors(shared, name):
    config, wanted = json.loads((shared / f"model-configs/{name}.json").read_text()), Inventory()
    build_target(Settings(config, name), wanted)
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**config))
    assert wanted.shapes == {name: tuple(p.shape) for name, p in model.named_parameters()}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
        {**YARN, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {**YARN, "attention_factor": 1.5},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
        LLAMA3,
    ],
)
def test_rope_variants(rope):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    config = transformers.Qwen3Config(**SIZES, rope_parameters=dict(rope))
    ours = read_target_config(Settings(config.to_dict(), "")).layers[0].attention.rope
    theirs = Qwen3RotaryEmbedding(config)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-6)
    assert ours.amplitude == pytest.approx(theirs.attention_scaling)
