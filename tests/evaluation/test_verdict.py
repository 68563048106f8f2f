"""Paired differences and verdicts, of measurements that are made up."""

import numpy as np
import pytest

from specjax.data import Row
from specjax.evaluation.breakdown import dialogues_of
from specjax.evaluation.figures import figures
from specjax.evaluation.outcomes import Outcome, Pace
from specjax.evaluation.paired import differences
from specjax.evaluation.sweep import Question
from specjax.evaluation.verdict import as_lines, verdict

SPREAD = np.linspace(0.6, 1.4, 20)


def measured(speedups, per_round=2, pace=1.0):
    """Replies of 60 tokens. `pace` is the seconds that plain decoding takes for one."""
    plain, found = Pace([0, 60], 0, pace, 0), []
    for at, (speedup, size) in enumerate(np.broadcast(speedups, per_round)):
        drafted = Pace([0] * size + [60 // size], 0, pace / speedup, 0)
        question = Question(at, 1, Row("", "", [], [], None), [])
        found.append((question, Outcome(drafted, plain, True, False, False)))
    return {"set": found}


def judged(*rows, **settings):
    shared = {"temperature": 0, "batch_size": 1, "budget": 3, "nodes": 3, "drafting": {}}
    cells = [
        {**shared, "method": name, "drafter": name, **settings}
        | figures(dialogues_of([row["set"]])[None])
        for name, row in zip("abc", rows, strict=False)
    ]
    return verdict(cells, rows)


def test_a_difference_is_paired_and_free_of_the_machines_pace():
    found = differences(measured(1.02 * SPREAD, 3, pace=5.0), measured(SPREAD, 2))
    assert found["speed_gain_interval"] == pytest.approx((0.02, 0.02))
    assert (found["tokens_per_round_difference"], found["tokens_per_round_gain"]) == (1, 0.5)
    sizes = np.array([2, 6] * 10)
    same = differences(measured(SPREAD, sizes), measured(SPREAD, sizes))
    swapped = differences(measured(SPREAD, sizes), measured(SPREAD, sizes[::-1]))
    assert same["tokens_per_round_difference_interval"] == (0, 0)
    low, high = swapped["tokens_per_round_difference_interval"]
    assert low < -0.5 and high > 0.5


def test_the_fastest_row_wins_and_its_equals_are_named():
    rows = measured(1.95 * SPREAD), measured(2 * SPREAD), measured(1.95 * SPREAD[::-1])
    found = judged(*rows)
    assert (found["outcome"], found["row"]) == ("faster", "b at 3 nodes")
    assert found["tied"] == ["c at 3 nodes"] and "told apart from c at" in found["text"]
    assert "too narrow" not in found["text"]
    assert "too narrow" in judged(rows[0], batch_size=4)["text"]
    assert "With 8 prompts" in judged(measured([2.0] * 8))["text"]


def test_the_flags_are_ready_for_a_shell():
    drafting = {"noise_aware": False, "width": 1}
    found = judged(measured(2 * SPREAD), drafter=["my drafter", "lookup"], drafting=drafting)
    assert (
        found["flags"]
        == "--drafter 'my drafter' --also lookup --nodes 3 --noise-aware off --width 1"
    )
    assert judged(measured(2 * SPREAD), budget="auto")["flags"] == "--drafter a"


@pytest.mark.parametrize(
    ("rows", "outcome", "words"),
    [
        ([measured(1.11 * SPREAD)], "undecided", "The best speed-up is 1.04 [0.9"),
        ([measured([1.04] * 20, per_round=1)], "undecided", "no drafter is shown"),
        ([measured(0.7 * SPREAD), measured(0.8 * SPREAD)], "slower", "use plain decoding"),
        ([measured(0.7 * SPREAD), measured(1.05 * SPREAD)], "undecided", "with b at 3"),
        ([measured([3.0] * 5)], "undecided", "too few prompts"),
    ],
)
def test_no_drafter_is_recommended_without_evidence(rows, outcome, words):
    found = judged(*rows)
    assert (found["outcome"], found["row"]) == (outcome, None) and words in found["text"]


def test_each_setting_has_one_line():
    found = judged(measured(2 * SPREAD), method="two\nlines")
    assert as_lines([found]).startswith("Verdict: use two")
    _, second = as_lines([found, found | {"temperature": 0.7}]).splitlines()
    assert second.startswith("Verdict at temperature 0.7, batch size 1: use")
