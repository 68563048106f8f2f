"""Quantised targets, rounded while they load or released so, against their values held wide."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from pallas_kernels import quantize
from specjax.errors import SpecjaxError
from tests.support.checkpoints import write_json, write_target
from tests.support.families import write_family
from tests.support.gemma import write_gemma
from tests.support.hybrids import write_hybrid
from tests.support.mtp import write_with_head
from tests.support.releases import EVEN, PROJECTIONS, narrow_share, save, write_release
from tests.support.thorough import thorough

IDS = np.random.default_rng(0).integers(264, size=40).tolist()
PROMPT = "abc abc abc abc ab"
WRITERS = {
    "dense": lambda folder: write_target(folder, **EVEN),
    "tied": lambda folder: write_target(folder, **EVEN, tie_word_embeddings=True),
    "qwen3_moe": lambda folder: write_hybrid(folder, "qwen3_moe"),
    "qwen3_5": lambda folder: write_hybrid(folder, "qwen3_5"),
    "qwen3_5_moe": lambda folder: write_hybrid(folder, "qwen3_5_moe"),
    "qwen3_next": lambda folder: write_family(folder, "qwen3_next"),
    "ling": lambda folder: write_hybrid(folder, "ling"),
    "gemma_moe": lambda folder: write_gemma(folder, "moe"),
    "gemma_edge": lambda folder: write_gemma(folder, "edge"),
}
_STAY_WIDE = r"visual|conv1d|kv_b_proj|\.gate\.weight|expert_gate|router"
_TABLES = r"embed_tokens|word_embeddings|lm_head"


def written(tmp_path, family):
    WRITERS[family](tmp_path / family)
    return tmp_path / family


def rounded_copy(folder, kind):
    """A wide checkpoint with the values that `quantize=kind` is to give."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and not re.search(_STAY_WIDE, name):
            tensors[name] = quantize(tensor, "int8" if re.search(_TABLES, name) else kind).widen()
    save(copy := shutil.copytree(folder, folder.with_name("rounded")), tensors)
    return copy


def assert_logits_of(wide, engine):
    expected = specjax.load(wide, None, dtype="float32").logits(IDS)
    np.testing.assert_allclose(engine.logits(IDS), expected, rtol=0, atol=2e-4)


def assert_drafts_change_nothing(engine):
    drafted, plain = (
        each.generate(PROMPT, max_new_tokens=24) for each in (engine, engine.with_drafter(None))
    )
    assert drafted.tokens == plain.tokens
    return drafted


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("dense", "int8"),
        ("qwen3_next", "int4"),
        ("gemma_moe", "int4"),
        *(thorough(family, "int4") for family in ("dense", "tied", "qwen3_5", "ling")),
        *(thorough(family, "int8") for family in ("qwen3_moe", "qwen3_5_moe", "gemma_edge")),
    ],
)
def test_quantize_gives_the_logits_of_the_rounded_weights(tmp_path, family, kind):
    folder = written(tmp_path, family)
    engine = specjax.load(folder, None, dtype="float32", quantize=kind)
    assert_logits_of(rounded_copy(folder, kind), engine)
    assert narrow_share(engine.target) > 0.7


@pytest.mark.parametrize(
    ("family", "kind"),
    [("dense", "int4"), thorough("qwen3_5_moe", "int4"), thorough("ling", "int8")],
)
def test_drafted_text_is_plain_text(tmp_path, family, kind):
    folder = written(tmp_path, family)
    engine = specjax.load(folder, folder, dtype="bfloat16", quantize=kind, nodes=7)
    assert max(assert_drafts_change_nothing(engine).rounds) > 1


@pytest.mark.parametrize("value", ["int3", "fp8", "", 4, True])
def test_other_widths_are_refused(tiny_folder, value):
    with pytest.raises(SpecjaxError, match="quantize must be int8 or int4"):
        specjax.load(tiny_folder, None, quantize=value)


@pytest.mark.parametrize(
    ("family", "form", "pattern"),
    [
        ("dense", "gptq in activation order", f"{PROJECTIONS}|lm_head"),
        thorough("dense", "gptq with dynamic bits", PROJECTIONS),
        thorough("dense", "gptq with zero biases", f"{PROJECTIONS}|lm_head"),
        thorough("tied", "packed with zero points", f"{PROJECTIONS}|embed"),
        thorough("qwen3_next", "packed in two widths", PROJECTIONS),
        thorough("qwen3_moe", "gptq in activation order", PROJECTIONS),
        thorough("qwen3_5_moe", "fp8 by tensor", r"shared_expert\."),
        thorough("ling", "bytes", PROJECTIONS),
    ],
)
def test_a_release_gives_the_logits_of_its_values(tmp_path, family, form, pattern):
    narrow = write_release(wide := written(tmp_path, family), form, pattern)
    engine = specjax.load(narrow, None, dtype="float32")
    assert_logits_of(wide, engine)
    assert PROJECTIONS not in pattern or narrow_share(engine.target) > 0.3


def test_a_hybrid_release_with_experts_and_a_head(tmp_path):
    """As in Qwen's, the shared expert, `in_proj_a` and `in_proj_b` are wide."""
    write_with_head(wide := tmp_path / "wide", "qwen3_5_moe", separate=True)
    narrow = write_release(wide, "awq", rf"^(?!.*shared_expert).*{PROJECTIONS}")
    engine = specjax.load(narrow, "mtp", dtype="float32", nodes=7)
    assert_logits_of(wide, engine)
    assert not engine.target.layers[0].mlp.mixture.get_value().gate_up.is_wide
    assert narrow_share(engine.drafter) > 0.3
    assert_drafts_change_nothing(engine)


def write_adapter(folder, base):
    """Returns the name of the matrix that it changes, and the change."""
    random, module = np.random.default_rng(0), "model.layers.1.mlp.up_proj"
    down, up = (0.2 * random.standard_normal(shape, "f4") for shape in ((2, 64), (128, 2)))
    folder.mkdir()
    parts = {"lora_A": down, "lora_B": up}
    save(folder, {f"base_model.model.{module}.{name}.weight": x for name, x in parts.items()})
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": str(base)})
    return f"{module}.weight", up @ down


def test_an_adapter_widens_only_the_matrices_that_it_changes(tmp_path, caplog):
    narrow = write_release(wide := written(tmp_path, "dense"), "gptq with zero biases")
    name, change = write_adapter(adapter := tmp_path / "adapter", narrow)
    tensors = load_file(wide / "model.safetensors")
    save(wide, tensors | {name: tensors[name] + change})
    engine = specjax.load(adapter, None, dtype="float32")
    assert_logits_of(wide, engine)
    assert narrow_share(engine.target) == pytest.approx(8 / 11)  # two tables and that matrix
    assert "pass quantize" in caplog.text
    assert narrow_share(specjax.load(adapter, None, quantize="int4").target) == 1
