import csv
import io
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

from specjax import Reply
from specjax.evaluation import intervals, markup
from specjax.evaluation.figures import figures, mean_of_sets
from specjax.evaluation.outcomes import Outcome, ends_in_loop
from specjax.pictures.glyphs import visible


def outcome(rounds, seconds, plain_seconds, **changes):
    def reply(rounds, seconds):
        tokens = list(range(1 + sum(rounds)))
        return Reply(tokens, "", "stop", None, rounds, 0.0, 0.0, 1, 0, 0.0, 1.0, seconds)

    pair = reply(rounds, seconds), reply([1] * sum(rounds), plain_seconds)
    return Outcome.of(*pair)._replace(**changes)


def test_the_figures_of_a_worked_example():
    first, second = outcome([4, 2], 1, 6), outcome([1, 1, 1, 1], 3, 2, loops=True, same=False)
    found = figures([[first, second], [outcome([], 0, 0)]])
    expected = {
        **{"prompts": 2, "replies": 3, "tokens": 13, "same_as_plain": 2, "looping": 1},
        **{"tokens_per_round": 10 / 6, "mean_tokens_per_round": 2},
        **{"tokens_per_round_without_loops": 3, "same_as_plain_share": 2 / 3},
        **{"tokens_per_second": 10 / 4, "plain_tokens_per_second": 10 / 8, "speedup": 2},
        **{"mean_speedup": (1 + 1 / 2) / (1 / 6 + 3 / 4), "end_to_end_speedup": 11 / 7},
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["acceptance_by_position"] == [2 / 6, 1 / 6, 1 / 6]
    assert found["speedup_interval"] is None  # The turns of one prompt are no sample of two.


def test_the_intervals_are_those_of_a_slow_bootstrap():
    random = np.random.default_rng(3)
    rounds = [random.integers(1, 6, random.integers(1, 9)).tolist() for _ in range(60)]
    seconds = random.uniform(1, 2, 60), random.uniform(1, 9, 60)
    found = figures([[outcome(*each)] for each in zip(rounds, *seconds, strict=True)])
    tokens, passes, second = np.array([(sum(r), len(r), sum(x > 2 for x in r)) for r in rounds]).T
    for interval, top, bottom in (
        (found["speedup_interval"], seconds[1], seconds[0]),
        (found["mean_speedup_interval"], seconds[1] / tokens, seconds[0] / tokens),
        (found["mean_tokens_per_round_interval"], tokens / passes, np.ones(60)),
        (found["acceptance_by_position_interval"][1], second, passes),
    ):
        low, high = stats.bootstrap(
            (top, bottom),
            lambda a, b, axis: a.sum(axis) / b.sum(axis),
            paired=True,
            method="percentile",
            rng=np.random.default_rng(1),
        ).confidence_interval
        assert interval == pytest.approx((low, high), abs=0.06 * (high - low))


def test_sets_weigh_the_same_and_are_resampled_apart():
    small = [[outcome([size], 1, 1)] for size in range(1, 21)]
    found = mean_of_sets([small, [[outcome([2] * 50, 1, 1)]] * 3])
    assert found["tokens_per_round"] == statistics.mean([10.5, 2])
    one, two = (np.ptp(mean_of_sets([small] * n)["tokens_per_round_interval"]) for n in (1, 2))
    assert two == pytest.approx(one / 2**0.5, rel=0.06)


@pytest.mark.parametrize("count", [0, 7, 20])
def test_a_share_has_wilsons_interval(count):
    z = 1.959964
    margin = z * (count * (20 - count) / 20 + z**2 / 4) ** 0.5
    expected = [(count + z**2 / 2 + side * margin) / (20 + z**2) for side in (-1, 1)]
    assert intervals.proportion(count, 20).interval == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(("period", "needed"), [(1, 33), (5, 37), (50, 100)])
def test_a_loop_is_32_tokens_and_a_whole_period_that_repeat(period, needed):
    opening, loop = [-1, -2, -3], [i % period for i in range(needed)]
    assert ends_in_loop(loop) and ends_in_loop(opening + loop)
    assert not any(map(ends_in_loop, (loop[1:], opening + loop[1:], [*loop, -1])))


PIECES = [*"`|\\*_<>&[]()!#$~\n\r\t =+-@;,\"'a\x1b\u202e\udc80", "<b>", "www.a.b", "a://b", "&lt;"]
texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(max_examples=200)
@given(texts)
def test_a_cell_stays_text_in_markdown(text):
    page = markup.markdown_table([["a", "b"], [text, "c"]])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(page)
    *_, cell, last = cells = [token.children for token in tokens if token.type == "inline"]
    assert (len(cells), last[0].content) == (4, "c")
    assert {part.type for part in cell} <= {"text", "code_inline"}
    assert "".join(part.content for part in cell).strip() == visible(text).strip()
    assert not any(part.type == "text" and set("$@:#") & set(part.content) for part in cell)


@settings(max_examples=200)
@given(texts)
def test_a_cell_stays_text_in_a_spreadsheet(text):
    data = markup.spreadsheet([[text, -1.5, None]]).decode("utf-8-sig")
    ((cell, *rest),) = csv.reader(io.StringIO(data))
    assert (cell.replace("'", ""), rest) == (visible(text).replace("'", ""), ["-1.5", ""])
    assert not any(part.lstrip(' "').startswith(tuple("=+-@")) for part in cell.split(";"))
