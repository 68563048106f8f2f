"""A release gives transformers' logits for the weights that its own library unpacks."""

import numpy as np
import pytest

import specjax
from tests.checkpoints.libraries import LIBRARIES, torch
from tests.support.checkpoints import write_target
from tests.support.releases import EVEN, narrow_share, write_release
from tests.support.thorough import THOROUGH

IDS = np.random.default_rng(0).integers(264, size=40).tolist()


@THOROUGH
@pytest.mark.parametrize("form", LIBRARIES)
def test_logits(tmp_path, form):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    narrow = write_release(wide := write_target(tmp_path / "wide", **EVEN), LIBRARIES[form])
    theirs = AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32)
    engine = specjax.load(narrow, None, dtype="float32")
    error = np.abs(engine.logits(IDS) - theirs(torch.tensor([IDS])).logits[0].detach().numpy())
    print(f"{form}: largest error {error.max():.1e}")
    assert error.max() < 2e-4
    assert narrow_share(engine.target) >= 0.8
