"""A weight matrix in the layout that its implementation reads fastest."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.backend import Implementation, uses_cpu_kernels
from pallas_kernels.common.cuts import Cut
from pallas_kernels.cpu import narrow_packing, packing
from pallas_kernels.matmul.narrow import Narrow
from pallas_kernels.matmul.quantized import LEAST_GROUP, Coding, Quantized, join, widened

logger = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Matrices that share an input, stacked by rows so that one product serves them all.

    `data` is `[sum(parts), columns]`, a `Narrow` of that shape, or panels for the CPU kernels. If
    the parts are coded differently, it is a tuple with a `Matrix` for each run of like ones.

    Inputs are rounded to `dtype` before they are multiplied; sums are always float32. With a `cut`,
    this is one device's shard of the columns or of a stack, and results are summed over devices.
    """

    data: Any  # or whatever a transformation puts in its place
    parts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    implementation: Implementation = dataclasses.field(metadata={"static": True})
    cut: Cut | None = dataclasses.field(default=None, metadata={"static": True})
    coding: Coding | None = dataclasses.field(default=None, metadata={"static": True})
    order: Any = None  # int32 `[columns]`: the input of each column, if they are rearranged

    @property
    def is_wide(self) -> bool:
        return self.coding is None and not isinstance(self.data, tuple)


def matrices(module: Any) -> list[Matrix]:
    """One whose parts are coded differently is followed by those parts."""
    leaves = jax.tree.leaves(module, is_leaf=lambda node: isinstance(node, Matrix))
    found = [leaf for leaf in leaves if isinstance(leaf, Matrix)]
    return [each for matrix in found for each in (matrix, *matrices(matrix.data))]


def prepare_matrix(
    parts: Sequence[Float[np.ndarray, "_ columns"] | Float[Array, "_ columns"] | Quantized],
    dtype: DTypeLike,
    implementation: Implementation,
) -> Matrix:
    """Stack matrices, each `[outputs, inputs]`, on the default device.

    The CPU kernels' layout is made on the host, so for them the parts cannot be traced.
    """
    dtype, order = jnp.dtype(dtype), None
    rows, columns = tuple(len(part) for part in parts), parts[0].shape[1]
    run, *others = runs = _like_runs([_if_supported(part, dtype) for part in parts])
    if others:
        pieces = tuple(prepare_matrix(run, dtype, implementation) for run in runs)
        return Matrix(pieces, rows, columns, dtype, implementation)
    if coding := _coding(run[0]):
        on_cpu, order = uses_cpu_kernels(implementation), run[0].order
        data = narrow_packing.pack(run) if on_cpu else Narrow.of(join(run), dtype)
    elif uses_cpu_kernels(implementation):
        data = packing.pack([np.asarray(part) for part in run], dtype)
    else:
        data = join([part.astype(dtype) for part in run])
    data, order = jax.device_put(data), None if order is None else jax.device_put(order)
    return Matrix(data, rows, columns, dtype, implementation, coding=coding, order=order)


def prepare_stack(
    runs: Sequence[
        Float[np.ndarray, "_ rows columns"] | Float[Array, "_ rows columns"] | Quantized
    ],
    parts: tuple[int, ...],
    dtype: DTypeLike,
    implementation: Implementation,
) -> Matrix:
    """Stack batches of same-shaped matrices, such as experts, along the first axis of `data`."""
    dtype = jnp.dtype(dtype)
    kept, *others = _like_runs(given := [_if_supported(run, dtype) for run in runs])
    if others or (_coding(kept[0]) and kept[0].order is not None):
        _notice("experts that are in activation order, or not all coded alike")
        kept = [widened(run, dtype) for run in given]
    coding = _coding(kept[0])
    if uses_cpu_kernels(implementation):
        kept = kept if coding else [np.asarray(run) for run in kept]
        spans = [slice(end - rows, end) for rows, end in zip(parts, np.cumsum(parts), strict=True)]
        pieces: list[Any] = [
            run[index, span] for run in kept for index in range(len(run)) for span in spans
        ]
        data = narrow_packing.pack(pieces) if coding else packing.pack(pieces, dtype)
        data = data.reshape(len(pieces) // len(parts), -1, *data.shape[1:])
    elif coding:
        data = Narrow.of(join(kept), dtype)
    elif all(isinstance(run, np.ndarray) for run in kept):
        data = np.concatenate(kept, dtype=dtype, casting="unsafe")
    else:
        data = jnp.concatenate([run.astype(dtype) for run in kept])
    columns = runs[0].shape[2]
    return Matrix(jax.device_put(data), parts, columns, dtype, implementation, coding=coding)


def _coding(tensor: Any) -> Coding | None:
    return tensor.coding if isinstance(tensor, Quantized) else None


def _if_supported(tensor: Any, dtype: np.dtype) -> Any:
    if (coding := _coding(tensor)) and coding.group % LEAST_GROUP:
        _notice(f"matrices or shards whose groups are no multiple of {LEAST_GROUP} columns")
        return tensor.widen(dtype)
    return tensor


def _like_runs(tensors: Sequence[Any]) -> list[list[Any]]:
    runs = [[tensors[0]]]
    for tensor in tensors[1:]:
        last = runs[-1][0]
        if last.is_like(tensor) if _coding(last) else not _coding(tensor):
            runs[-1].append(tensor)
        else:
            runs.append([tensor])
    return runs


@functools.cache
def _notice(what: str) -> None:
    logger.warning("Some quantised weights are widened, and so save no memory: %s.", what)
