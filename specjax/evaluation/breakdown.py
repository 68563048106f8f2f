"""One drafter's figures at one setting: over all prompts, by set, by category and by length."""

import bisect
import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specjax.evaluation.figures import Dialogues, figures, mean_of_sets
from specjax.evaluation.outcomes import Outcome
from specjax.evaluation.sweep import Measured, Question

DOUBLINGS = tuple(2**power for power in range(6, 21))
_NO_CATEGORY = "(none)"

Key = Callable[[Question, Outcome], Any]


def break_down(
    sets: Mapping[str, Measured], lengths: Sequence[int] = DOUBLINGS, *, chimeras: bool = False
) -> dict[str, Any]:
    """`lengths` are the upper bounds of the buckets of prompt lengths, in rising order."""

    def grouped(some: Sequence[Measured], key: Key) -> dict[Any, dict[str, Any]]:
        groups = dialogues_of(some, key)
        return {label: figures(groups[label], chimeras=chimeras) for label in sorted(groups)}

    def by_length(length: Key, ends: Sequence[int]) -> dict[str, dict[str, Any]]:
        groups = grouped(everything, lambda *each: bisect.bisect_left(ends, length(*each)))
        return {_span(ends, index): found for index, found in groups.items()}

    def of_set(measured: Measured) -> dict[str, Any]:
        found = figures(dialogues_of([measured])[None], chimeras=chimeras)
        # Whatever its letter case, a category goes by its first spelling.
        names = {r.row.category.casefold(): r.row.category for r, _ in reversed(measured)}
        parts: dict[str, Key] = {
            "categories": lambda request, _: names[request.row.category.casefold()] or _NO_CATEGORY,
            "turns": lambda request, _: str(request.turn),
        }
        for name, key in parts.items():
            found[name] = grouped([measured], key) if len({key(*m) for m in measured}) > 1 else {}
        found["differing_rows"] = [_place(r) for r, outcome in measured if not outcome.same]
        found["looping_rows"] = [_place(r) for r, outcome in measured if outcome.loops]
        return found

    everything = list(sets.values())
    return figures(dialogues_of(everything)[None], chimeras=chimeras) | {
        "files": {name: of_set(measured) for name, measured in sets.items()},
        "mean_of_files": mean_of_sets([dialogues_of([one])[None] for one in everything]),
        "prompt_lengths": by_length(lambda request, _: len(request.ids), lengths),
        "reply_lengths": by_length(lambda _, outcome: 1 + outcome.drafted.emitted, DOUBLINGS),
    }


def dialogues_of(sets: Sequence[Measured], key: Key | None = None) -> dict[Any, Dialogues]:
    """Group outcomes by `key`, or all under None. The turns of one prompt stay together."""
    groups: dict[Any, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, measured in enumerate(sets):
        for request, outcome in measured:
            groups[key and key(request, outcome)][index, request.number].append(outcome)
    return {label: list(dialogues.values()) for label, dialogues in groups.items()}


def _span(ends: Sequence[int], index: int) -> str:
    """Name a bucket in words, since a spreadsheet would read 1-12 as a date."""
    if index == len(ends):
        return f"over {ends[-1]}"
    return f"{ends[index - 1] + 1} to {ends[index]}" if index else f"up to {ends[0]}"


def _place(request: Question) -> str:
    return request.row.place + (f", turn {request.turn}" if request.turn > 1 else "")
