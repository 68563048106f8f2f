"""Lossless speculative decoding with draft trees."""

from specjax import core
from specjax.engine import Engine, load
from specjax.errors import SpecjaxError
from specjax.parity import Comparison, save_reference
from specjax.pictures.draft import Draft
from specjax.serving.reply import Reply

__all__ = [
    "Comparison",
    "Draft",
    "Engine",
    "Reply",
    "SpecjaxError",
    "core",
    "load",
    "save_reference",
]
