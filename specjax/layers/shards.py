"""One device's shard of a module's weights.

A shard is the ordinary module with fewer heads or channels. It asks for smaller tensors than are
stored, and the axis on which they are smaller is the one that is split.
"""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from pallas_kernels import Cut, Matrix, join
from specjax.checkpoints.weights import Index, Shape, Stored, Weights
from specjax.sharding.mesh import GROUP

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Division(NamedTuple):
    """A module in `pieces` shards, each of which has this `config`.

    A tensor in `stacked` fuses several matrices, and each is split by itself. Its entry gives their
    rows in the whole tensor and in a shard. Experts are first divided into `groups` of `held`, and
    each expert of a group is then split in the same way.
    """

    config: Any
    pieces: int
    stacked: Mapping[str, tuple[Shape, Shape]] = {}
    groups: int = 1
    held: int = 0


class Share(Weights):
    """Shard `rank` of the tensors of `source`, whose shapes are `whole`. Nothing else is read."""

    def __init__(
        self, source: Weights, whole: Mapping[str, Shape], division: Division, rank: int
    ) -> None:
        super().__init__(dataclasses.replace(source.precision, mesh=None))
        self._source, self.prefix, self._whole = source, source.prefix, whole
        self._stacked = {self.prefix + name: rows for name, rows in division.stacked.items()}
        self._pieces = division.pieces // division.groups
        group, self._rank = divmod(rank, self._pieces)
        self._held, self._first_expert = division.held, group * division.held
        self.cut = Cut(GROUP, division.pieces) if division.pieces > 1 else None

    def matrix(self, parts: Mapping[str, int], inputs: int, wide: str | None = None) -> Matrix:
        matrix = super().matrix(parts, inputs, wide)
        has_all_columns = inputs == self._whole[self.prefix + next(iter(parts))][1]
        return matrix if has_all_columns else dataclasses.replace(matrix, cut=self.cut)

    def stack(self, runs: Sequence[Stored], parts: tuple[int, ...]) -> Matrix:
        return dataclasses.replace(super().stack(runs, parts), cut=self.cut)

    def names(self) -> Collection[str]:
        return self._source.names()

    def read(self, name: str, shape: Shape) -> np.ndarray | Array:
        return self._shard(self._source.read_part, name, shape)

    def read_narrow(self, name: str, shape: Shape, index: Index | None = None) -> Stored:
        assert index is None, "a shard is not cut again"
        return self._shard(self._source.read_narrow, name, shape)

    def _shard(self, read: Callable[[str, Shape, Index], Stored], name: str, shape: Shape) -> Any:
        name = _EXPERT_NUMBER.sub(lambda own: str(self._first_expert + int(own[0])), name)
        whole, experts = self._whole[name], ()
        if self._held and len(whole) == 3:
            experts = (slice(self._first_expert, self._first_expert + self._held),)
        rows = len(experts)
        columns = tuple(map(self._span, whole[rows + 1 :], shape[rows + 1 :]))
        parts, start = [], 0
        stacked = self._stacked.get(name, (whole[rows : rows + 1], shape[rows : rows + 1]))
        for stored, wanted in zip(*stacked, strict=True):
            index = (*experts, self._span(stored, wanted, start), *columns)
            parts.append(read(name, whole, index))
            start += stored
        return join(parts, rows)

    def _span(self, stored: int, wanted: int, start: int = 0) -> slice:
        """If an axis has fewer shards than the module, as key heads may, neighbours share one."""
        start += self._rank * (stored // wanted) // self._pieces * wanted
        return slice(start, start + wanted)
