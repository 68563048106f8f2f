"""A module whose weights are cut over devices, as its operations see it under `shard_map`."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Cut:
    """The devices along `axes` hold `pieces` pieces, in order. Neighbours may hold the same one."""

    axes: tuple[str, ...]
    pieces: int

    @property
    def rank(self) -> Int[Array, ""]:
        """This device's piece."""
        return lax.axis_index(self.axes) // self._copies

    def total(self, part: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The sum over the pieces, on every device."""
        if self._copies > 1:
            part = jnp.where(lax.axis_index(self.axes) % self._copies == 0, part, 0)
        return lax.psum(part, self.axes)

    def joined(self, part: Float[Array, "*rows columns"]) -> Float[Array, "*rows every"]:
        """The pieces side by side, on every device."""
        parts = lax.all_gather(part, self.axes)[:: self._copies]
        return jnp.moveaxis(parts, 0, -2).reshape(*part.shape[:-1], -1)

    @property
    def _copies(self) -> int:
        return lax.axis_size(self.axes) // self.pieces


def by_rows(kernel: Callable[..., Array], *arrays: Array) -> Array:
    """A kernel that treats each row by itself. On a mesh, the devices share out the rows.

    XLA cannot divide a Pallas call, and would give every device all of them.
    """
    mesh = jax.typeof(arrays[0]).sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes:
        return kernel(*arrays)
    axes = mesh.axis_names
    while len(arrays[0]) % math.prod(mesh.shape[axis] for axis in axes):
        axes = axes[:-1]
    rows = PartitionSpec(axes)
    return jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(*arrays)
