"""A device's measured bandwidth, and the work of a step that is held against it."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

from pallas_kernels import Implementation, Probes, uses_cpu_kernels
from specjax.doctor.timing import seconds_per_call
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.machine import device_name, free_bytes
from specjax.targets import Decoder

PROBE_BYTES, SAMPLE_SECONDS = 1 << 30, 0.05


def bandwidth(kernels: Implementation) -> float:
    """The bytes that one device reads in a second. The CPU kernels have threads of their own."""
    size = max(min(PROBE_BYTES, free_bytes() // 4) >> 20, 1) << 20
    if not uses_cpu_kernels(kernels):
        return device_bandwidth(size, SAMPLE_SECONDS)
    probes = Probes(kernels, size)  # pyright: ignore[reportArgumentType]
    return max(probes.bytes_per_second() for _ in range(3))


def device_bandwidth(size: int, sample_seconds: float) -> float:
    """Bytes a second, reading an array of `size` bytes, which no cache should hold."""
    data = jnp.arange(size // 4, dtype=jnp.uint32).reshape(1024, -1)
    return data.nbytes / seconds_per_call(sample_seconds, jax.jit(lambda x: x.max(axis=1)), data)


def processor() -> str:
    """The device's name, with a CPU's model, since a virtual machine may give several one name."""
    if jax.default_backend() != "cpu":
        return device_name()
    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", info)
    return device_name() + (f" (family {found[1]}, model {found[2]})" if found else "")


def work(target: Decoder, rows: int, cached: float, batch: int = 1) -> tuple[float, float]:
    """The bytes that a step must read, and its multiplications and additions."""
    config, dtype = target.config, target.precision.dtype
    size = _bytes(target) + batch * config.cache_bytes(round(cached), dtype)
    products, keys = config.active_parameter_count(), cached + (rows + 1) / 2
    if not config.tied_head:
        size -= _bytes(target.embed_tokens)
        products -= config.vocab_size * config.hidden_size
    if target.layer_inputs:
        size -= _bytes(target.layer_inputs.table)
    for block, layer in zip(config.layers, target.layers, strict=True):
        attention, mlp = block.attention, block.mlp
        if isinstance(attention, DeltaConfig):  # The state meets a key, a query and an update.
            products += 3 * attention.heads * attention.key_size * attention.value_size
        elif isinstance(attention, LatentConfig):
            products += attention.heads * (2 * attention.rank + attention.turned_size) * keys
        else:
            products += 2 * attention.heads * attention.head_size * keys
        if isinstance(mlp, ExpertsConfig):  # At best, all rows pick the same experts.
            size -= _bytes(layer.mlp) * (mlp.count - mlp.router.active) // mlp.routing.stacked
    return size, 2.0 * batch * rows * products


def _bytes(module: object) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(module))
