"""The drafters. Each implements `specjax.interfaces.Drafter`."""

from specjax.drafters.dflash import DFlash
from specjax.drafters.lookup import Lookup
from specjax.drafters.plain import Plain
from specjax.drafters.union import Union

__all__ = ["DFlash", "Lookup", "Plain", "Union"]
