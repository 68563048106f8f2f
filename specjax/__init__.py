"""Lossless speculative decoding with draft trees."""

from specjax import core
from specjax.engine import Engine, load
from specjax.errors import SpecjaxError
from specjax.reply import Reply

__all__ = ["Engine", "Reply", "SpecjaxError", "core", "load"]
