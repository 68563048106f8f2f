"""A comparison of methods as its recipe states it: drafters to train, and rows to measure."""

import dataclasses
import inspect
import json
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from specjax.drafters.sidecars import RECORD
from specjax.engine import Engine
from specjax.errors import SpecjaxError

logger = logging.getLogger(__name__)

SECTIONS = ("train", "drafters", "rows")
LOOKUP = "lookup"
# The settings that all rows must share to be measured on the same text.
_COMMON = ("target", "dtype", "quantize", "chat_template_kwargs")
# Trainings that agree on these read the same answers and features.
_OF_ANSWERS = (
    *("init", "taps", "store", "feature_cache", "keep_answers", "examples"),
    *("max_prompt_tokens", "max_new_tokens", "temperature", "top_k", "top_p"),
)


class Method(NamedTuple):
    name: str
    drafters: tuple[str, ...]
    over: tuple[str, ...]
    temperatures: tuple[float, ...]
    arguments: dict[str, Any]  # of `with_drafter`


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`trainings` has each drafter's whole settings for `specjax train`."""

    common: dict[str, Any]
    trainings: dict[str, dict[str, Any]]
    rows: list[Method]
    out: Path

    def engine(self, plain: Engine, row: Method, nodes: int) -> Engine:
        names = [name if name == LOOKUP else self.trainings[name]["out"] for name in row.drafters]
        try:
            return plain.with_drafter(
                names if names[1:] else names[0], nodes=nodes, **row.arguments
            )
        except SpecjaxError as error:
            raise SpecjaxError(f"Row {row.name}: {error}") from None

    def train(self, train: Callable[..., dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Train the drafters, and return their `training.json`. Answers are written untimed."""
        answered = []
        for name, settings in self.trainings.items():
            answers = [settings.get(key) for key in _OF_ANSWERS]
            if "temperature" not in settings:  # The default temperature depends on the kind.
                answers.append(settings.get("kind"))
            if "minutes" in settings and answers not in answered and not _is_finished(settings):
                logger.info("Writing the answers for %s", name)
                untimed = {key: value for key, value in settings.items() if key != "minutes"}
                with tempfile.TemporaryDirectory(dir=self.out) as scratch:
                    train(**untimed | {"out": scratch, "steps": 1, "held_out": 1})
                answered.append(answers)
        records = {}
        for name, settings in self.trainings.items():
            if not _is_finished(settings):
                logger.info("Training %s", name)
                if "minutes" in settings:  # No training may profit by another's compilation.
                    jax.clear_caches()
            records[name] = train(**settings)
        return records


def read_experiment(
    recipe: Mapping[str, Any],
    folder: Path,
    data: Sequence[str],
    out: Path,
    temperatures: Sequence[float],
    check_recipe: Callable[[Mapping[str, Any]], Any],
) -> Experiment:
    """Check all that can be checked before training. An `init` is relative to `folder`.

    A drafter without one, or with `init = false`, starts from scratch.
    """
    common = _table(recipe.get("train", {}), "[train]", ("data", "out"))
    if not isinstance(common.get("target"), str):
        raise SpecjaxError('The recipe names no target. Add target = "MODEL" under [train].')
    trainings = {}
    for name, own in _table(recipe.get("drafters", {}), "[drafters]", (LOOKUP,)).items():
        if not re.fullmatch(r"\w[\w.+-]*", name):
            raise SpecjaxError(f"The drafter {name!r} names a folder. Use letters, digits and -.")
        settings = common | _table(own, f"[drafters.{name}]", ("data", "out", *_COMMON))
        settings = {"verdict": False, **settings, "init": settings.get("init") or "none"}
        if not data:
            raise SpecjaxError("The drafters need their data: --data FILE.")
        settings |= {"data": list(data), "out": str(out / "drafters" / name)}
        init = settings["init"]
        if isinstance(init, str) and init not in ("none", "auto") and (folder / init).exists():
            settings["init"] = str(folder / init)
        try:
            checked = check_recipe(settings)
        except SpecjaxError as error:
            raise SpecjaxError(f"Drafter {name}: {error}") from None
        if not checked.steps and not checked.epochs and not (checked.minutes and checked.examples):
            raise SpecjaxError(
                f"Drafter {name}: give minutes and examples, or steps, or epochs. Otherwise the "
                "clock would decide how much data it gets."
            )
        trainings[name] = settings
    if data and not trainings:
        raise SpecjaxError("The recipe has no [drafters.NAME] to train. Leave out the data.")

    listed = recipe.get("rows")
    if not isinstance(listed, list) or not listed:
        raise SpecjaxError("The recipe has no rows. Add [[rows]] with a name and a drafter.")
    rows = [_row(values, [*trainings, LOOKUP], temperatures) for values in listed]
    by_name = {row.name: row for row in rows}
    for row in rows:
        if by_name[row.name] is not row:
            raise SpecjaxError(f"Two rows are named {row.name}. Rename one.")
        for other in row.over:
            if other not in by_name or other == row.name:
                raise SpecjaxError(f"Row {row.name}: over must name other rows, not {other!r}.")
            if not set(row.temperatures) & set(by_name[other].temperatures):
                raise SpecjaxError(f"Rows {row.name} and {other} share no temperature. Add one.")
    return Experiment(common, trainings, rows, out)


def _row(values: Any, known: Sequence[str], temperatures: Sequence[float]) -> Method:
    values = _table(values, "[[rows]]", ("nodes",))
    if not isinstance(name := values.pop("name", None), str) or not name.strip():
        raise SpecjaxError('A row has no name. Add name = "NAME" to each of [[rows]].')
    drafters, over = _listed(values.pop("drafter", [])), _listed(values.pop("over", []))
    own = _listed(values.pop("temperatures", list(temperatures)))
    for key, found, choices in (("drafter", drafters, known), ("temperatures", own, temperatures)):
        if not found or any(each not in choices for each in found):
            raise SpecjaxError(
                f"Row {name}: {key} must be one or more of {list(choices)}, not {list(found)}."
            )
    try:
        inspect.signature(Engine.with_drafter).bind(None, LOOKUP, **values)
    except TypeError as error:
        raise SpecjaxError(f"Row {name}: with_drafter {error}. Leave it out.") from None
    return Method(name, drafters, tuple(map(str, over)), tuple(map(float, own)), values)


def _table(values: Any, title: str, reserved: Sequence[str]) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise SpecjaxError(f"{title} must be a table of settings, not {values!r}.")
    for key in reserved:
        if key in values:
            raise SpecjaxError(f"{key} is decided outside {title}. Leave it out there.")
    return dict(values)


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,)


def _is_finished(settings: Mapping[str, Any]) -> bool:
    try:
        return json.loads(Path(settings["out"], RECORD).read_bytes())["finished"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
