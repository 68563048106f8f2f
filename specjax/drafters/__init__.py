"""The drafters. Each implements `specjax.interfaces.Drafter`."""

from specjax.drafters.dflash import DFlash, read_dflash_config
from specjax.drafters.lookup import Lookup
from specjax.drafters.plain import Plain

__all__ = ["DFlash", "Lookup", "Plain", "read_dflash_config"]
