"""How attention is cut into programs, for each card, head size and precision.

The sizes come from the compiler's reports of shared memory and spills, not from timings.
"""

import re
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl


class Card(NamedTuple):
    """What the tiling needs to know of a GPU."""

    processors: int
    shared_kib: int


class Tiles(NamedTuple):
    """A program takes `rows` queries through its share, one of `splits`, `keys` keys at a time."""

    rows: int
    keys: int
    channels: int
    splits: int
    warps: int
    stages: int


LARGEST_HEAD_BYTES = 1024
"""Above this, even the smallest tile outgrows shared memory."""

_CARDS = {
    r"A[18]00": Card(108, 163),
    r"G?H[128]00": Card(132, 227),
    r"RTX 4090": Card(128, 99),
    r"RTX PRO 6000": Card(188, 99),
}
# No card from Ampere on gives a program less shared memory.
_UNKNOWN_CARD = Card(80, 99)
_MOST_SPLITS = 32


def identify_card(device_kind: str) -> Card:
    """The card of that name, or figures that are safe on any."""
    known = (card for name, card in _CARDS.items() if re.search(rf"\b{name}\b", device_kind))
    return next(known, _UNKNOWN_CARD)


def current_card() -> Card:
    """The card being compiled for: that of the mesh in context, or else the default device."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.devices()[0]
    return identify_card(device.device_kind)


def choose_tiles(
    card: Card, *, streams: int, rows: int, keys: int, head_size: int, itemsize: int
) -> Tiles:
    """Tiles for `streams` independent problems of `rows` queries and at most `keys` keys."""
    channels = max(16, pl.next_power_of_2(head_size))
    row_tile, key_tile, warps, stages = _largest_tile(card, channels, itemsize)
    row_tile = min(row_tile, max(16, pl.next_power_of_2(rows)))
    if row_tile * channels == 64 * 128 and card.shared_kib < 128:
        key_tile = 32  # Or else only one program would fit on a processor.

    # Two programs on each processor let one compute while the other waits for memory.
    wanted = 2 * card.processors // (streams * pl.cdiv(rows, row_tile))
    # With under two steps each, splits would write more partial sums than they read keys.
    splits = max(1, min(wanted, keys // (2 * key_tile), _MOST_SPLITS))
    return Tiles(row_tile, key_tile, channels, splits, warps, stages)


def _largest_tile(card: Card, channels: int, itemsize: int) -> tuple[int, int, int, int]:
    """Rows, keys, warps and pipeline stages."""
    if channels > 256:
        return 16, 16, 8, 2
    if itemsize == 4:
        # True float32 products run outside the tensor cores, with their operands in registers.
        return 16, 32 if channels <= 128 else 16, 8, 2
    if channels > 128:
        return 32, 32, 4, 2
    return 64, 64, 4, 3 if card.shared_kib > 200 else 2
