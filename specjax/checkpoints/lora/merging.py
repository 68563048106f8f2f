"""The arithmetic that turns a base's tensor and an adapter's into the adapted model's."""

import dataclasses
import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from specjax.checkpoints.tensors import Tensor
from specjax.checkpoints.weights import Index

_BAND = 2**23  # values that are held in float32 at once


@dataclasses.dataclass(frozen=True)
class LowRank:
    """`base + scale * up @ down`, summed in float32 and rounded once.

    With DoRA's `magnitude`, each output's weights are then scaled to that length. An embedding
    `is_transposed`: its outputs are its columns.
    """

    base: Tensor
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float
    magnitude: Tensor | None  # [outputs]
    is_transposed: bool

    def read_part(self, index: Index, widened: str) -> Float[np.ndarray, "rows columns"]:
        rows, columns = index
        out = np.empty((rows.stop - rows.start, columns.stop - columns.start), jnp.dtype(widened))
        lengths = _values(self.magnitude) if self.magnitude else None
        # A row's length depends on all its columns, also on those of other shards.
        needs_whole_rows = lengths is not None and not self.is_transposed
        summed = slice(0, self.base.shape[1]) if needs_whole_rows else columns
        for band, values in self._sums(rows, summed):
            if lengths is not None and self.is_transposed:
                values *= (lengths / self._column_norms)[columns]
            elif lengths is not None:
                gains = lengths[band] / np.linalg.norm(values, axis=1)
                values = values[:, columns] * gains[:, None]
            out[band.start - rows.start : band.stop - rows.start] = values
        return out

    @functools.cached_property
    def _column_norms(self) -> Float[np.ndarray, " columns"]:
        bands = self._sums(slice(0, self.base.shape[0]), slice(0, self.base.shape[1]))
        squares = [np.square(values).sum(axis=0, dtype=np.float64) for _, values in bands]
        return np.sqrt(np.sum(squares, axis=0)).astype(np.float32)

    def _sums(
        self, rows: slice, columns: slice
    ) -> Iterator[tuple[slice, Float[np.ndarray, "band columns"]]]:
        left, right = _values(self.up) * np.float32(self.scale), _values(self.down)
        if self.is_transposed:
            left, right = right.T, left.T
        step = max(1, _BAND // self.base.shape[1])
        for start in range(rows.start, rows.stop, step):
            band = slice(start, min(start + step, rows.stop))
            stored = self.base.read_part((band, columns)).astype(np.float32, copy=False)
            yield band, stored + left[band] @ right[:, columns]


@dataclasses.dataclass(frozen=True)
class BiasSum:
    """A weighted sum of vectors, which stays float32. Without `terms` it is zero."""

    terms: tuple[tuple[float, Tensor], ...] = ()

    def read_part(self, index: Index, widened: str) -> Float[np.ndarray, " size"]:
        total = np.zeros(index[0].stop - index[0].start, np.float32)
        for weight, tensor in self.terms:
            total += np.float32(weight) * _values(tensor)[index]
        return total


def _values(tensor: Tensor) -> Float[np.ndarray, "*shape"]:
    return tensor.read().astype(np.float32, copy=False)
