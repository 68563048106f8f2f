"""Which rows and anchors each step trains on: a pure function of the seed and the step's number."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, UInt

from specjax.errors import SpecjaxError
from specjax.serving.programs import padded
from specjax.training.dataset.packing import Size, pack, row_room
from specjax.training.dataset.store import TokenRow, TokenTable

_SHORTEST_BUCKET = 128


class Placed(NamedTuple):
    """Example `number`, from place `start` of a pass's row on."""

    number: int
    text: TokenRow
    start: int = 0


class Layout(NamedTuple):
    """The sequences in each row of a pass."""

    rows: list[list[Placed]]
    capacity: int


FeatureSource = Callable[[Sequence[Layout]], Iterator[np.ndarray | Array]]
"""The features of each of these passes, made no sooner than need be."""


class Pass(NamedTuple):
    """A `Batch` whose features are still the recorder's bits."""

    tokens: Int[np.ndarray | Array, "batch capacity"]
    length: Int[np.ndarray | Array, " batch"]
    features: UInt[np.ndarray | Array, "batch capacity width"]
    anchors: Int[np.ndarray | Array, "batch anchors"]
    anchor_count: Int[np.ndarray | Array, " batch"]
    positions: Int[np.ndarray | Array, "batch capacity"] | None = None


class Tally(NamedTuple):
    """A step's anchors, the sum of their positions, and the tokens of their sequences."""

    anchors: int
    positions: int
    tokens: int


class Batches:
    """A sweep visits each row about once for every `anchors` tokens of its answer.

    The visits of a sweep share out the row's anchors, so each token is about as likely as any.
    """

    def __init__(
        self, table: TokenTable, rows: int, anchors: int, seed: int, source: FeatureSource
    ) -> None:
        self._table, self._source = table, source
        self._anchors, self._seed = anchors, seed
        entries = table.entries(0, rows)
        self.rows = rows
        self._longest = int(entries["length"].max())
        # An anchor is an answer token with another after it.
        room = entries["length"] - entries["prompt_length"] - 1
        visits = np.where(room > 0, np.maximum(np.rint(room / anchors), 1), 0).astype(int)
        self._ends = np.cumsum(visits)
        self.too_short = int(np.sum(room <= 0))
        self.answer_tokens = int(np.sum(room + 1))
        self.per_sweep = int(self._ends[-1])
        if not self.per_sweep:
            raise SpecjaxError(
                f"None of the {rows} answers has two tokens, so there is nothing to learn. "
                "Check the prompts and the chat template with --show-example 0."
            )
        self._order = functools.lru_cache(2)(
            lambda sweep: np.random.RandomState([seed, sweep]).permutation(self.per_sweep)
        )

    def take(self, visits: range, batch: int) -> tuple[Iterator[Pass], Tally]:
        """Passes of `batch` rows that hold these visits, counted from the run's first."""
        numbers, texts, anchors = zip(*map(self._visit, visits), strict=True)
        sizes = [Size(len(x), len(text.tokens)) for x, text in zip(anchors, texts, strict=True)]
        room = row_room(self._anchors, self._longest)
        passes, starts = pack(sizes, room, batch), [0] * len(sizes)

        def layout(rows: list[list[int]]) -> Layout:
            for row in rows:
                for before, visit in itertools.pairwise(row):
                    starts[visit] = starts[before] + sizes[before].tokens
            length = max(sum(sizes[visit].tokens for visit in row) for row in rows)
            capacity = bucket(length, self._longest if length <= self._longest else room.tokens)
            placed = [[Placed(numbers[i], texts[i], starts[i]) for i in row] for row in rows]
            return Layout(placed, capacity)

        def filled(rows: list[list[int]], features: np.ndarray | Array, capacity: int) -> Pass:
            def joined(part: Callable[[int], np.ndarray], width: int) -> tuple[np.ndarray, ...]:
                whole = [np.concatenate([*map(part, row)]) if row else [] for row in rows]
                return padded(whole, batch, width)

            places, counts = joined(lambda i: starts[i] + anchors[i], self._anchors)
            # Padding repeats the last anchor, so that it attends to no other part of the row.
            places = np.maximum.accumulate(places, axis=1)
            positions = joined(lambda i: np.arange(sizes[i].tokens), capacity)[0]
            tokens, length = joined(lambda i: texts[i].tokens, capacity)
            return Pass(tokens, length, features, places, counts, positions)

        layouts, every = list(map(layout, passes)), np.concatenate(anchors)
        given = map(filled, passes, self._source(layouts), (each.capacity for each in layouts))
        return given, Tally(len(every), int(every.sum()), sum(size.tokens for size in sizes))

    def _visit(self, count: int) -> tuple[int, TokenRow, Int[np.ndarray, " anchors"]]:
        sweep, place = divmod(count, self.per_sweep)
        visit = self._order(sweep)[place]
        number = int(np.searchsorted(self._ends, visit, side="right"))
        row, share = self._table[number], self._ends[number] - 1 - visit
        positions = np.arange(row.prompt_length, len(row.tokens) - 1)
        np.random.RandomState([self._seed, sweep, number]).shuffle(positions)
        # The last share is filled up from the first, which costs no more than padding would.
        chosen = np.roll(positions, -share * self._anchors)[: self._anchors]
        return number, row, np.sort(chosen)


def bucket(length: int, longest: int) -> int:
    """A few capacities serve all lengths, and each is compiled once."""
    return min(max(1 << (length - 1).bit_length(), _SHORTEST_BUCKET), -(-longest // 16) * 16)
