import shutil

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax.evaluation.replay import Recording, Replayer, record, replay
from tests.evaluation.conftest import PROMPTS, TAPS
from tests.support.checkpoints import edit_tensors


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_rounds_equal_those_of_decoding(engine, tmp_path, temperature):
    options = {"temperature": temperature, "max_new_tokens": 25}
    endless = [set(reply.tokens) for reply in engine.generate_many(PROMPTS, seed=7, **options)]
    options["eos_token_id"] = min(set.union(*endless) - set.intersection(*endless))
    replies = engine.generate_many(PROMPTS, seed=7, **options)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    assert max(max(reply.rounds, default=0) for reply in replies) > 2

    np.savez(tmp_path / "kept.npz", **record(engine, PROMPTS, TAPS, 7, **options)._asdict())
    kept = Recording.load(tmp_path / "kept.npz")
    answers = [reply.tokens for reply in replies]
    assert [kept.answer(index) for index in range(len(PROMPTS))] == answers
    assert replay(engine, kept) == [reply.rounds for reply in replies]
    known = record(engine, PROMPTS, TAPS, 7, answers=answers, **options)
    assert replay(engine, known) == [reply.rounds for reply in replies]


def test_a_drafter_gets_the_noise_of_each_prompt(engine, reader):
    options = {"temperature": 1e6, "max_new_tokens": 60}
    assert replay(reader, record(engine, PROMPTS, TAPS, 2**64 - 2, **options)) == [[21, 21, 17]] * 5


def test_a_tree_at_an_anchor_is_that_of_the_round(engine):
    replayer = Replayer(engine, record(engine, PROMPTS, TAPS, 0, temperature=1, max_new_tokens=20))
    drafts = replayer.drafts(1)
    assert len({str(draft.tree.tokens[0, 1:]) for draft in drafts}) > 1
    for draft in drafts:
        np.testing.assert_equal(
            *([*map(np.asarray, tree)] for tree in (draft.tree, replayer.tree_at(1, draft.anchor)))
        )


def test_mistakes_are_named(engine, tmp_path):
    good = record(engine, PROMPTS, TAPS, 0, max_new_tokens=2)
    (tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    for mistake, cause in [
        (lambda: replay(engine, good._replace(taps=np.array([2]))), r"reads layers \[1\]"),
        (lambda: replay(engine, good._replace(target=np.array("other"))), "another target"),
        (lambda: record(engine, PROMPTS, (3,), 0), "layers from 0 to 2"),
        (lambda: record(engine, PROMPTS, TAPS, 0, stop="a"), "stop string"),
        (lambda: record(engine, [], TAPS, 0), "at least one prompt"),
        (lambda: Recording.load(tmp_path / "cut.npz"), "not a recording"),
    ]:
        with pytest.raises(SpecjaxError, match=cause):
            mistake()


def test_a_recording_is_of_all_the_weights(engine, small_target, small_drafter, tmp_path):
    """A merged adapter leaves most of them as they were."""
    merged = shutil.copytree(small_target, tmp_path / "merged")
    edit_tensors(merged, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-1].fill(0))
    other = specjax.load(merged, small_drafter, dtype="float32", nodes=15)
    with pytest.raises(SpecjaxError, match="another target"):
        replay(other, record(engine, PROMPTS, TAPS, 7, max_new_tokens=25))
