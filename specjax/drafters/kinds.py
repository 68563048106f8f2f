"""The kinds of drafter, by name. A new one is a subclass of `Trained` and an entry here."""

from collections.abc import Collection

from specjax.checkpoints.weights import Inventory, Shape
from specjax.drafters.base import DrafterConfig, Trained
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.block.dflash2 import DFlash2
from specjax.drafters.block.dspark import DSpark
from specjax.drafters.block.mfd import MFD
from specjax.drafters.block.ubtree import UBTree
from specjax.drafters.search import Search
from specjax.drafters.stepwise.assistant import Assistant
from specjax.drafters.stepwise.eagle import Eagle3
from specjax.drafters.stepwise.mtp import MTP
from specjax.settings import Settings

TRAINABLE: dict[str, type[Trained]] = {kind.kind: kind for kind in (DFlash, UBTree, MFD, MTP)}
# A checkpoint is of the last kind that recognises it.
KINDS = TRAINABLE | {kind.kind: kind for kind in (DFlash2, DSpark, Assistant, Eagle3)}


def add_trainable(kind: type[Trained]) -> None:
    """Register, for this process, a kind that is not part of the package."""
    TRAINABLE[kind.kind] = KINDS[kind.kind] = kind


def kind_of(config: Settings) -> type[Trained]:
    return next(kind for kind in reversed(KINDS.values()) if kind.recognises(config))


def tensor_shapes(config: DrafterConfig, stored: Collection[str] = ()) -> dict[str, Shape]:
    """The tensors that a drafter needs. Where it has two layouts, the `stored` names choose."""
    wanted = Inventory(stored)
    KINDS[config.kind](wanted, config, Search(1))
    return wanted.shapes
