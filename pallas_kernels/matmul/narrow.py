"""The layout of narrow weights for XLA and the GPU kernels.

Codes are packed into 16-bit words, which lie in a tensor core's registers as bfloat16 would.
A run of `PLANE` words holds two or four runs of as many columns, the first in the lowest bits.
So a shift and a mask give a tile of neighbouring columns, and no value has to change lanes.

The headers of a band of `BAND` rows lie together, group by group. Before Hopper, so small a tile
can be copied to shared memory only if it is contiguous.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from pallas_kernels.matmul.headers import codes_and_headers, weights_of
from pallas_kernels.matmul.quantized import LARGEST_GROUP, LEAST_GROUP, Coding, Quantized

PLANE, BAND = LEAST_GROUP, 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Narrow:
    """A matrix or a stack of them, with the `shape` and the `dtype` that it has once widened.

    The arrays are padded with zeros to whole bands, and to a multiple of `LARGEST_GROUP` columns.
    """

    words: Any  # uint16 `[..., bands * BAND, words]`
    headers: Any  # `[..., bands * groups, BAND]`
    coding: Coding = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tensor: Quantized, dtype: np.dtype) -> "Narrow":
        words, headers = _pack(*codes_and_headers(tensor, LARGEST_GROUP), tensor.coding.bits)
        return Narrow(words, headers, tensor.coding, tensor.shape[-2], tensor.shape[-1], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-2], self.rows, self.columns)

    @property
    def stored_shape(self) -> tuple[int, int]:
        """The rows and columns of one matrix, with their padding."""
        return self.words.shape[-2], self.words.shape[-1] * 16 // self.coding.bits

    @property
    def groups(self) -> int:
        return self.stored_shape[1] // self.coding.group

    def __len__(self) -> int:
        return self.shape[0]

    def widen(self) -> Float[Array, "*leading rows columns"]:
        headers = self._bands().swapaxes(-1, -2).reshape(*self.words.shape[:-1], -1)
        return self._weights(self.words, headers)[..., : self.rows, :].astype(self.dtype)

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids columns"]:
        ids = jnp.clip(jnp.where(ids < 0, ids + self.rows, ids), 0, self.rows - 1)
        return self._weights(self.words[ids], self._bands()[ids // BAND, :, ids % BAND])

    def _bands(self) -> UInt[Array, "*leading bands groups band"]:
        return self.headers.reshape(*self.headers.shape[:-2], -1, self.groups, BAND)

    def _weights(
        self, words: UInt[Array, "*rows words"], headers: UInt[Array, "*rows groups"]
    ) -> Float[Array, "*rows columns"]:
        rows, bits = words.shape[:-1], self.coding.bits
        codes = words.reshape(*rows, -1, 1, PLANE) >> _shifts(bits) & 2**bits - 1
        return weights_of(codes.reshape(*rows, -1), headers, self.coding)[..., : self.columns]


@functools.partial(jax.jit, static_argnames="bits")
def _pack(
    codes: UInt[Array, "*leading rows columns"],
    headers: UInt[Array, "*leading rows groups"],
    bits: int,
) -> tuple[UInt[Array, "*leading padded words"], UInt[Array, "*leading runs band"]]:
    *leading, rows, groups = headers.shape
    planes = codes.reshape(*leading, rows, -1, 16 // bits, PLANE).astype(jnp.uint16)
    words = jnp.sum(planes << _shifts(bits), -2, jnp.uint16).reshape(*leading, rows, -1)
    padding = [*[(0, 0)] * len(leading), (0, -rows % BAND), (0, 0)]
    bands = jnp.pad(headers, padding).reshape(*leading, -1, BAND, groups)
    return jnp.pad(words, padding), bands.swapaxes(-1, -2).reshape(*leading, -1, BAND)


def _shifts(bits: int) -> UInt[np.ndarray, "planes 1"]:
    return np.arange(0, 16, bits, dtype=np.uint16)[:, None]
