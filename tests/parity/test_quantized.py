"""`compare` on quantised targets, and the divergence from the wide model."""

import json

import numpy as np
import pytest

import specjax
from specjax import cli
from specjax.checkpoints import stored
from specjax.errors import SpecjaxError
from specjax.parity import quantized
from specjax.parity.divergence import divergence
from tests.parity.conftest import PROMPTS
from tests.support.releases import write_release
from tests.support.thorough import THOROUGH, thorough
from tests.targets.test_quantized import write_adapter, written

BRIEFLY = {"prompts": PROMPTS, "max_new_tokens": 16, "samples": 0}


def test_the_divergence_is_from_the_first_model():
    wide, narrow = np.log([[0.5, 0.3, 0.2], [0.6, 0.3, 0.1]]), np.log([[0.2, 0.7, 0.1]] * 2)
    narrow[1] = wide[1] + 1000
    kl = 0.5 * np.log(5 / 2) + 0.3 * np.log(3 / 7) + 0.2 * np.log(2)
    assert divergence(wide, iter(narrow)) == pytest.approx((kl / 2, 0.5, 2))
    assert divergence([np.array([0, -np.inf])], [np.zeros(2)]).kl == pytest.approx(np.log(2))
    with pytest.raises(ValueError):
        divergence(wide, narrow[:1])


def test_four_bits_pass_and_their_divergence_is_reported(tmp_path, monkeypatch):
    folder = written(tmp_path, "dense")
    engine = specjax.load(folder, "lookup", quantize="int4", nodes=7)
    found = engine.compare(**BRIEFLY)
    assert found.passed, found
    assert "with int4 weights" in str(found) and "mean KL divergence" in str(found)
    assert found.notes == [quantized.WIDENED_NOTE]

    sides = [], []
    for prompt in map(engine.encode, PROMPTS):
        text = [*prompt, *engine.generate(prompt, max_new_tokens=15).tokens]
        for side, each in zip(sides, (specjax.load(folder, None), engine), strict=True):
            side.extend(each.logits(text)[len(prompt) - 1 :])
    assert found.divergence == pytest.approx(divergence(*sides), rel=0.02)
    assert found.to_dict()["divergence"]["kl"] > 1e-3

    # A quarter too much in one matrix is a fault, although the inputs are rounded to 8 bits.
    def wrong(tensor, index, kind):
        narrow = right(tensor, index, kind)
        narrow.scales[:] *= 1.25 if "layers.1.mlp.down" in tensor.name else 1
        return narrow

    right = stored._quantized
    with monkeypatch.context() as patch:
        patch.setattr(stored, "_quantized", wrong)
        engine = specjax.load(folder, "lookup", quantize="int4", nodes=7)
    monkeypatch.setattr(quantized, "free_bytes", lambda: 1000)
    found = engine.compare(**BRIEFLY)
    assert (found.first_divergence, found.divergence) == ("layer 1", None)
    assert "was not measured: it needs" in found.notes[-1]


@pytest.mark.parametrize(
    ("family", "form", "dtype"),
    [
        ("dense", "gptq with zero biases", "float32"),
        thorough("dense", "awq", "bfloat16"),
        thorough("dense", "fp8 by block", "float32"),
        thorough("qwen3_5_moe", "packed with zero points", "float32"),
        thorough("qwen3_5", "int4", "float32"),
        thorough("gemma_moe", "int8", "bfloat16"),
        thorough("ling", "int4", "float32"),
    ],
)
def test_transformers_needs_no_library_of_the_format(tmp_path, family, form, dtype):
    folder, kind = written(tmp_path, family), form if form in ("int4", "int8") else None
    folder = folder if kind else write_release(folder, form)
    found = specjax.load(folder, None, dtype=dtype, quantize=kind).compare(**BRIEFLY)
    assert found.passed, found
    assert (quantized.WIDENED_NOTE in found.notes) == (form != "fp8 by block")
    assert (found.divergence is None) == (kind is None)


@THOROUGH
@pytest.mark.parametrize("kind", [None, "int8"])
def test_an_adapter_on_a_release(tmp_path, kind):
    write_adapter(tmp_path / "adapter", write_release(written(tmp_path, "dense"), "awq"))
    engine = specjax.load(tmp_path / "adapter", None, dtype="float32", quantize=kind)
    assert (found := engine.compare(**BRIEFLY)).passed, found


@THOROUGH
def test_the_command(tiny_folder, capsys):
    flags = "--target", str(tiny_folder), "--drafter", "lookup", "--samples", "64", "--json"
    assert cli.main(["compare", *flags, "--quantize", "int4"]) == 0
    assert json.loads(capsys.readouterr().out)["divergence"]["positions"] == 4 * 48


def test_a_saved_reference_is_of_the_wide_model(tiny_folder, saved, capsys):
    with pytest.raises(SpecjaxError, match="which quantize int8 changes"):
        specjax.load(tiny_folder, None, quantize="int8").compare(saved)
    for flag in ("--save", "--against"):
        assert (
            cli.main(["compare", "--target", "./none", "--quantize", "int8", flag, str(saved)]) == 2
        )
        assert "int8 changes" in capsys.readouterr().err
