"""The sizes of NVIDIA cards, from which the kernels choose their tiles."""

import re
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl


class Card(NamedTuple):
    processors: int
    shared_kib: int


_CARDS = {
    r"A[18]00": Card(108, 163),
    r"G?H[128]00": Card(132, 227),
    r"RTX 4090": Card(128, 99),
    r"RTX PRO 6000": Card(188, 99),
}
# No card from Ampere on gives a program less shared memory.
_UNKNOWN_CARD = Card(80, 99)


def identify_card(device_kind: str) -> Card:
    """The card of that name, or figures that are safe on any."""
    known = (card for name, card in _CARDS.items() if re.search(rf"\b{name}\b", device_kind))
    return next(known, _UNKNOWN_CARD)


def current_card() -> Card:
    """The card being compiled for: that of the mesh in context, or else the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return identify_card(device.device_kind)


def padded(size: int) -> int:
    """The side of a tile that holds `size` elements and suits the tensor cores."""
    return max(16, pl.next_power_of_2(size))
