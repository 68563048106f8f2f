"""The families of `test_relatives.py` on a mesh. Run with JAX_NUM_CPU_DEVICES=8."""

import numpy as np
import pytest

import specjax
from tests.support.families import MODELS, torch, write_family
from tests.targets.test_relatives import IDS

# There are two key heads, so four devices must share them.
CASES = [*((name, "model=2") for name in MODELS), ("qwen3_next", "expert=2,model=2")]


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_logits(tmp_path, name, mesh):
    expected = write_family(tmp_path, name)(torch.tensor([IDS])).logits[0].detach().numpy()
    found = specjax.load(tmp_path, None, mesh=mesh).logits(IDS)
    assert np.abs(found - expected).max() < 2e-5 * np.abs(expected).max()
