"""GPTQ: codes `[inputs, outputs]` of 4 or 8 bits, with neighbouring inputs in a word."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pallas_kernels import Quantized
from specjax.checkpoints.quantization.scheme import (
    Fault,
    Parts,
    Scheme,
    expect,
    first_fit,
    pieces,
    read_group,
    read_groups,
    read_scales,
    require,
    unpack,
)
from specjax.checkpoints.tensors import FLOATS, Tensor
from specjax.checkpoints.weights import Index
from specjax.settings import Settings

_COMPANIONS = ("qzeros", "scales", "g_idx")
_ONES = {4: np.uint32(0x11111111), 8: np.uint32(0x01010101)}


class _Layout(NamedTuple):
    bits: int
    group: int
    is_reordered: bool


class GPTQ(Scheme):
    """`dynamic` gives some modules other settings, or with "-:" leaves them wide."""

    def __init__(self, settings: Settings) -> None:
        for key in ("checkpoint_format", "format"):
            require(settings, "gptq", key, "gptq", "gptq_v2")
        require(settings, "gptq", "is_marlin_format", False)
        require(settings, "gptq", "pack_dtype", "int32")
        for key in ("rotation", "adapter"):
            require(settings, "gptq", key)
        stated = settings.get("checkpoint_format", settings.get("format", "gptq"))
        self._is_version_1 = stated.lower() == "gptq"
        changes = [
            settings.with_values(own)
            for pattern, own in settings.section("dynamic").values.items()
            if isinstance(own, Mapping) and not pattern.startswith("-:")
        ]
        self._layouts = list(dict.fromkeys(map(_read_layout, (settings, *changes))))
        self.bits, usual = min(layout.bits for layout in self._layouts), self._layouts[0]
        stem = settings.get("model_file_base_name", f"gptq_model-{usual.bits}bit-{usual.group}g")
        self.filename = Path(f"{stem}.safetensors").name

    def assemble(self, parts: Parts) -> Tensor:
        module, codes = parts.name.removesuffix("qweight"), parts.codes
        names = [module + suffix for suffix in _COMPANIONS]
        zeros, scales, groups = parts.take(*names)
        if len(expect(parts.name, codes, ("I32",)).shape) != 2 or module == parts.name:
            raise Fault(f"{parts.name} is not a matrix of GPTQ")

        def with_layout(layout: _Layout) -> Tensor:
            each = 32 // layout.bits
            inputs, outputs = codes.shape[0] * each, codes.shape[1]
            count = pieces(inputs, layout.group)
            own_zeros = expect(names[0], zeros, ("I32",), (count, pieces(outputs, each)))
            own_scales = expect(names[1], scales, FLOATS, (count, outputs))
            if groups or (layout.is_reordered and count > 1):
                expect(names[2], groups, ("I32", "I64"), (inputs,))
            coded = _Matrix(codes, own_scales, own_zeros, groups, layout, self._is_version_1)
            return codes._replace(shape=(outputs, inputs), coded=coded)

        return first_fit(self._layouts, with_layout)


@dataclasses.dataclass(frozen=True)
class _Matrix:
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    groups: Tensor | None
    layout: _Layout
    is_version_1: bool

    @property
    def kind(self) -> str:
        return f"int{self.layout.bits}"

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.codes, self.scales, self.zeros, self.groups)))

    def read_rows(self, index: Index) -> Quantized:
        (rows,), bits = index, self.layout.bits
        codes = unpack(self.codes.read_part((slice(None), rows)).T, bits)
        scales = read_scales(self.scales, (slice(None), rows)).T
        words = self.zeros.read().view(np.uint32)
        if self.is_version_1:
            # It stores each zero point less 1. GPTQModel subtracts from whole words, so that a
            # zero point of 0 borrows from its neighbour, and only this sum gives both back.
            words = words + _ONES[bits]
        group_of = read_groups(self.groups, codes.shape[1], self.layout.group, scales.shape[1])
        return Quantized.of(self.kind, codes, scales, unpack(words, bits)[:, rows].T, group_of)


def _read_layout(settings: Settings) -> _Layout:
    require(settings, "gptq", "bits", 4, 8)
    group = read_group(settings, 128)
    return _Layout(settings.integer("bits", 4), group, settings.flag("desc_act", False))
