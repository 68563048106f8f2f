"""No false alarm on a tiny checkpoint of any family."""

import json

import pytest

import specjax
from specjax.checkpoints.files import Checkpoint
from specjax.parity import reference
from specjax.targets import _FAMILIES
from tests.parity.conftest import PROMPTS, named
from tests.support.checkpoints import edit_json, edit_tensors, write_target
from tests.support.families import write_family
from tests.support.gemma import write_gemma
from tests.support.hybrids import write_hybrid
from tests.support.thorough import THOROUGH, thorough
from tests.targets.test_gemma import released


def write_llama(folder):
    def drop_head_norms(tensors):
        for name in [name for name in tensors if "_norm." in name]:
            del tensors[name]

    write_target(folder, model_type="llama", architectures=None, num_hidden_layers=2)
    edit_tensors(folder, drop_head_norms)


def write_wrapped_gemma(folder):
    write_gemma(text := folder / "text", "edge")
    for path in released(lambda _: [text], folder, pad_token_id=256).iterdir():
        path.rename(folder / path.name)


WRITERS = {
    "llama": write_llama,
    "qwen3": write_target,
    "qwen3_moe": lambda folder: write_hybrid(folder, "qwen3_moe"),
    "qwen3_5": lambda folder: write_hybrid(folder, "qwen3_5"),
    "qwen3_5_moe": lambda folder: write_hybrid(folder, "qwen3_5_moe"),
    "gemma4": lambda folder: write_gemma(folder, "moe"),
    "bailing_hybrid": lambda folder: write_hybrid(folder, "ling"),
    "qwen2": lambda folder: write_family(folder, "qwen2"),
    "mistral": lambda folder: write_family(folder, "mistral"),
    "smollm3": lambda folder: write_family(folder, "smollm3"),
    "qwen3_next": lambda folder: write_family(folder, "qwen3_next"),
    "gemma4_unified": lambda folder: write_family(folder, "gemma4_unified"),
}
VARIANTS = {
    "gemma4 dense": lambda folder: write_gemma(folder, "dense"),
    "gemma4 with shared keys, in the hub's wrapper": write_wrapped_gemma,
}


# The other families have no kind of layer that these and the planted faults' Qwen3 lack.
ALWAYS = "qwen3_5", "gemma4", "bailing_hybrid"


@pytest.mark.parametrize("family", [f if f in ALWAYS else thorough(f) for f in _FAMILIES])
def test_every_family_passes(tmp_path, family):
    WRITERS[family](tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"].startswith(family)
    engine = specjax.load(tmp_path, None, dtype="float32")
    found = engine.compare(prompts=PROMPTS[:1], max_new_tokens=6, samples=0)
    assert found.passed, found
    assert 0 < named(found, "logits").figures["share"] < 0.1
    assert named(found, "greedy tokens").figures["tokens"] == 6


@THOROUGH
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*WRITERS, *VARIANTS])
def test_every_family_passes_with_a_drafter_and_samples(tmp_path, name, dtype):
    (WRITERS | VARIANTS)[name](tmp_path)
    engine = specjax.load(tmp_path, "lookup", dtype=dtype)
    found = engine.compare(max_new_tokens=24, samples=128, batch_size=1)
    assert found.passed, found
    assert len(found.checks) == 9


def test_transformers_is_told_to_widen_fp8_as_specjax_does(tmp_path):
    from specjax.parity import pytorch

    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    edit_json(write_target(tmp_path) / "config.json", quantization_config=settings)
    found = pytorch._config(Checkpoint(tmp_path)).quantization_config
    assert found == settings | {"dequantize": True}


@THOROUGH
def test_a_tie_between_experts_is_seen_in_its_layer(tmp_path):
    def repeat_a_row(tensors):
        router = tensors["model.layers.1.mlp.gate.weight"]
        router[1] = router[0]

    write_hybrid(tmp_path, "qwen3_moe")
    leads = []
    for edit in (lambda tensors: None, repeat_a_row):
        edit_tensors(tmp_path, edit)
        specjax.save_reference(tmp_path, path := tmp_path / "saved", PROMPTS, max_new_tokens=2)
        leads.append(reference._read_body(path, reference._header(path)).rounding.routing)
    for lead in leads:  # The embedding and the dense layer depend on no choice.
        assert (lead[:, :2] == float("inf")).all()
    assert leads[0][:, 2:].min() > 1e-4
    assert leads[1][:, 2:].min() < 1e-6
