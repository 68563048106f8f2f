"""Matrices that are stored row by row, with a scale for each cell of a grid over them."""

import dataclasses

import numpy as np
from jaxtyping import UInt8

from pallas_kernels import Quantized
from specjax.checkpoints.quantization.scheme import (
    SCALE_TYPES,
    WHOLE_ROW,
    Fault,
    damaged,
    expect,
    pieces,
    read_groups,
    read_scales,
    unpack,
)
from specjax.checkpoints.tensors import Tensor
from specjax.checkpoints.weights import Index, Shape

Cell = tuple[int, int]
"""The rows and the columns that share a scale. `WHOLE_ROW` stands for all of either."""

PER_TENSOR, PER_CHANNEL = (WHOLE_ROW, WHOLE_ROW), (1, WHOLE_ROW)


@dataclasses.dataclass(frozen=True)
class Grid:
    """`codes` and `zeros` have a byte for each value, or are packed into words if they are I32.

    Integers in bytes are signed, and packed ones are counted from the lowest.
    """

    kind: str
    shape: Shape
    cell: Cell
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    groups: Tensor | None = None

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.zeros, self.groups)))

    def tensor(self) -> Tensor:
        return self.codes._replace(shape=self.shape, coded=self)

    def read_rows(self, index: Index) -> Quantized:
        *leading, rows = index
        height = self.shape[-2] if self.cell[0] == WHOLE_ROW else self.cell[0]
        bands = slice(rows.start // height, pieces(rows.stop, height))
        band_of = np.arange(rows.start, rows.stop) // height - bands.start
        cells, columns = (*leading, bands, slice(None)), self.shape[-1]
        codes = self._unsigned(self.codes, (*index, slice(None)))[..., :columns]
        scales, zeros = read_scales(self.scales, cells), self._zeros(cells)
        zeros = np.broadcast_to(zeros, scales.shape)[..., band_of, :]
        group_of = read_groups(self.groups, columns, self.cell[1], scales.shape[-1])
        return Quantized.of(self.kind, codes, scales[..., band_of, :], zeros, group_of)

    @property
    def _bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    def _zeros(self, cells: Index) -> UInt8[np.ndarray, "*cells"]:
        if self.kind == "fp8":
            if self.zeros and self.zeros.read().astype(np.float32).any():
                raise damaged(self.zeros, "zero points, which FP8 does not have")
            return np.zeros((), np.uint8)
        if self.zeros is None:
            return np.array(2 ** (self._bits - 1), np.uint8)
        if self.zeros.dtype != "I32":
            return self._unsigned(self.zeros, cells)
        *leading, bands, every = cells
        words = self.zeros.read_part((*leading, every, every))  # packed along the rows
        return unpack(words.swapaxes(-1, -2), self._bits)[..., bands].swapaxes(-1, -2)

    def _unsigned(self, tensor: Tensor, index: Index) -> UInt8[np.ndarray, "*part"]:
        stored = tensor.read_part(index)
        if tensor.dtype == "I32":
            return unpack(stored, self._bits)
        if self.kind == "fp8":
            return stored.view(np.uint8)
        codes = stored.view(np.uint8) + np.uint8(2 ** (self._bits - 1))
        if self._bits == 4 and codes.max(initial=0) > 15:
            raise damaged(tensor, "integers of more than 4 bits")
        return codes


def on_grid(
    name: str, tensor: Tensor | None, shape: Shape, cell: Cell, types: tuple[str, ...] = SCALE_TYPES
) -> Tensor:
    """A tensor with an entry for each cell of a matrix, with any axes of 1 that it left out."""
    grid = (*shape[:-2], pieces(shape[-2], cell[0]), pieces(shape[-1], cell[1]))
    shorter = [grid[:end] for end in (-1, -2) if set(grid[end:]) == {1}]
    return expect(name, tensor, types, grid, *shorter)._replace(shape=grid)


def check_matrix(name: str, dtype: str, shape: Shape) -> None:
    if len(shape) < 2 or min(shape) < 1:
        raise Fault(f"{name} is {dtype} and not a matrix")
