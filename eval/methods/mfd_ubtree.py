"""Modes and a selector in one drafter: each mode has UBTree's beam, and MFD's tree joins them.

It accepts no more than UBTree alone, so it serves `eval.methods` and is not part of the package.
"""

import dataclasses

from specjax.drafters.block.mfd import MFD, MFDConfig
from specjax.drafters.block.ubtree import UBTree, UBTreeConfig
from specjax.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class MFDUBTreeConfig(MFDConfig, UBTreeConfig):
    pass


class MFDUBTree(MFD, UBTree):
    kind, title, config_type = "mfd+ubtree", "MFD and UBTree", MFDUBTreeConfig
    own_settings = (*MFD.own_settings, *UBTree.own_settings)
    second_stage = (*MFD.second_stage, *UBTree.second_stage)
    defaults = UBTree.defaults

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return MFD.recognises(config) and UBTree.recognises(config)
