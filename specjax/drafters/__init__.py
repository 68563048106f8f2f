"""The drafters. Each implements `specjax.core.interfaces.Drafter`."""

from specjax.drafters.block.dflash import DFlash
from specjax.drafters.lookup import Lookup
from specjax.drafters.plain import Plain
from specjax.drafters.union import Union

__all__ = ["DFlash", "Lookup", "Plain", "Union"]
