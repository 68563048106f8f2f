"""Differences between two rows that answered the same prompts, with paired 95% intervals.

Both rows get the same resamples of prompts, so a prompt that is easy for both widens no interval.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.evaluation import intervals
from specjax.evaluation.breakdown import dialogues_of
from specjax.evaluation.intervals import Draws, ratio
from specjax.evaluation.outcomes import Outcome
from specjax.evaluation.sheets import Figures, row_name
from specjax.evaluation.sweep import Measured

Sets = Mapping[str, Measured]


def differences(ours: Sets, baseline: Sets) -> dict[str, Any]:
    """Ours less the baseline's tokens per round, and the relative gains in that and in speed."""
    sides = [dialogues_of(list(side.values()))[None] for side in (ours, baseline)]
    totals = np.array([[*_totals(a), *_totals(b)] for a, b in zip(*sides, strict=True)], float)
    own, other = (_figures(*half) for half in np.split(intervals.resampled_sums(totals), 2))
    draws = {
        "tokens_per_round_difference": own[0] - other[0],
        "tokens_per_round_gain": ratio(own[0], other[0]) - 1,
        "speed_gain": ratio(own[1], other[1]) - 1,
    }
    found = {}
    for name, each in draws.items():
        estimate = intervals.estimate(each, int(np.count_nonzero(totals[:, 0])))
        found[name], found[f"{name}_interval"] = estimate
    return found


def add_differences(cells: Sequence[dict[str, Any]], measured: Sequence[Sets]) -> None:
    """Set each cell but the first against its baseline, over all prompts and in each set."""
    for index, cell in enumerate(cells[1:], 1):
        at = _baseline(cells, index)
        ours, theirs, named = measured[index], measured[at], {"baseline": row_name(cells[at])}
        cell |= named | differences(ours, theirs)
        for name, of_set in cell["files"].items():
            of_set |= named | differences({name: ours[name]}, {name: theirs[name]})


def _baseline(cells: Sequence[Figures], index: int) -> int:
    """The first method at the same budget, or else the first row."""
    wanted = cells[0]["method"], cells[index]["budget"]
    return next(
        (at for at in range(index) if (cells[at]["method"], cells[at]["budget"]) == wanted), 0
    )


def _totals(turns: Sequence[Outcome]) -> list[float]:
    rows = [
        (
            o.drafted.emitted,
            sum(o.drafted.rounds),
            o.drafted.decode,
            o.plain.emitted,
            o.plain.decode,
        )
        for o in turns
    ]
    return np.sum(rows, axis=0).tolist()


def _figures(
    emitted: Draws, rounds: Draws, seconds: Draws, plain_emitted: Draws, plain_seconds: Draws
) -> tuple[Draws, Draws]:
    """Tokens per round and speed-up.

    Plain decoding cancels between rows that were timed together. For a row that a later run added,
    it takes out the change in the machine's pace.
    """
    speedup = ratio(ratio(emitted, seconds), ratio(plain_emitted, plain_seconds))
    return ratio(emitted, rounds), speedup
