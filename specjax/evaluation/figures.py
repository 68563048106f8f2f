"""From outcomes to the figures that papers report, each with its 95% interval.

A figure is pooled, as a ratio of sums over all replies, unless its name starts with `mean_`. Those
give each reply the same weight. A figure with nothing to divide by is None.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.evaluation import intervals
from specjax.evaluation.intervals import Draws, Estimate, ratio
from specjax.evaluation.outcomes import Outcome, Pace

Dialogues = Sequence[Sequence[Outcome]]
"""For each prompt, the outcomes of its turns, which a resample draws together."""


def figures(dialogues: Dialogues, *, chimeras: bool = False) -> dict[str, Any]:
    replies = [outcome for turns in dialogues for outcome in turns]
    same, looping = sum(o.same for o in replies), sum(o.loops for o in replies)
    estimates = _estimates(*_draws(dialogues))
    positions = [estimates.pop(name) for name in list(estimates) if isinstance(name, int)]
    estimates["same_as_plain_share"] = intervals.proportion(same, len(replies))
    estimates["looping_share"] = intervals.proportion(looping, len(replies))
    if not chimeras:
        del estimates["chimera_rate"]
    return {
        "prompts": len(dialogues),
        "replies": len(replies),
        "tokens": sum(1 + o.drafted.emitted for o in replies),
        "same_as_plain": same,
        "looping": looping,
        "cut": sum(o.is_cut for o in replies),
        **_flat(estimates),
        "compile_seconds": sum(o.drafted.compile + o.plain.compile for o in replies),
        "plain_compile_seconds": sum(o.plain.compile for o in replies),
        "acceptance_by_position": [position.value for position in positions],
        "acceptance_by_position_interval": [position.interval for position in positions],
    }


def mean_of_sets(sets: Sequence[Dialogues]) -> dict[str, Any]:
    """The unweighted mean over the sets, as papers give it. Each set is resampled separately."""
    draws, counts = zip(*(_draws(each, seed) for seed, each in enumerate(sets)), strict=True)
    names = [name for name in draws[0] if isinstance(name, str) and name != "chimera_rate"]
    means = {name: np.mean([each[name] for each in draws], axis=0) for name in names}
    return _flat(_estimates(means, {name: min(each[name] for each in counts) for name in names}))


def _draws(dialogues: Dialogues, seed: int = 0) -> tuple[dict[Any, Draws], dict[Any, int]]:
    """Each figure's draws, and how many prompts contribute. Integer keys are draft positions."""
    depth = max((len(o.drafted.rounds) - 2 for turns in dialogues for o in turns), default=0)
    blank = Pace([], 0, 0, 0)
    names = list(_terms(Outcome(blank, blank, False, False, False), depth))
    totals = np.zeros((len(dialogues), len(names)))
    for row, turns in zip(totals, dialogues, strict=True):
        for outcome in turns:
            row += list(_terms(outcome, depth).values())
    sums = dict(zip(names, intervals.resampled_sums(totals, seed), strict=True))
    present = dict(zip(names, np.count_nonzero(totals, axis=0).tolist(), strict=True))

    def over(top: Any, bottom: str) -> Draws:
        return ratio(sums[top], sums[bottom])

    speeds = over("emitted", "decode"), over("plain_emitted", "plain_decode")
    draws = {
        "tokens_per_round": over("emitted", "rounds"),
        "mean_tokens_per_round": over("per_round", "decoded"),
        "tokens_per_round_without_loops": over("unlooped_emitted", "unlooped_rounds"),
        "tokens_per_second": speeds[0],
        "plain_tokens_per_second": speeds[1],
        "speedup": ratio(*speeds),
        "mean_speedup": ratio(
            over("plain_per_token", "plain_decoded"), over("per_token", "decoded")
        ),
        "end_to_end_speedup": ratio(over("tokens", "whole"), over("plain_tokens", "plain_whole")),
        "chimera_rate": over("chimeras", "nodes"),
        **{position: over(position, "rounds") for position in range(1, depth + 1)},
    }
    divisors = {
        "tokens_per_round_without_loops": "unlooped_rounds",
        "end_to_end_speedup": "whole",
        "chimera_rate": "nodes",
    }
    return draws, {name: present[divisors.get(name, "rounds")] for name in draws}


def _terms(outcome: Outcome, depth: int) -> dict[Any, float]:
    """What one reply adds to the sums."""
    terms: dict[Any, float] = {}
    for side, pace in (("", outcome.drafted), ("plain_", outcome.plain)):
        emitted = pace.emitted
        terms[f"{side}tokens"], terms[f"{side}whole"] = 1 + emitted, pace.prefill + pace.decode
        terms[f"{side}emitted"], terms[f"{side}decode"] = emitted, pace.decode
        terms[f"{side}decoded"] = emitted > 0
        terms[f"{side}per_token"] = pace.decode / emitted if emitted else 0
    rounds = terms["rounds"] = sum(outcome.drafted.rounds)
    terms["per_round"] = terms["emitted"] / rounds if rounds else 0
    for name in ("emitted", "rounds"):
        terms[f"unlooped_{name}"] = 0 if outcome.loops else terms[name]
    terms["chimeras"], terms["nodes"] = outcome.chimeras
    # A round that accepts a draft at some position emits one token more than that.
    return terms | {at: sum(outcome.drafted.rounds[at + 1 :]) for at in range(1, depth + 1)}


def _estimates(draws: Mapping[Any, Draws], prompts: Mapping[Any, int]) -> dict[Any, Estimate]:
    return {name: intervals.estimate(each, prompts[name]) for name, each in draws.items()}


def _flat(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {
        key: part
        for name, estimate in estimates.items()
        for key, part in zip((name, f"{name}_interval"), estimate, strict=True)
    }
