"""A weight matrix in the layout that its implementation reads fastest."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.backend import Implementation, uses_cpu_kernels
from pallas_kernels.common.cuts import Cut
from pallas_kernels.cpu import packing


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Matrices that share an input, stacked by rows so that one product serves them all.

    `data` is `[sum(parts), columns]`, or panels (see `cpu.packing`) for the CPU kernels.
    Inputs are rounded to `dtype` before they are multiplied; sums are always float32. With a `cut`,
    this is one device's shard of the columns or of a stack, and results are summed over devices.
    """

    data: Any  # an array, or whatever a transformation puts in its place
    parts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    implementation: Implementation = dataclasses.field(metadata={"static": True})
    cut: Cut | None = dataclasses.field(default=None, metadata={"static": True})


def prepare_matrix(
    parts: Sequence[Float[np.ndarray, "_ columns"] | Float[Array, "_ columns"]],
    dtype: DTypeLike,
    implementation: Implementation,
) -> Matrix:
    """Stack matrices, each `[outputs, inputs]`, on the default device.

    The CPU kernels' layout is made on the host, so for them the parts cannot be traced.
    """
    dtype = jnp.dtype(dtype)
    if uses_cpu_kernels(implementation):
        data = packing.pack([np.asarray(part) for part in parts], dtype)
    else:
        join = np.concatenate if isinstance(parts[0], np.ndarray) else jnp.concatenate
        data = join([part.astype(dtype) for part in parts])
    rows = tuple(len(part) for part in parts)
    return Matrix(jax.device_put(data), rows, parts[0].shape[1], dtype, implementation)


def prepare_stack(
    runs: Sequence[Float[np.ndarray, "_ rows columns"] | Float[Array, "_ rows columns"]],
    parts: tuple[int, ...],
    dtype: DTypeLike,
    implementation: Implementation,
) -> Matrix:
    """Stack batches of same-shaped matrices, such as experts, along the first axis of `data`."""
    dtype = jnp.dtype(dtype)
    if uses_cpu_kernels(implementation):
        matrices = [matrix for run in runs for matrix in np.asarray(run)]
        cuts = np.cumsum(parts[:-1], dtype=int)
        data = packing.pack([part for one in matrices for part in np.split(one, cuts)], dtype)
        data = data.reshape(len(matrices), -1, *data.shape[1:])
    elif all(isinstance(run, np.ndarray) for run in runs):
        data = np.concatenate(runs, dtype=dtype, casting="unsafe")
    else:
        data = jnp.concatenate([run.astype(dtype) for run in runs])
    return Matrix(jax.device_put(data), parts, runs[0].shape[2], dtype, implementation)
