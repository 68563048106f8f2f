"""The layout of narrow weights for XLA and the GPU kernels.

Codes are packed into 16-bit words, which lie in a tensor core's registers as bfloat16 would.
A run of `PLANE` words holds two or four runs of as many columns, the first in the lowest bits.
So a shift and a mask give a tile of neighbouring columns, and no value has to change lanes.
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

PLANE = LEAST_GROUP


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Narrow:
    """A matrix or a stack of them, with the `shape` and the `dtype` that it has once widened."""

    words: Any  # uint16 `[..., rows, words]`
    headers: Any  # `[..., groups, rows]`, so that a tile's lie together
    coding: Coding = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tensor: Quantized, dtype: np.dtype) -> "Narrow":
        codes, headers = codes_and_headers(tensor, LARGEST_GROUP)
        words, headers = _pack(codes, tensor.coding.bits), headers.swapaxes(-1, -2)
        return Narrow(words, jax.device_put(headers), tensor.coding, tensor.shape[-1], dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.columns)

    def __len__(self) -> int:
        return self.words.shape[0]

    def widen(self) -> Float[Array, "*leading rows columns"]:
        return self._weights(self.words, self.headers.swapaxes(-1, -2)).astype(self.dtype)

    def take_rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids columns"]:
        headers = jnp.moveaxis(self.headers.at[:, ids].get(mode="clip"), 0, -1)
        return self._weights(self.words.at[ids].get(mode="clip"), headers)

    def _weights(
        self, words: UInt[Array, "*rows words"], headers: UInt[Array, "*rows groups"]
    ) -> Float[Array, "*rows columns"]:
        rows, bits = words.shape[:-1], self.coding.bits
        codes = words.reshape(*rows, -1, 1, PLANE) >> _shifts(bits) & 2**bits - 1
        return weights_of(codes.reshape(*rows, -1), headers, self.coding)[..., : self.columns]


@functools.partial(jax.jit, static_argnames="bits")
def _pack(codes: UInt[Array, "*rows columns"], bits: int) -> UInt[Array, "*rows words"]:
    planes = codes.reshape(*codes.shape[:-1], -1, 16 // bits, PLANE).astype(jnp.uint16)
    return jnp.sum(planes << _shifts(bits), -2, jnp.uint16).reshape(*codes.shape[:-1], -1)


def _shifts(bits: int) -> UInt[np.ndarray, "planes 1"]:
    return np.arange(0, 16, bits, dtype=np.uint16)[:, None]
