"""An adapter that peft saved gives peft's logits."""

import warnings

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.lora import merging
from specjax.parity import reference
from specjax.parity.saving import save_reference
from tests.support.checkpoints import edit_tensors, write_target
from tests.support.gemma import write_gemma
from tests.support.hybrids import write_hybrid
from tests.support.thorough import THOROUGH, thorough

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
pytorch = pytest.importorskip("specjax.parity.pytorch")

IDS = [5, 9, 200, 31, 7]
SOME, TABLES = ["q_proj", "o_proj", "down_proj"], ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.0\..*down_proj": 3}}
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
TIE = {"ensure_weight_tying": True}


def train(tmp_path, base_settings, resized=None, **settings):
    """The adapter's folder, and the logits of the model that saved it."""
    base = write_target(tmp_path / "base", num_hidden_layers=1, **base_settings)

    def add_biases(tensors):
        for name in [name for name in tensors if "self_attn" in name and "_proj" in name]:
            tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()

    if base_settings.get("attention_bias"):
        edit_tensors(base, add_biases)
    return adapt(base, tmp_path / "adapter", resized, **settings)


def adapt(base, folder, resized=None, **settings):
    torch.manual_seed(0)
    model = pytorch._load(Checkpoint(base), torch.float32, "cpu")
    if resized:
        model.resize_token_embeddings(resized, mean_resizing=False)
    config = {"r": 4, "lora_alpha": 6, "target_modules": SOME, "task_type": "CAUSAL_LM"} | settings
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
        model.save_pretrained(folder)
        return folder, model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ({}, {"use_rslora": True, "modules_to_save": ["norm", "lm_head"], **PATTERNS}),
        (TIED, {"use_dora": True, "target_modules": SOME + TABLES}),
        (TIED, {"resized": 270, "lora_bias": True}),
        thorough({}, {"target_modules": "all-linear", "layers_to_transform": None}),
        thorough({}, {"target_modules": TABLES, "resized": 270}),
        thorough({}, {"modules_to_save": TABLES, "resized": 270}),
        thorough({}, {"layers_to_transform": 0, "exclude_modules": ["o_proj"]}),
        thorough(BIASED, {"bias": "all", "lora_bias": True}),
        thorough(BIASED, {"bias": "lora_only", "use_dora": True}),
        thorough(TIED, {"target_modules": ["embed_tokens"]}),
        thorough(TIED, {"target_modules": ["lm_head"], "resized": 270}),
        thorough(TIED, {"target_modules": ["embed_tokens"], **TIE}),
        thorough(TIED, {"modules_to_save": ["embed_tokens"]}),
        thorough(TIED, {"modules_to_save": ["embed_tokens"], "resized": 270}),
        thorough(TIED, {"modules_to_save": ["lm_head"], "resized": 270}),
        thorough(TIED, {"modules_to_save": ["embed_tokens"], **TIE}),
    ],
)
def test_the_logits_are_pefts(tmp_path, monkeypatch, base, settings):
    monkeypatch.setattr(merging, "_BAND", 1000)
    folder, expected = train(tmp_path, base, **settings)
    logits = specjax.load(folder, None, dtype="float32").logits(IDS)
    print("largest error", np.abs(logits - expected).max())
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)

    checkpoint = Checkpoint(folder)
    with torch.no_grad():
        compared = pytorch._load(checkpoint, torch.float32, "cpu")(torch.tensor([IDS])).logits[0]
    np.testing.assert_allclose(compared, expected, atol=1e-5)
    for tensor in checkpoint.tensors().values():
        part = tuple(slice(size // 4, size // 2) for size in tensor.shape)
        read, wanted = tensor.read_part(part).astype("f4"), tensor.read()[part].astype("f4")
        np.testing.assert_allclose(read, wanted, atol=1e-5)


@THOROUGH
@pytest.mark.parametrize(("write", "name"), [(write_hybrid, "qwen3_5"), (write_gemma, "dense")])
def test_other_families(tmp_path, write, name):
    write(base := tmp_path / "base", name)
    folder, expected = adapt(base, tmp_path / "adapter", target_modules="all-linear", use_dora=True)
    logits = specjax.load(folder, None, dtype="float32").logits(IDS)
    print("largest error", np.abs(logits - expected).max())
    np.testing.assert_allclose(logits, expected, atol=2e-4, rtol=0)
    with torch.no_grad():
        model = pytorch._load(Checkpoint(folder), torch.float32, "cpu")
        np.testing.assert_allclose(model(torch.tensor([IDS])).logits[0], expected, atol=2e-4)


def test_a_saved_reference_belongs_to_its_adapter(tmp_path):
    folder, _ = train(tmp_path, {}, target_modules=["q_proj"])
    save_reference(folder, path := tmp_path / "reference", [IDS], max_new_tokens=2)
    config = specjax.targets.read_target_config(Checkpoint(folder).config)
    assert reference.read(path, Checkpoint(folder), config)[1] == []
    with pytest.raises(SpecjaxError, match="another model"):
        reference.read(path, Checkpoint(tmp_path / "base"), config)


@THOROUGH
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_compare_finds_no_mismatch(tmp_path, dtype):
    from specjax.cli import main

    folder, _ = train(tmp_path, TIED, use_dora=True, modules_to_save=["lm_head"])
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Why?"}\n')
    flags = ["--dtype", dtype, "--prompts", str(prompts), "--max-new-tokens", "4"]
    assert not main(["compare", "--target", str(folder), "--drafter", "none", *flags])
