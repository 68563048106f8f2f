"""How attention is cut into programs, for each card, head size and precision."""

from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.common.records import KeyValues
from pallas_kernels.gpu.cards import Card

_MOST_SPLITS = 32


class Tiles(NamedTuple):
    """A program takes `rows` queries and one of `splits` shares of the keys, `keys` at a time."""

    rows: int
    keys: int
    splits: int
    stages: int


def choose_tiles(
    queries: Any, new: KeyValues, cache: KeyValues, *_: Any, card: Card, **__: Any
) -> list[Tiles]:
    """One program for each processor, and then two, of which one computes while the other waits."""
    (batch, asked, heads, size), (kv_heads, capacity) = queries.shape, cache.keys.shape[1:3]
    rows, itemsize = asked * heads // kv_heads, queries.dtype.itemsize
    # A tile's sums stay in registers beside its operands, of which float32 has three parts each.
    most_rows = 16 if itemsize == 4 or size > 256 else 32 if size > 128 else 64
    tile = min(max(16, pl.next_power_of_2(rows)), most_rows)
    keys = 64 if size * itemsize <= 256 else 32
    # Beside the stages lie the queries, the weights, and in float32 one part of the values.
    beside = tile * (size + keys) * itemsize + keys * size * (itemsize - 2) + 4096
    stage = keys * (size + cache.values.shape[3]) * itemsize
    stages = min(((card.shared_kib << 10) - beside) // stage, 3 if card.shared_kib > 200 else 2)
    if size % 64 or capacity % 8 or capacity < keys or stages < 1 or (itemsize == 4 and size > 128):
        return []
    programs = batch * kv_heads * pl.cdiv(rows, tile)
    # With under two steps each, splits would write more partial sums than they read keys.
    most = min((capacity + new.keys.shape[2]) // (2 * keys), _MOST_SPLITS)
    splits = (max(1, min(each * card.processors // programs, most)) for each in (1, 2))
    return [Tiles(tile, keys, count, stages) for count in dict.fromkeys(splits)]
