"""A quantised tensor on its way from a checkpoint to a `Matrix`, with a byte for each weight."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

LEAST_GROUP, LARGEST_GROUP = 32, 128
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Coding:
    """A weight is `(code - zero) * scale`, where an FP8 code stands for its E4M3 value.

    Each run of `group` columns has one scale and one zero point. If `compact`, the scales are
    positive and have five significant bits, so that a scale and a zero point fit into 16 bits.
    """

    kind: Literal["int4", "int8", "fp8"]
    group: int
    compact: bool = False

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + (2 if self.compact else 4) / self.group


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Matrices `[..., rows, columns]`, which can be indexed and joined without being widened.

    Column `c` takes entry `group_of[c]` of its row's `scales` and `zeros`. GPTQ's activation order
    scatters a group's columns, and `coding.group` then holds for the columns in `order`.
    """

    codes: Any  # uint8 `[..., rows, columns]`
    scales: Any  # float32 `[..., rows, groups]`
    zeros: Any  # uint8, like `scales`
    group_of: Int[np.ndarray, " columns"]
    coding: Coding

    @staticmethod
    def of(
        kind: Any, codes: Any, scales: Any, zeros: Any, group_of: Int[np.ndarray, " columns"]
    ) -> "Quantized":
        """`zeros` may be one number. `scales` and `zeros` are broadcast over the rows."""
        ends = np.cumsum(np.unique(group_of, return_counts=True)[1])[:-1]
        shape = (*codes.shape[:-1], scales.shape[-1])
        scales, zeros = np.asarray(scales, np.float32), np.asarray(zeros, np.uint8)
        coding = Coding(kind, math.gcd(LARGEST_GROUP, *ends.tolist()))
        return Quantized(
            codes, np.broadcast_to(scales, shape), np.broadcast_to(zeros, shape), group_of, coding
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def order(self) -> Int[np.ndarray, " columns"] | None:
        """The columns group by group, or None if they lie so."""
        is_sorted = np.all(np.diff(self.group_of) >= 0)
        return None if is_sorted else np.argsort(self.group_of, kind="stable").astype(np.int32)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes the axes before the columns."""
        codes, scales, zeros = (array[index] for array in (self.codes, self.scales, self.zeros))
        return Quantized(codes, scales, zeros, self.group_of, self.coding)

    def columns(self, span: slice) -> "Quantized":
        """One of several equal shards. All of them get the same `coding`."""
        if (width := len(self.group_of[span])) == len(self.group_of):
            return self
        group = math.gcd(self.coding.group, width, span.start) if self.order is None else 1
        coding = dataclasses.replace(self.coding, group=group)
        return Quantized(
            self.codes[..., span], self.scales, self.zeros, self.group_of[span], coding
        )

    def is_like(self, other: Any) -> bool:
        """Whether the two can be joined."""
        return (
            isinstance(other, Quantized)
            and (self.coding, self.scales.shape[-1]) == (other.coding, other.scales.shape[-1])
            and np.array_equal(self.group_of, other.group_of)
        )

    def widen(self, dtype: Any = np.float32) -> Float[np.ndarray, "*leading rows columns"]:
        """The weights, computed in float32 and rounded once."""
        is_fp8 = self.coding.kind == "fp8"
        values = _FP8_VALUES[self.codes] if is_fp8 else self.codes.astype(np.float32)
        values -= self.zeros[..., self.group_of]
        values *= self.scales[..., self.group_of]
        return values.astype(jnp.dtype(dtype), copy=False)


def join(parts: Sequence[Any], axis: int = 0) -> Any:
    """Concatenate arrays or `Quantized` tensors. Those that are coded differently are widened."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Quantized) and all(map(first.is_like, parts)):
        fields = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = (join(field, axis) for field in fields)
        return Quantized(codes, scales, zeros, first.group_of, first.coding)
    parts = [widened(part) for part in parts]
    return (np if isinstance(parts[0], np.ndarray) else jnp).concatenate(parts, axis=axis)


def widened(tensor: Any, dtype: Any = np.float32) -> Any:
    """An array stays as it is."""
    return tensor.widen(dtype) if isinstance(tensor, Quantized) else tensor
