"""Loads the engine that a command's flags or a recipe describe."""

import inspect
from collections.abc import Mapping
from typing import Any

from specjax.engine import Engine, load
from specjax.serving.options import DEFAULT_TARGET, check_options


def open_engine(settings: Mapping[str, Any]) -> tuple[Engine, dict[str, Any]]:
    """Load the engine. Also returns the settings that `load` does not take, as checked options."""
    parameters = inspect.signature(load).parameters
    arguments: dict[str, Any] = {"target": DEFAULT_TARGET}
    arguments |= {k: v for k, v in settings.items() if k in parameters}
    options = check_options({k: v for k, v in settings.items() if k not in (*parameters, "also")})
    arguments["drafter"] = drafter_argument(settings)
    return load(**arguments), options


def undisturbed(engine: Engine) -> Engine:
    """The same engine for timing: it prefills every prompt whole, and compiles none ahead."""
    model = engine.model._replace(prefix_cache_gb=0, compiles_ahead=False)
    return Engine(model, engine.drafter, engine.origin, adapts=bool(engine.scheduler.controller))


def drafter_argument(settings: Mapping[str, Any]) -> list[Any]:
    return [None if name in ("none", "None") else name for name in drafter_names(settings)]


def drafter_names(settings: Mapping[str, Any]) -> list[Any]:
    given = settings.get("drafter", "auto"), settings.get("also", [])
    return [name for part in given for name in (part if isinstance(part, list) else [part])]
