"""What a check found."""

from collections.abc import Sequence
from typing import NamedTuple

XLA = "XLA"


class Trial(NamedTuple):
    """How one candidate fared. With a `problem` it is set aside."""

    name: str
    error: float | None = None
    seconds: float | None = None
    problem: str | None = None


class Verdict(NamedTuple):
    """The trials of an operation at some shapes, or the reason why it is `unchecked`."""

    name: str
    shapes: str
    trials: tuple[Trial, ...] = ()
    unchecked: str | None = None

    @property
    def choice(self) -> str:
        timed = [one for one in self.trials if one.seconds is not None and not one.problem]
        return min(timed, key=lambda one: one.seconds or 0).name if timed else XLA

    @property
    def faults(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.problem]


def from_json(values: list) -> Verdict:
    """Raises `TypeError` or `ValueError` unless these are a verdict's values."""
    name, shapes, rows, unchecked = values
    trials = tuple(Trial(*row) for row in rows)
    for trial in trials:
        kinds = str, float | None, float | None, str | None
        if not all(map(isinstance, trial, kinds)):
            raise TypeError(f"{trial} is damaged.")
    return Verdict(name, shapes, trials, unchecked)


def agreed(verdicts: Sequence[Verdict]) -> Verdict:
    """Of several processes. A candidate must be right in all, and has the first one's time."""
    everywhere = [{trial.name: trial for trial in verdict.trials} for verdict in verdicts]
    faults = {trial.name: trial for verdict in verdicts[::-1] for trial in verdict.faults}
    shared = {name: x for name, x in everywhere[0].items() if all(name in e for e in everywhere)}
    unchecked = next((verdict.unchecked for verdict in verdicts if verdict.unchecked), None)
    return verdicts[0]._replace(trials=tuple((shared | faults).values()), unchecked=unchecked)
