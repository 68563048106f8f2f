"""How a step's sequences share the rows of its passes. It never changes what the step trains on."""

from collections.abc import Sequence
from typing import NamedTuple

# A block costs far more than a token of context, so anchors and not tokens should fill a row.
_TOKENS_PER_ANCHOR = 4


class Size(NamedTuple):
    anchors: int
    tokens: int


def row_room(anchors: int, longest: int) -> Size:
    return Size(anchors, max(longest, _TOKENS_PER_ANCHOR * anchors))


def pack(sizes: Sequence[Size], room: Size, batch: int) -> list[list[list[int]]]:
    """For each pass, and each of its `batch` rows, the places in `sizes` of the row's sequences.

    Like sizes come together, which saves padding. Rows are shared only if that saves a pass.
    """
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    rows: list[list[int]] = []
    free: dict[int, Size] = {}
    for place in order:
        anchors, tokens = sizes[place]
        fitting = (row for row, left in free.items() if anchors <= left[0] and tokens <= left[1])
        if (row := next(fitting, len(rows))) == len(rows):
            rows.append([])
        rows[row].append(place)
        left = free.get(row, room)
        free[row] = Size(left.anchors - anchors, left.tokens - tokens)
        if not free[row].anchors:
            del free[row]
    if -len(rows) // batch == -len(sizes) // batch:
        rows = [[place] for place in order]
    rows += [[] for _ in range(-len(rows) % batch)]
    return [rows[first : first + batch] for first in range(0, len(rows), batch)]
