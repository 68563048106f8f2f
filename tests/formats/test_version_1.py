"""What commit 3003c66 wrote opens and resumes. The files in `version_1` are never rewritten.

`recipe.toml` made the run `finished`, whose checkpoints were then deleted, and the run
`interrupted`, which Ctrl-C stopped after four of its eight steps.
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.cli import main
from specjax.evaluation.outcomes import Outcome
from specjax.training.dataset.answers import Rollout
from specjax.training.job import TrainingJob
from specjax.training.recipe import check_recipe
from tests.support.checkpoints import edit_tensors

pytestmark = pytest.mark.usefixtures("stored")
STORED = Path(__file__).parent / "version_1"
EVAL = "eval --target target --drafter finished --nodes 7 --dtype float32 --prompts prompts.jsonl"
EVAL = [*f"{EVAL} --limit 2 --max-new-tokens 12 --plots svg --out evaluation --json".split()]


@pytest.fixture
def no_answering(monkeypatch):
    monkeypatch.setattr(Rollout, "answer", lambda *_: pytest.fail("the store was not used"))


def stores():
    return sorted(path.name for path in Path("store").iterdir())


def assert_trained_as_then(folder):
    ours, theirs = (load_file(Path(f, "model.safetensors")) for f in (folder, STORED / "finished"))
    for name, tensor in theirs.items():  # Other processors round otherwise.
        error = np.linalg.norm(np.float32(ours[name]) - np.float32(tensor))
        assert error < 0.01 * np.linalg.norm(np.float32(tensor)), name


def test_a_drafter_drafts_the_same_tree():
    expected = json.loads(Path("expected.json").read_text())
    engine = specjax.load("target", "finished", dtype="float32", nodes=7)
    reply = engine.generate("0 0 0 ", max_new_tokens=12)
    assert (reply.tokens, reply.rounds) == (expected["tokens"], expected["rounds"])
    nodes = engine.draft("0 0 0 ", max_new_tokens=12).nodes
    assert [[node.token, node.parent] for node in nodes] == [node[:2] for node in expected["tree"]]
    chances = [node[2] for node in expected["tree"][1:8]]
    assert [node.draft_probability for node in nodes[1:8]] == pytest.approx(chances, rel=1e-4)


def test_a_run_resumes_from_its_checkpoint_and_its_store(no_answering, capsys):
    before = stores()
    assert main(["train", "recipe.toml", "--out", "interrupted"]) == 0
    assert "Resuming from step 4" in capsys.readouterr().err
    assert_trained_as_then("interrupted")
    assert stores() == before


def test_a_new_run_shares_the_store(no_answering):
    before = stores()
    assert main(["train", "recipe.toml", "--out", "new"]) == 0
    assert_trained_as_then("new")
    assert stores() == before


def test_a_store_of_prompts_that_were_misread_serves_no_new_run():
    before, recipe = stores(), tomllib.loads(Path("recipe.toml").read_text())
    job = TrainingJob(check_recipe(recipe | {"data": "quiz.jsonl", "out": "new"}))
    assert "?\n\nA. x\nB. y" in job.tokenizer.spell(job.store.examples[0].tokens)
    assert stores() == sorted([*before, job.store.folder.name])


def test_a_finished_run_is_measured_again_and_keeps_its_weights():
    assert main(["train", "recipe.toml", "--out", "finished", "--nodes", "3"]) == 0
    weights = Path("finished/model.safetensors")
    assert weights.read_bytes() == (STORED / weights).read_bytes()
    assert "at 3 nodes" in Path("finished/README.md").read_text()


def test_an_evaluation_goes_on_in_its_folder(capsys):
    """Its timings are of other code, so they are kept beside new ones."""
    old = json.loads(Path("evaluation/report.json").read_text())
    kept = {path: path.read_bytes() for path in Path("evaluation/measurements").iterdir()}
    for content in kept.values():
        [[outcome]] = json.loads(content).values()
        assert Outcome.from_json(outcome).same
    assert main(EVAL) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_round"] == old["tokens_per_round"]
    assert len(kept) == 2 and all(path.read_bytes() == content for path, content in kept.items())
    assert main(EVAL) == 0
    assert "Measured 0 replies, and found 2" in capsys.readouterr().err


def test_an_evaluations_edited_report_is_kept(capsys):
    with Path("evaluation/report.md").open("a") as file:
        file.write("My notes.")
    assert main(EVAL) == 2
    assert "report.md was changed" in capsys.readouterr().err
    assert Path("evaluation/report.md").read_text().endswith("My notes.")


def test_a_saved_reference_passes():
    found = specjax.load("target", None, dtype="float32").compare(
        "reference.safetensors", samples=0
    )
    assert found.passed and not found.notes


def test_a_new_reference_knows_every_byte_of_its_model():
    pytest.importorskip("torch")
    specjax.save_reference("target", "new.safetensors", [[1]], max_new_tokens=2)
    edit_tensors(Path("target"), lambda tensors: tensors["model.embed_tokens.weight"][-1].fill(0))
    found = specjax.load("target", None, dtype="float32").compare("new.safetensors", samples=0)
    assert "differs from the saved one in model.embed_tokens.weight" in found.notes[0]
