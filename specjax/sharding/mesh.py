"""Meshes of devices, and moving arrays onto them and back to the host."""

import functools
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels import tune_together
from specjax.errors import SpecjaxError
from specjax.sharding.hosts import gathered

DATA, EXPERT, MODEL = AXES = ("data", "expert", "model")
GROUP = (EXPERT, MODEL)
"""The axes of the devices that hold one copy of the model between them."""


def make_mesh(given: Any) -> Mesh | None:
    """A mesh with all of `AXES`, from a mesh with some, from their sizes, or from "model=4"."""
    if given is None:
        return None
    sizes = read_sizes(given)
    shape = [sizes[axis] for axis in AXES]
    if isinstance(given, Mesh):
        order = sorted(range(len(given.axis_names)), key=lambda i: AXES.index(given.axis_names[i]))
        devices = list(given.devices.transpose(order).flat)
    else:
        # They are listed by process, so the devices that exchange most are those of one host.
        devices = jax.devices()[: math.prod(shape)]
    if len(devices) < math.prod(shape):
        raise SpecjaxError(
            f"The mesh needs {math.prod(shape)} devices, and JAX has {len(devices)}. Choose a "
            "smaller one, or join the other hosts first."
        )
    owners = [device.process_index for device in devices]
    if len(set(np.bincount(owners, minlength=jax.process_count()))) > 1:
        raise SpecjaxError(
            f"The mesh must have equally many devices of each of the {jax.process_count()} "
            f"processes. Choose one of all {jax.device_count()} devices."
        )
    mesh = Mesh(np.array(devices).reshape(shape), AXES)
    if mesh.is_multi_process:
        tune_together(mesh, functools.partial(gathered, mesh=mesh))
    return mesh


def read_sizes(given: Any) -> dict[str, int]:
    """The size of each of `AXES`. No device is touched."""
    pairs: list[Any] = []
    if isinstance(given, Mesh | Mapping):
        pairs = list((given.shape if isinstance(given, Mesh) else given).items())
    elif isinstance(given, str):
        found = [re.fullmatch(r"\s*(\w+)=([0-9]{1,9})\s*", part) for part in given.split(",")]
        pairs = [(match[1], int(match[2])) if match else (None, 0) for match in found]
    are_sound = all(
        axis in AXES and np.issubdtype(type(size), np.integer) and size >= 1 for axis, size in pairs
    )
    if not pairs or not are_sound or len(dict(pairs)) < len(pairs):
        raise SpecjaxError(
            f"mesh must give a size of 1 or more to some of the axes {DATA}, {EXPERT} and {MODEL}, "
            f"as in 'data=2,model=4', not {reprlib.repr(given)}."
        )
    return dict.fromkeys(AXES, 1) | {axis: int(size) for axis, size in pairs}


def replica_count(mesh: Mesh | None) -> int:
    """The number of copies of the model, among which a batch is split."""
    return mesh.shape[DATA] if mesh else 1


def group_size(mesh: Mesh) -> int:
    """The number of devices that hold one copy of the model between them."""
    return math.prod(mesh.shape[axis] for axis in GROUP)


def distribute(array: Any, mesh: Mesh, spec: PartitionSpec | None = None) -> jax.Array:
    """Shard an array that every process holds whole. By default it is replicated."""
    sharding = NamedSharding(mesh, spec or PartitionSpec())
    if not mesh.is_multi_process or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def to_host(array: Any) -> np.ndarray:
    """A copy of the whole array. Where other processes hold a part, they must all ask for it."""
    if not getattr(array, "is_fully_addressable", True) and not array.is_fully_replicated:
        array = _gatherer(array.sharding.mesh)(array)
    return np.array(array)


@functools.cache
def _gatherer(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))
