"""AWQ in the GEMM layout: 4-bit codes `[inputs, outputs]`, with eight outputs to a word."""

import dataclasses

import numpy as np
from jaxtyping import UInt8

from pallas_kernels import Quantized
from specjax.checkpoints.quantization.scheme import (
    Fault,
    Parts,
    Scheme,
    expect,
    pieces,
    read_group,
    read_groups,
    read_scales,
    require,
)
from specjax.checkpoints.tensors import FLOATS, Tensor
from specjax.checkpoints.weights import Index
from specjax.settings import Settings

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # A word holds its even outputs, and then its odd ones.


class AWQ(Scheme):
    bits = 4

    def __init__(self, settings: Settings) -> None:
        settings = settings.with_aliases({"w_bit": "bits", "q_group_size": "group_size"})
        require(settings, "awq", "bits", 4)
        for key in ("version", "format", "checkpoint_format"):
            require(settings, "awq", key, "gemm")
        if str(settings.get("backend")).lower() == "llm-awq":
            require(settings, "awq", "backend")
        require(settings, "awq", "zero_point", True, False)
        self._group = read_group(settings, 128)

    def assemble(self, parts: Parts) -> Tensor:
        module, codes = parts.name.removesuffix("qweight"), parts.codes
        zeros, scales = parts.take(f"{module}qzeros", f"{module}scales")
        if len(expect(parts.name, codes, ("I32",)).shape) != 2 or module == parts.name:
            raise Fault(f"{parts.name} is not a matrix of AWQ")
        inputs, words = codes.shape
        groups = pieces(inputs, self._group)
        zeros = expect(f"{module}qzeros", zeros, ("I32",), (groups, words))
        scales = expect(f"{module}scales", scales, FLOATS, (groups, 8 * words))
        coded = _Matrix(codes, scales, zeros, self._group)
        return codes._replace(shape=(8 * words, inputs), coded=coded)


@dataclasses.dataclass(frozen=True)
class _Matrix:
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    group: int
    kind = "int4"

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.zeros

    def read_rows(self, index: Index) -> Quantized:
        (rows,) = index
        scales = read_scales(self.scales, (slice(None), rows)).T
        group_of = read_groups(None, self.codes.shape[0], self.group, scales.shape[1])
        codes, zeros = _outputs(self.codes, rows), _outputs(self.zeros, rows)
        return Quantized.of(self.kind, codes, scales, zeros, group_of)


def _outputs(tensor: Tensor, rows: slice) -> UInt8[np.ndarray, "rows columns"]:
    first = rows.start // 8
    # Words are transposed eight times as fast as codes.
    words = tensor.read_part((slice(None), slice(first, pieces(rows.stop, 8)))).T.copy()
    codes = np.empty((8 * len(words), words.shape[1]), np.uint8)
    for output, shift in enumerate(_SHIFTS):
        codes[output::8] = words >> shift & 15
    return codes[rows.start - 8 * first : rows.stop - 8 * first]
