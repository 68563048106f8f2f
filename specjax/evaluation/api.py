"""`specjax.evaluate`, and the `Evaluation` that it returns."""

import copy
import dataclasses
import inspect
import json
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import jax

from specjax.core.interfaces import Drafter
from specjax.data import BadRow, Row
from specjax.data.rows import row_of
from specjax.drafters.options import Drafting
from specjax.engine import Engine, Source, load
from specjax.errors import SpecjaxError
from specjax.evaluation import sheets
from specjax.evaluation.measure import measure
from specjax.evaluation.plan import Arm, EvalPlan, read_plan
from specjax.evaluation.publish import publish
from specjax.serving.options import check_prompts

_DRAFTING = {field.name for field in dataclasses.fields(Drafting)}
_OF_TARGET = inspect.signature(load).parameters.keys() - {"drafter", *_DRAFTING}
_FILE_NAME = re.compile(r"\S+\.(jsonl?|[ct]sv|txt|parquet|arrow|gz)")


class Evaluation:
    """The figures of `specjax.evaluate`. It prints as the tables of `specjax eval`."""

    def __init__(self, report: Mapping[str, Any], details: bool = False) -> None:
        self._report, self._details = json.loads(json.dumps(report)), details

    @property
    def verdict(self) -> str:
        """Which row to use: a line for each temperature and batch size."""
        return self._report["verdict"]

    @property
    def cells(self) -> list[dict[str, Any]]:
        """The settings and the figures of each row."""
        return self._report["cells"]

    def to_dict(self) -> dict[str, Any]:
        """What `specjax eval --json` prints."""
        return copy.deepcopy(self._report)

    def __repr__(self) -> str:
        return sheets.as_text(self._report, self._details).rstrip()


def evaluate(
    target: Engine | Source | None = None,
    drafters: Any = None,
    prompts: Any = None,
    **settings: Any,
) -> Evaluation:
    """Measure drafters against plain decoding and each other, as `specjax eval` does.

    Args:
        target: A hub id, a folder or an engine. None takes the engines among the drafters, or else
            the command's default.
        drafters: A list of drafters, or a dictionary of them by the names of their rows. Each is
            what `load` takes, your own `core.Drafter` included, or an engine over the same target
            weights. None takes the target engine's own drafter, or else "auto".
        prompts: A list of prompts, or a file, folder or hub data set, or a list of files.
        settings: The flags of `specjax eval` under their Python names.
    """
    plan = _plan(target, drafters, prompts, {k: v for k, v in settings.items() if v is not None})
    report = measure(plan)
    if plan.out and jax.process_index() == 0:
        publish(report, plan.out, plan.plots)
    return Evaluation(report, plan.details)


def _plan(target: Any, drafters: Any, prompts: Any, settings: dict[str, Any]) -> EvalPlan:
    if "prefix_cache_gb" in settings:
        raise SpecjaxError("A timing prefills every prompt whole. Leave prefix_cache_gb out.")
    named = _named(_chosen(target, drafters, settings))
    objects = {name: each for name, each in named.items() if isinstance(each, Engine | Drafter)}
    shaping = settings.keys() & {"also", "budgets", *_DRAFTING}
    if shaping and objects and len(objects) == len(named):
        raise SpecjaxError(
            f"{min(shaping)} would have no effect: an engine or a drafter that is given as an "
            "object makes its own trees. Leave it out, or name a drafter."
        )
    engine = _shared_engine(target, objects, settings)
    if engine:
        target = engine.model.checkpoint.name if engine.model.checkpoint else "an engine"
    files, listed = _sorted_prompts(prompts)
    given = {"target": target, "prompts": files, **settings}
    given = {name: _plain(value) for name, value in given.items() if value is not None}
    methods = [
        {"name": name, "drafter": name if name in objects else _names(each)}
        for name, each in named.items()
    ]
    plan = read_plan({"methods": given.pop("methods", methods)}, given, listed)
    arms = []
    for arm in plan.arms:
        if arm.method not in objects:
            arms.append(arm)
        elif not arms or arms[-1].method != arm.method:  # One row, whatever the budgets.
            arms.append(Arm(arm.method, {"drafter": [arm.method]}, objects[arm.method]))
    return dataclasses.replace(plan, arms=arms, engine=engine)


