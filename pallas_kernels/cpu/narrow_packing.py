"""The layout of narrow weights for the CPU kernels: panels as in `packing`, of uint32.

A row's words come in blocks: a word with one header or two compact ones, and then their codes. A
word holds four neighbouring codes of 8 bits, or eight of 4 bits with the first four in the low
halves of its bytes.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.cpu.packing import PANEL, allocate, panels
from pallas_kernels.matmul.headers import codes_and_headers, weights_of
from pallas_kernels.matmul.quantized import Coding, Quantized

_KINDS = {"int4": 1, "int8": 2, "fp8": 3}  # as in narrow.h
_BAND = 16 * PANEL  # rows that are rearranged while they are in the processor's cache


def pack(parts: Sequence[Quantized]) -> UInt32[np.ndarray, "panels words 16"]:
    """Pack the parts of a matrix, which are coded alike."""
    coding, start = parts[0].coding, 0
    block = _block(coding)
    blocks, words = -(-parts[0].shape[1] // block), 1 + block * coding.bits // 32
    packed = allocate((sum(panels(len(part)) for part in parts), blocks, words, PANEL), np.uint32)
    for band in (part[at : at + _BAND] for part in parts for at in range(0, len(part), _BAND)):
        arrays = codes_and_headers(band, block)
        if padding := -len(band) % PANEL:
            arrays = (np.pad(array, ((0, padding), (0, 0))) for array in arrays)
        codes, headers = (np.ascontiguousarray(array).view(np.uint32) for array in arrays)
        if coding.bits == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        own = packed[start : (start := start + panels(len(band)))]
        own[:, :, 0] = headers.reshape(-1, PANEL, blocks).swapaxes(1, 2)
        own[:, :, 1:] = codes.reshape(-1, PANEL, blocks, words - 1).transpose(0, 2, 3, 1)
    return packed.reshape(len(packed), -1, PANEL)


@functools.partial(jax.jit, static_argnames=("columns", "coding"))
def take_rows(
    packed: UInt32[Array, "panels words 16"], ids: Int[Array, "*ids"], columns: int, coding: Coding
) -> Float[Array, "*ids columns"]:
    words = packed.at[ids // PANEL, :, ids % PANEL].get(mode="clip")
    words = words.reshape(*ids.shape, -(-columns // _block(coding)), -1, 1)
    places = np.array([0, 8, 16, 24] + [4, 12, 20, 28] * (coding.bits == 4), np.uint32)
    codes, headers = words[..., 1:, :] >> places & 2**coding.bits - 1, words[..., 0, :]
    if coding.compact:
        headers = headers >> np.array([0, 16], np.uint32) & 0xFFFF
    rows = (*ids.shape, -1)
    return weights_of(codes.reshape(rows), headers.reshape(rows), coding)[..., :columns]


def described(coding: Coding | None) -> Int[np.ndarray, " 3"]:
    """As a handler takes it."""
    fields = (_KINDS[coding.kind], coding.group, coding.compact) if coding else (0, 0, 0)
    return np.array(fields, np.int64)


def _block(coding: Coding) -> int:
    return coding.group << coding.compact
