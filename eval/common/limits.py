"""A CPU's limits as measured, and the work of a step that is held against them."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp

import specjax
from pallas_kernels.cpu import build
from pallas_kernels.cpu.limits import Probes
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.machine import device_name


class Limits:
    """Samples of the memory's bytes a second, and of the arithmetic's operations a second."""

    def __init__(self, kernels: str, **options: int) -> None:
        if kernels not in build.VARIANTS:
            raise specjax.SpecjaxError(f"This benchmark needs the CPU kernels, not {kernels}.")
        self._probes = Probes(kernels, **options)
        self.bandwidths: list[float] = []
        self.peaks: list[float] = []

    def sample(self) -> None:
        self.bandwidths.append(self._probes.bytes_per_second())
        self.peaks.append(self._probes.operations_per_second())


def processor() -> str:
    """The CPU's name and model number, since a virtual machine may give several one name."""
    info = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    found = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", info)
    return device_name() + (f" (family {found[1]}, model {found[2]})" if found else "")


def work(engine: specjax.Engine, rows: int, cached: float, batch: int = 1) -> tuple[float, float]:
    """The bytes that a step must read, and its multiplications and additions."""
    target, config = engine.target, engine.target.config
    (table,) = jax.tree.leaves(target.embed_tokens)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(target))
    size += batch * config.cache_bytes(round(cached), engine.dtype)
    products, keys = config.active_parameter_count(), cached + (rows + 1) / 2
    if not config.tied_head:
        size, products = size - table.nbytes, products - config.vocab_size * config.hidden_size
    for block in config.layers:
        attention, mlp = block.attention, block.mlp
        if isinstance(attention, DeltaConfig):  # The state meets a key, a query and an update.
            products += 3 * attention.heads * attention.key_size * attention.value_size
        elif isinstance(attention, LatentConfig):
            products += attention.heads * (2 * attention.rank + attention.turned_size) * keys
        else:
            products += 2 * attention.heads * attention.head_size * keys
        if isinstance(mlp, ExpertsConfig):  # At best, all rows pick the same experts.
            size -= mlp.idle_parameter_count(config.hidden_size) * jnp.dtype(engine.dtype).itemsize
    return size, 2.0 * batch * rows * products


def prefill_work(engine: specjax.Engine, length: int) -> tuple[float, float]:
    """The same for a prompt, which needs the head only for its last row."""
    (size, operations), config = work(engine, length, 0), engine.target.config
    return size, operations - 2.0 * (length - 1) * config.vocab_size * config.hidden_size
