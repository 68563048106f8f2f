"""The weights of a checkpoint, read a tensor at a time and kept as narrow as they can be."""

from collections.abc import Collection, Mapping

import numpy as np

from pallas_kernels import Backend, Quantized, join, quantize
from specjax.checkpoints.tensors import Tensor, whole
from specjax.checkpoints.weights import Index, Shape, Weights

_BAND = 2**22  # wide weights that are held at once while they are quantised


class StoredWeights(Weights):
    """`kinds` has "int8" or "int4" for each matrix that is to be quantised."""

    def __init__(
        self,
        precision: Backend,
        tensors: Mapping[str, Tensor],
        kinds: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(precision)
        self._tensors, self._kinds = tensors, kinds or {}

    def read(self, name: str, shape: Shape) -> np.ndarray:
        return self._tensors[name].read(self.precision.dtype)

    def read_part(self, name: str, shape: Shape, index: Index) -> np.ndarray:
        return self._tensors[name].read_part(index, self.precision.dtype)

    def read_narrow(
        self, name: str, shape: Shape, index: Index | None = None
    ) -> np.ndarray | Quantized:
        narrow = read_narrow(self._tensors[name], index or whole(shape), self._kinds.get(name))
        if narrow is not None:
            return narrow
        return self.read_part(name, shape, index) if index else self.read(name, shape)

    def names(self) -> Collection[str]:
        return self._tensors


def read_narrow(tensor: Tensor, index: Index, kind: str | None) -> Quantized | None:
    """None for a wide tensor. Integers that have as few bits as `kind` stay as they are."""
    if kind is None or (tensor.coded and not tensor.merge and tensor.coded.kind in (kind, "int4")):
        return tensor.read_codes(index)
    return _quantized(tensor, index, kind)


def _quantized(tensor: Tensor, index: Index, kind: str) -> Quantized:
    """Whole rows are quantised, so that a shard has the codes that one device would."""
    first, *rows, columns = index
    inner = np.prod([span.stop - span.start for span in rows], dtype=int) * tensor.shape[-1]
    step, every = max(_BAND // int(inner), 1), slice(0, tensor.shape[-1])
    bands = (slice(at, min(at + step, first.stop)) for at in range(first.start, first.stop, step))
    parts = [quantize(tensor.read_part((band, *rows, every)), kind) for band in bands]
    return join(parts).columns(columns)


def narrow_kinds(shapes: Mapping[str, Shape], kind: str | None, vocabulary: int) -> dict[str, str]:
    """An embedding and a head keep 8 bits: they are few of the weights, and lose most at 4."""
    is_table = {name: ".layers." not in name and s[0] == vocabulary for name, s in shapes.items()}
    return {name: "int8" if is_table[name] else kind for name in shapes} if kind else {}
