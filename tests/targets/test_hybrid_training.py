"""Training against a target with recurrent states and experts."""

import pytest

from specjax.training import acceptance, train
from tests.support.hybrids import write_hybrid
from tests.training.test_run import FRESH, SHAPES, lines, write_prompts


@pytest.mark.usefixtures("unoptimised")
def test_a_drafter_learns_a_hybrid_moe(tmp_path, monkeypatch):
    # Measuring would compile decoding with a drafter, which other tests cover.
    monkeypatch.setattr(acceptance, "measure", lambda *_: acceptance.summarise([1], 3))
    write_hybrid(target := tmp_path / "target", "qwen3_5_moe")
    files = {"data": write_prompts(tmp_path / "p.jsonl", 4), "store": tmp_path / "store"}
    settings = SHAPES | FRESH | files | {"steps": 30, "layers": 1, "block_size": 4}
    settings |= {"optimizer": "adamw", "learning_rate": 6e-3}
    train(target=target, out=tmp_path / "out", **settings)
    losses = [line["loss"] for line in lines(tmp_path / "out") if "loss" in line]
    assert losses[-1] < 0.8 * losses[0]
