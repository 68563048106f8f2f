"""Training against a target with recurrent states and experts."""

import pytest

import specjax
from specjax.training import acceptance, train
from tests.support.hybrids import write_hybrid
from tests.support.kinds import MFDUBTree
from tests.support.thorough import THOROUGH, thorough
from tests.training.test_run import FRESH, SHAPES, lines, write_prompts


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3_5_moe", {"kind": "dflash"}), thorough("ling", {"kind": MFDUBTree.kind, "modes": 2})],
)
@THOROUGH
def test_a_drafter_learns_a_hybrid_moe(tmp_path, monkeypatch, family, kind):
    # Measuring would compile decoding with a drafter, which other tests cover.
    monkeypatch.setattr(acceptance, "measure", lambda *_: acceptance.summarise([1], 3))
    write_hybrid(target := tmp_path / "target", family)
    files = {"data": write_prompts(tmp_path / "p.jsonl", 4), "store": tmp_path / "store"}
    settings = SHAPES | FRESH | files | kind | {"steps": 30, "layers": 1, "block_size": 4}
    settings |= {"optimizer": "adamw", "learning_rate": 6e-3}
    train(target=target, out=tmp_path / "out", **settings)
    losses = [line["loss"] for line in lines(tmp_path / "out") if "loss" in line]
    assert losses[-1] < 0.8 * losses[0]

    plain = specjax.load(target, None, dtype="float32")
    engine = plain.with_drafter([tmp_path / "out", "lookup"], nodes=7)
    drafted, expected = (e.generate("ab ab ab", max_new_tokens=24) for e in (engine, plain))
    assert drafted.tokens == expected.tokens
