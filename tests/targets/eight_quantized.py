"""Quantised targets on a mesh. Run with JAX_NUM_CPU_DEVICES=8."""

import numpy as np
import pytest

import specjax
from tests.support.releases import narrow_share, write_release
from tests.support.thorough import thorough
from tests.targets.test_quantized import IDS, written


@pytest.mark.parametrize(
    ("family", "form", "mesh"),
    [
        ("dense", "awq", "model=2"),
        ("qwen3_next", "int4", "expert=2,model=2"),
        thorough("dense", "int4", "model=2"),
        thorough("dense", "gptq in activation order", "model=2"),
        thorough("qwen3_5_moe", "packed with zero points", "expert=2"),
    ],
)
def test_logits_are_those_of_one_device(tmp_path, family, form, mesh):
    folder, kind = written(tmp_path, family), form if form == "int4" else None
    folder = folder if kind else write_release(folder, form)
    one, spread = (
        specjax.load(folder, None, dtype="float32", quantize=kind, mesh=each)
        for each in (None, mesh)
    )
    np.testing.assert_allclose(spread.logits(IDS), one.logits(IDS), rtol=0, atol=2e-4)
    assert narrow_share(spread.target) > 0.3
