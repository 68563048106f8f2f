"""Which rows and anchors each pass trains on: a pure function of the seed and the pass's number."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, UInt

from specjax.errors import SpecjaxError
from specjax.serving.programs import padded
from specjax.training.dataset.store import TokenRow, TokenTable

_SHORTEST_BUCKET = 128

FeatureSource = Callable[[list[int], list[TokenRow], int], np.ndarray | Array]
"""From rows, by number and content, to their features, padded to a capacity."""


class Pass(NamedTuple):
    """A `Batch` whose features are still the recorder's bits."""

    tokens: Int[np.ndarray | Array, "batch capacity"]
    length: Int[np.ndarray | Array, " batch"]
    features: UInt[np.ndarray | Array, "batch capacity width"]
    anchors: Int[np.ndarray | Array, "batch anchors"]
    anchor_count: Int[np.ndarray | Array, " batch"]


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

    def take(self, visits: range, batch: int) -> Pass:
        """These visits, counted from the run's first. Rows without anchors fill up the batch."""
        numbers, rows, anchors = map(list, zip(*map(self._visit, visits), strict=True))
        numbers, rows = (some + some[:1] * (batch - len(visits)) for some in (numbers, rows))
        capacity = bucket(max(len(row.tokens) for row in rows), self._longest)
        return Pass(
            *padded([row.tokens for row in rows], batch, capacity),
            self._source(numbers, rows, capacity),
            *padded(anchors, batch, self._anchors),
        )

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
