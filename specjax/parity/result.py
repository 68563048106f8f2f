"""What a comparison returns."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from specjax.parity import display
from specjax.parity.divergence import Divergence


class Stage(NamedTuple):
    """The embedding, a layer, the head or its distribution, with its errors over the positions.

    `share` is how much of the tightest limit they use up. Above 1, rounding does not explain them.
    """

    name: str
    median_error: float
    largest_error: float
    share: float


class Difference(NamedTuple):
    """A token of the reply to a prompt, both counted from 0. A token of None is the reply's end.

    `margin` is the error in the baseline's logits that would explain it. `kind` is "tie" within the
    limit, "routing" for one of the few past it that a tie between experts can cause, or "fault".
    """

    prompt: int
    position: int
    token: int | None
    expected: int | None
    text: str | None
    expected_text: str | None
    margin: float
    kind: str
    seed: int | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """`summary` says in words what `figures` holds."""

    name: str
    against: str
    passed: bool
    summary: str
    figures: dict[str, float]
    stages: Sequence[Stage] = ()
    differences: Sequence[Difference] = ()

    @property
    def first_divergence(self) -> str | None:
        return next((stage.name for stage in self.stages if stage.share > 1), None)

    @staticmethod
    def of_stages(name: str, against: str, measure: str, stages: Sequence[Stage]) -> "Check":
        """`measure` says what the last stage's error is."""
        largest, share = stages[-1].largest_error, max(stage.share for stage in stages)
        summary = f"largest {measure} {largest:.2g}; {share:.0%} of the limit"
        if first := next((stage for stage in stages if stage.share > 1), None):
            where = f"first diverges at {first.name}, " * (len(stages) > 1)
            summary = f"{where}{first.share:.3g} times the limit; largest {measure} {largest:.2g}"
        figures = {"largest_error": largest, "share": share}
        return Check(name, against, first is None, summary, figures, stages)

    @staticmethod
    def of_tokens(
        name: str, against: str, count: int, differences: Sequence[Difference], limit: float
    ) -> "Check":
        kinds = collections.Counter(difference.kind for difference in differences)
        parts = [f"{count - len(differences)} of {count} equal"]
        parts += [f"{n} {display.KINDS[kind]}{'s' * (n > 1)}" for kind, n in sorted(kinds.items())]
        summary = f"{', '.join(parts)}; a tie is a margin up to {limit:.2g}"
        figures = {"tokens": count, "limit": limit}
        return Check(name, against, not kinds["fault"], summary, figures, (), differences)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """True if every check passed. It prints as a table, in a terminal and in a notebook."""

    setup: dict[str, Any]
    checks: list[Check]
    tokens_per_round: float | None
    speedup: float | None
    """Of greedy decoding over the baseline engine's, from these few replies only."""
    notes: list[str]
    divergence: Divergence | None = None
    """From the wide model, if the engine was loaded with `quantize`. It decides nothing."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def first_divergence(self) -> str | None:
        """Such as "embedding", "layer 3" (counted from 0) or "head"."""
        return next(filter(None, (check.first_divergence for check in self.checks)), None)

    def to_dict(self) -> dict[str, Any]:
        """For JSON. A figure that is not finite is None."""
        return {"passed": self.passed, "first_divergence": self.first_divergence, **_plain(self)}

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Stage | Difference | Divergence):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
