"""Sharding: the collectives that an operation uses on sharded weights under `shard_map`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Cut:
    """Weights in `pieces` shards along the mesh `axes`. Adjacent devices may share a shard."""

    axes: tuple[str, ...]
    pieces: int

    @property
    def rank(self) -> Int[Array, ""]:
        """The index of this device's shard."""
        return lax.axis_index(self.axes) // self._copies

    def total(self, part: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """All-reduce: the sum over the shards, on every device."""
        if self._copies > 1:
            part = jnp.where(lax.axis_index(self.axes) % self._copies == 0, part, 0)
        return lax.psum(part, self.axes)

    def joined(self, part: Float[Array, "*rows columns"]) -> Float[Array, "*rows every"]:
        """All-gather: the shards concatenated along the last axis, on every device."""
        parts = lax.all_gather(part, self.axes)[:: self._copies]
        return jnp.moveaxis(parts, 0, -2).reshape(*part.shape[:-1], -1)

    @property
    def _copies(self) -> int:
        return lax.axis_size(self.axes) // self.pieces


def is_partitioned(array: Array) -> bool:
    """Whether XLA divides the work on this array among devices, which it cannot for a kernel."""
    mesh = jax.typeof(array).sharding.mesh
    return mesh.size > 1 and not mesh.manual_axes


def by_rows(kernel: Callable[..., Any], *arrays: Any, most_axes: int | None = None) -> Any:
    """Run a row-wise kernel with its rows divided among the mesh's devices.

    XLA cannot partition a Pallas call, and would run every row on every device.
    """
    if not is_partitioned(arrays[0]):
        return kernel(*arrays)
    mesh = jax.typeof(arrays[0]).sharding.mesh
    axes = mesh.axis_names[:most_axes]
    while len(arrays[0]) % math.prod(mesh.shape[axis] for axis in axes):
        axes = axes[:-1]
    rows = PartitionSpec(axes)
    return jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(*arrays)
