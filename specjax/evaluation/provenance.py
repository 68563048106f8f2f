"""Fingerprints of the machine, the code and the weights, so that no stale result is reused."""

import hashlib
import importlib.metadata
import os
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt

import pallas_kernels
from specjax.machine import device_name

_SOURCES = (".py", ".cc", ".h")
_VARIABLES = ("XLA_FLAGS", "SPECJAX_THREADS", "CXX")


def of_machine() -> list[Any]:
    """The hardware, the libraries, and specjax's own code."""
    code = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for path in sorted(path for path in package.rglob("*") if path.suffix in _SOURCES):
            code.update(path.read_bytes())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    variables = [os.environ.get(name) for name in _VARIABLES]
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    return [device_name(), jax.device_count(), cores, variables, versions, code.hexdigest()]


def of_module(module: Any) -> list[Any]:
    """A module's settings and checksums. All tensors count, as an adapter may change only a few."""
    leaves, structure = jax.tree.flatten(module)
    settings = re.sub(r" at 0x[0-9a-f]+", "", repr(structure))
    checksums = jax.device_get([_checksum(leaf) for leaf in leaves])
    return [settings, [str(jax.typeof(leaf)) for leaf in leaves], list(map(int, checksums))]


@jax.jit
def _checksum(array: Array) -> UInt[Array, ""]:
    """Hash an array on the device, since a large model would take minutes to copy."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    bits = lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, 32)}")
    mixed = bits.astype(jnp.uint32)
    for axis in range(mixed.ndim + 1):
        place = lax.broadcasted_iota(jnp.uint32, mixed.shape, axis) if axis < mixed.ndim else 0
        mixed = (mixed ^ (mixed >> 15) ^ place) * jnp.uint32(0x9E3779B1)
    return mixed.sum(dtype=jnp.uint32)
