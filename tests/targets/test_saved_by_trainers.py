"""What transformers loads with the same logits loads here."""

import shutil

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from tests.support.checkpoints import DRAFTER, edit_json, edit_tensors, write_drafter, write_target
from tests.support.thorough import THOROUGH

IDS = [5, 9, 200, 31, 7]
SPARE = np.ones((4, 48), "f4")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def rename(folder, change):
    def edit(tensors):
        renamed = {change(name): tensor for name, tensor in tensors.items()}
        tensors.clear()
        tensors.update(renamed)

    edit_tensors(folder, edit)


def logits(folder):
    return specjax.load(folder, None, dtype="float32").logits(IDS)


@pytest.mark.parametrize(
    "change",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}".replace("proj.", "proj.base_layer."),
        lambda name: f"language_model.{name}",
        lambda name: name.replace("model.", "model.language_model.language_model."),
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
)
def test_wrappers_names(plain, folder, change):
    rename(folder, change)
    np.testing.assert_array_equal(logits(folder), plain.logits(IDS))


def test_spare_heads_and_towers(plain, folder):
    spares = ["v_head.summary.weight", "score.weight", "model.visual.layers.0.fc.weight"]
    spares += ["mtp.layers.0.fc.weight", "mtp.lm_head.weight", "model.layers.4.mlp.up_proj.weight"]
    spares += ["model.layers.0.self_attn.k_scale", "model.rotary_emb.cos_cached"]
    edit_tensors(folder, lambda tensors: tensors.update(dict.fromkeys(spares, SPARE)))
    np.testing.assert_array_equal(logits(folder), plain.logits(IDS))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.q_proj.bias",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_change_the_logits_is_refused(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: SPARE}))
    with pytest.raises(SpecjaxError, match=f"Unexpected tensors: {name}"):
        logits(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN | {"attn_factor": 0.878}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"partial_rotary_factor": 0.5},
        {"rope_interleaved": True, "mlp_bias": True},
        {"architectures": ["FSDPQwen3ForCausalLM"]},
        {"architectures": ["Qwen3Model"]},
        {"num_hidden_layers": 3},
    ],
    ids=str,
)
@pytest.mark.cases(2)
def test_settings_are_read_as_transformers_reads_them(folder, changes):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    edit_json(folder / "config.json", **changes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([IDS])).logits[0].detach().numpy()
    np.testing.assert_allclose(logits(folder), expected, atol=2e-4)


def first_tree(engine):
    return [(node.token, node.draft_probability) for node in engine.draft(IDS, seed=0).nodes]


@THOROUGH
def test_a_drafter_that_was_wrapped_or_inherited_a_partial_rope(plain, drafter_folder, tmp_path):
    write_drafter(tmp_path, rope_parameters={"partial_rotary_factor": 0.25})
    rename(tmp_path, lambda name: f"_orig_mod.{name}")
    saved, usual = (plain.with_drafter(each, nodes=7) for each in (tmp_path, drafter_folder))
    assert first_tree(saved) == first_tree(usual)


def test_a_drafter_fits_a_target_whose_vocabulary_was_resized(drafter_folder, tmp_path):
    plain = specjax.load(write_target(tmp_path / "target", vocab_size=261), None, dtype="float32")
    made_for_it = write_drafter(tmp_path / "drafter", vocab_size=261)
    resized, usual = (plain.with_drafter(each, nodes=7) for each in (drafter_folder, made_for_it))
    assert DRAFTER["vocab_size"] != 261 and first_tree(resized) == first_tree(usual)


def test_a_spare_head_is_never_the_head(tmp_path):
    expected = logits(write_target(tmp_path, tie_word_embeddings=True))
    edit_tensors(tmp_path, lambda t: t.update({"draft.lm_head.weight": np.ones((264, 48), "f4")}))
    np.testing.assert_array_equal(logits(tmp_path), expected)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(SpecjaxError, match="Missing tensors: lm_head"):
        logits(tmp_path)
