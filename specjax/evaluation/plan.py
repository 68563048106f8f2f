"""Checks the recipe and the flags of `specjax eval`, and makes a plan before anything loads."""

import dataclasses
import inspect
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specjax.core.interfaces import Drafter
from specjax.data import Reading, Row, reading
from specjax.data.benchmarks import known_name, parse_benchmark
from specjax.data.sources import check_apart
from specjax.drafters.load import Drafting
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation.breakdown import DOUBLINGS
from specjax.evaluation.engines import drafter_names
from specjax.evaluation.publish import PLOT_FORMATS
from specjax.serving.options import DEFAULT_TARGET, MAX_BATCH, check_options, several
from specjax.settings import is_whole

logger = logging.getLogger(__name__)

_DEFAULTS = {"max_new_tokens": 128, "seed": 0}
_DEFAULT_LIMIT = 20
_LISTED = "prompts"  # the name of the set that is given as a list
_PLURALS = {
    "drafter": "drafters",
    "nodes": "budgets",
    "temperature": "temperatures",
    "batch_size": "batch_sizes",
}
_DRAFTING = [*inspect.signature(Engine.with_drafter).parameters][2:]
_OF_METHOD = ("drafter", "also", "budgets", *_DRAFTING)
_CHOICES = {"average": ("pooled", "replies"), "plots": PLOT_FORMATS}


class Arm(NamedTuple):
    """A method at one budget. `settings` has the drafters' names and the other arguments."""

    method: str
    settings: dict[str, Any]
    given: Engine | Drafter | None = None
    """An object, which takes the place of the names and makes its own trees."""

    @property
    def drafting(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name != "drafter"}


class Source(NamedTuple):
    """A set of prompts: a path, a benchmark, a benchmark's copy, or else a list. 0 is no limit."""

    path: str | None
    benchmark: str | None
    limit: int


@dataclasses.dataclass(frozen=True)
class EvalPlan:
    shared: dict[str, Any]
    """The arguments of `load` and the options that are the same in every cell."""
    arms: list[Arm]
    temperatures: list[float]
    batch_sizes: list[int]
    sources: dict[str, Source]
    reading: Reading
    lengths: list[int]
    shuffle: bool
    chimeras: bool
    details: bool
    average: str
    plots: str
    out: Path | None
    listed: Sequence[Row] = ()
    """The prompts of the source that has neither a path nor a benchmark."""
    engine: Engine | None = None
    """It has the target, if that is loaded already."""


