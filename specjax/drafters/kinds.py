"""The kinds of block drafter, by name. A new one is a subclass of `DFlash` and an entry here."""

from specjax.drafters.block_config import DFlashConfig, TargetSizes
from specjax.drafters.dflash import DFlash
from specjax.drafters.dflash2 import DFlash2
from specjax.drafters.dspark import DSpark
from specjax.drafters.mfd import MFD
from specjax.drafters.search import Search
from specjax.drafters.ubtree import UBTree
from specjax.settings import Settings
from specjax.weights import Inventory, Shape

TRAINABLE = {kind.kind: kind for kind in (DFlash, UBTree, MFD)}
# A checkpoint is of the last kind that recognises it.
KINDS = TRAINABLE | {kind.kind: kind for kind in (DFlash2, DSpark)}


def add_trainable(kind: type[DFlash]) -> None:
    """Make this process know a kind that is not part of the package."""
    TRAINABLE[kind.kind] = KINDS[kind.kind] = kind


def read_drafter_config(config: Settings, target: TargetSizes) -> DFlashConfig:
    """Read a drafter's `config.json`, and check that it is for a target of these dimensions."""
    kind = next(kind for kind in reversed(KINDS.values()) if kind.recognises(config))
    return kind.config_type(kind=kind.kind, **kind.read_fields(config, target))


def tensor_shapes(config: DFlashConfig) -> dict[str, Shape]:
    wanted = Inventory()
    KINDS[config.kind](wanted, config, Search(1))
    return wanted.shapes
