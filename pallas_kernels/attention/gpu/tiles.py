"""How attention is cut into programs, for each card, head size and precision.

The sizes come from the compiler's reports of shared memory and spills, not from timings.
"""

from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.gpu.triton_cards import Card, padded


class Tiles(NamedTuple):
    """A program takes `rows` queries and one of `splits` key ranges, `keys` keys at a time."""

    rows: int
    keys: int
    channels: int
    splits: int
    warps: int
    stages: int


LARGEST_HEAD_BYTES = 1024
"""Above this, even the smallest tile outgrows shared memory."""

_MOST_SPLITS = 32


def choose_tiles(
    card: Card, *, streams: int, rows: int, keys: int, head_size: int, itemsize: int
) -> Tiles:
    """Tiles for `streams` independent problems of `rows` queries and at most `keys` keys."""
    channels = padded(head_size)
    row_tile, key_tile, warps, stages = _largest_tile(card, channels, itemsize)
    row_tile = min(row_tile, padded(rows))
    if row_tile * channels == 64 * 128 and card.shared_kib < 128:
        key_tile = 32  # With more keys, only one program would fit on a processor.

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
