"""Lossless speculative decoding with draft trees."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax import core
    from specjax.engine import Engine, load
    from specjax.errors import SpecjaxError
    from specjax.evaluation.api import Evaluation, evaluate
    from specjax.parity import Comparison, save_reference
    from specjax.pictures.draft import Draft
    from specjax.serving.reply import Reply

__all__ = [
    "Comparison",
    "Draft",
    "Engine",
    "Evaluation",
    "Reply",
    "SpecjaxError",
    "core",
    "evaluate",
    "load",
    "save_reference",
]
_HOMES = {
    **dict.fromkeys(("Engine", "load"), "engine"),
    **dict.fromkeys(("Evaluation", "evaluate"), "evaluation.api"),
    **dict.fromkeys(("Comparison", "save_reference"), "parity"),
    **{"SpecjaxError": "errors", "Draft": "pictures.draft", "Reply": "serving.reply"},
}


def __getattr__(name: str) -> Any:
    """A name is imported on first use, so that a command can start other work before JAX's."""
    if name == "core":
        return importlib.import_module("specjax.core")
    if name not in _HOMES:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"specjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *globals()]