def read_plan(
    recipe: Mapping[str, Any], given: Mapping[str, Any], listed: Sequence[Row] = ()
) -> EvalPlan:
    """A flag overrides the recipe's key and its plural: `--nodes` replaces `budgets`."""
    recipe, given = _in_plural(recipe), _in_plural(given)
    if given.keys() & {"prompts", "benchmarks"}:
        recipe = {k: v for k, v in recipe.items() if k not in ("prompts", "benchmarks")}
    settings = _DEFAULTS | recipe | given
    arms = _arms(settings, given)

    def take(name: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        if not is_valid(value := settings.pop(name, default)):
            raise SpecjaxError(f"{name} must be {expected}, not {value!r}.")
        return value

    def counts(name: str, default: Any, most: int) -> list[int]:
        values = several(name, settings.pop(name, default))
        if not all(is_whole(value, 1, most) for value in values):
            raise SpecjaxError(f"{name} must be whole numbers from 1 to {most}, not {values}.")
        return values

    if "plots" in settings and "out" not in settings:
        raise SpecjaxError("Plots are written to a folder. Add --out DIR.")
    out = take("out", None, lambda v: v is None or (isinstance(v, str) and bool(v)), "a folder")
    temperatures = several("temperatures", settings.pop("temperatures", 0.0))
    own: dict[str, Any] = {
        "temperatures": [check_options({"temperature": t})["temperature"] for t in temperatures],
        "batch_sizes": counts("batch_sizes", 1, MAX_BATCH),
        "sources": _sources(settings, bool(listed)),
        "listed": listed,
        "reading": Reading.of({name: settings.pop(name, None) for name in reading.SETTINGS}),
        "lengths": sorted(counts("lengths", list(DOUBLINGS), 2**31)),
        "out": Path(os.path.expanduser(out)) if out else None,
    }
    for name in ("shuffle", "chimeras", "details"):
        own[name] = take(name, False, lambda value: isinstance(value, bool), "true or false")
    for name, choices in _CHOICES.items():
        own[name] = take(name, choices[0], choices.__contains__, " or ".join(choices))
    plan = EvalPlan(shared=settings, arms=arms, **own)  # What was not taken is shared.
    _check_sources(plan)
    _warn_of_idle_settings(plan)
    return plan


def _in_plural(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turn singular keys into their plural lists. `drafter` stays, as methods may inherit it."""
    plural = dict(settings)
    for one, many in _PLURALS.items():
        if one in plural and many in plural:
            raise SpecjaxError(f"Both {one} and {many} are set. Keep one.")
        if one in plural and one != "drafter":
            value = plural.pop(one)
            plural[many] = value if isinstance(value, list) else [value]
    return plural


def _arms(settings: dict[str, Any], given: Mapping[str, Any]) -> list[Arm]:
    """Takes the drafters' settings out of `settings`."""
    methods, drafters = settings.pop("methods", None), settings.pop("drafters", None)
    shared = {name: settings.pop(name) for name in _OF_METHOD if name in settings}
    if methods is not None and drafters is not None and "drafters" not in given:
        raise SpecjaxError("The recipe has both drafters and [[methods]]. Keep one.")
    if drafters is not None and "drafter" not in given:
        methods = [{"drafter": drafter} for drafter in several("drafters", drafters)]
    elif methods is None:
        methods = [{}]
    elif not isinstance(methods, list) or not all(isinstance(own, dict) for own in methods):
        raise SpecjaxError("Each method is a table of settings. Start it with [[methods]].")
    elif not methods or ("drafter" in given and all("drafter" in own for own in methods)):
        raise SpecjaxError(
            "The recipe has no method that takes the shared drafter. To replace its methods, "
            "use --drafters."
        )

    model = Path(str(settings.get("target", DEFAULT_TARGET))).name
    flags = {name: given[name] for name in _OF_METHOD if name in given and name != "drafter"}
    arms, names = [], []
    for method in methods:
        own = _in_plural({key.replace("-", "_"): value for key, value in method.items()})
        if unknown := own.keys() - {"name", *_OF_METHOD}:
            raise SpecjaxError(
                f"A method cannot set {min(unknown)}. Choose from name, {', '.join(_OF_METHOD)}."
            )
        own = shared | own | flags
        drafter = drafter_names(own)
        if not drafter or not all(isinstance(each, str) for each in drafter):
            raise SpecjaxError(f"drafter must be a name or a list of names, not {drafter!r}.")
        drafter = [each.replace("{model}", model) for each in drafter]
        name = own.pop("name", " + ".join(drafter))
        if not isinstance(name, str) or not name.strip() or name in names:
            raise SpecjaxError(f'Each method needs a name of its own, not {name!r}: name = "NAME".')
        names.append(name)
        budgets = several("budgets", own.pop("budgets", "auto"))
        drafting = {key: value for key, value in own.items() if key in _DRAFTING}
        for nodes in budgets:
            Drafting(**drafting, nodes=nodes)  # It refuses what is out of range.
            arms.append(Arm(name, {"drafter": drafter, "nodes": nodes, **drafting}))
    return arms


def _sources(settings: dict[str, Any], has_list: bool) -> dict[str, Source]:
    """Takes the prompts' settings out of `settings`."""
    files, benchmarks = (settings.pop(name, []) for name in ("prompts", "benchmarks"))
    files, benchmarks = (each if isinstance(each, list) else [each] for each in (files, benchmarks))
    names = files + benchmarks
    if not (names or has_list) or not all(isinstance(each, str) for each in names):
        raise SpecjaxError(
            "Name the prompts to measure on: --prompts FILE, or --benchmarks NAME such as gsm8k."
        )
    named: dict[str, tuple[str | None, str | None]] = {_LISTED: (None, None)} if has_list else {}
    for name, path in map(parse_benchmark, benchmarks):
        if name in named or name in files:
            raise SpecjaxError(f"{name} is listed twice. Remove one.")
        named[name] = path, name
    for path in files:
        if known_name(path) and not os.path.exists(path):
            raise SpecjaxError(f"There is no file {path}. For the benchmark: --benchmarks {path}.")
        named[path] = path, None

    limit = settings.pop("limit", {_LISTED: 0} if has_list else _DEFAULT_LIMIT)
    limits = dict(limit) if isinstance(limit, dict) else {"others": limit}
    if not all(is_whole(value, 0, 2**31) for value in limits.values()):
        raise SpecjaxError(f"limit must be a whole number, or 0 for all, not {limit!r}.")
    others = limits.pop("others", _DEFAULT_LIMIT)
    if unknown := [name for name in limits if name not in named and not known_name(name)]:
        raise SpecjaxError(f"limit names {unknown[0]}. Name a benchmark, a listed file, or others.")
    limits = {name if name in named else known_name(name): n for name, n in limits.items()}
    return {name: Source(*source, limits.get(name, others)) for name, source in named.items()}


def _check_sources(plan: EvalPlan) -> None:
    sources = plan.sources.values()
    if (given := plan.reading.given()) and all(each.benchmark or not each.path for each in sources):
        raise SpecjaxError(f"{min(given)} applies to your own files: --prompts FILE.")
    for path in (source.path for source in sources if source.path):
        check_apart(path, {"out": plan.out} if plan.out else {})
        mine = plan.out and [plan.out / f"report.{ending}" for ending in ("json", "csv")]
        if os.path.realpath(os.path.expanduser(path)) in map(os.path.realpath, mine or ()):
            raise SpecjaxError(f"The report would replace {path}. Name another folder as out.")


def _warn_of_idle_settings(plan: EvalPlan) -> None:
    used = {*plan.shared, *itertools.chain(*(arm.settings for arm in plan.arms))}
    unused = used & {"top_k", "top_p", "min_p", "noise_aware"}
    if not any(plan.temperatures) and unused:
        logger.warning("Greedy decoding has no use for %s: set --temperature.", min(unused))
    for arm in plan.arms:
        if (switch := arm.settings.get("mode_switch", 1)) > max(plan.batch_sizes):
            logger.warning("No batch has %d rows, so mode_switch has no effect.", switch)