def _chosen(target: Any, drafters: Any, settings: dict[str, Any]) -> Any:
    """The drafters, however they were given. Takes `drafter` out of `settings`."""
    if drafters is not None and (others := settings.keys() & {"drafter", "methods"}):
        raise SpecjaxError(f"Both drafters and {min(others)} are set. Keep one.")
    if "methods" in settings:
        return {}
    if "drafter" in settings:
        return [settings.pop("drafter")]
    if drafters is None:
        return [target if isinstance(target, Engine) else "auto"]
    if isinstance(drafters, Mapping | list | tuple) and not drafters:
        raise SpecjaxError("drafters is empty. Give one or more.")
    return drafters if isinstance(drafters, Mapping | list | tuple) else [drafters]


def _named(drafters: Any) -> dict[str, Any]:
    """The drafters by their rows' names. Objects of one class are numbered."""
    if isinstance(drafters, Mapping):
        return dict(drafters)
    named: dict[str, Any] = {}
    for each in drafters:
        if isinstance(each, Engine | Drafter):
            name = type(each.drafter if isinstance(each, Engine) else each).__name__
            name += f" {len(named) + 1}" * (name in named)
        elif (name := " + ".join(_names(each))) in named:
            raise SpecjaxError(f"The drafter {name} is listed twice. Remove one.")
        named[name] = each
    return named


def _names(drafter: Any) -> list[str]:
    names = _plain(drafter if isinstance(drafter, list | tuple) else [drafter])
    if not all(name is None or isinstance(name, str) for name in names):
        raise SpecjaxError(
            f"{reprlib.repr(drafter)} is not a drafter. Give a name, a list of names, an engine, "
            "or an object with the members of core.Drafter."
        )
    return ["none" if name is None else name for name in names]


def _shared_engine(
    target: Any, objects: Mapping[str, Any], settings: Mapping[str, Any]
) -> Engine | None:
    """The engine whose target all rows use, if any was given."""
    engines = [each for each in (target, *objects.values()) if isinstance(each, Engine)]
    if not engines:
        return None
    if not isinstance(target, Engine | None):
        raise SpecjaxError("The engines among the drafters bring their target. Leave target out.")
    if loading := settings.keys() & _OF_TARGET:
        raise SpecjaxError(f"The engine is loaded already. Give {min(loading)} to specjax.load.")
    if any(engine.target is not engines[0].target for engine in engines):
        raise SpecjaxError("The engines must share one target. Make them with with_drafter.")
    return engines[0]


def _sorted_prompts(prompts: Any) -> tuple[list[Any] | None, list[Row]]:
    """The files that `prompts` names, or else its own rows."""
    if prompts is None:
        return None, []
    if isinstance(prompts, str | os.PathLike):
        return [prompts], []
    if not (prompts := check_prompts(prompts)):
        raise SpecjaxError("prompts is empty. Give one or more.")
    if files := [each for each in prompts if _is_file(each)]:
        if len(files) < len(prompts):
            raise SpecjaxError(f"prompts has both prompts and the file {files[0]}. Keep one kind.")
        return files, []
    rows = []
    for index, prompt in enumerate(prompts):
        try:
            rows.append(row_of(_plain(prompt), f"prompts[{index}]"))
        except BadRow as fault:
            raise fault.at(f"prompts[{index}]") from None
    return None, rows


def _is_file(prompt: Any) -> bool:
    """A misspelled file must be reported as missing, and not be asked as a question."""
    if isinstance(prompt, str):
        return bool(_FILE_NAME.fullmatch(prompt)) or os.path.isfile(prompt)
    return isinstance(prompt, os.PathLike)


def _plain(value: Any) -> Any:
    """A value as a recipe would hold it."""
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
