"""The memory that requests need, from shapes alone."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from specjax.core import loop
from specjax.core.tree import Tree
from specjax.layers.placement import row_shardings
from specjax.machine import free_bytes
from specjax.serving.programs import FlatModules, Programs
from specjax.sharding.hosts import gathered
from specjax.sharding.mesh import replica_count

# Sampling makes a few arrays of the size of the logits, and a drafter has logits of its own.
_LOGIT_COPIES = 4


class Footprint:
    """The bytes that requests take on a device beside the weights."""

    def __init__(self, runner: Programs) -> None:
        self._runner = runner
        self._rows: dict[int, int] = {}
        self._rounds: dict[int, int] = {}

    @property
    def replicas(self) -> int:
        """The groups of devices that share out a batch, if they divide it."""
        return replica_count(self._runner.mesh)

    def free(self) -> int:
        """The least of all devices, so that all processes decide alike."""
        mesh = self._runner.mesh
        return min(
            gathered(min(map(free_bytes, mesh.local_devices)) if mesh else free_bytes(), mesh)
        )

    def of_cache(self, first: int, last: int) -> int:
        """One row that grows from the capacity `first` to `last`, and then holds two at once."""
        before = self._runner.bucket((last + 1) // 2)
        return self._row(last) + (self._row(before) if first < last else 0)

    def of_batch(self, batch: int, capacity: int, nodes: int) -> int:
        """With their rounds, and the request that is being prefilled beside them."""
        each = self.of_cache(self._runner.smallest, capacity) + self.of_round(nodes)
        rows = batch if batch % self.replicas else batch // self.replicas
        return rows * each + self._row(capacity)

    def _row(self, capacity: int) -> int:
        def start(models: FlatModules) -> loop.State:
            (target, drafter), prompt = models.modules(), jnp.zeros((1, 1), jnp.int32)
            return loop.start(target, drafter, prompt, prompt[0], capacity)

        if capacity not in self._rows:
            self._rows[capacity] = self.size_of(jax.eval_shape(start, self._runner.models))
        return self._rows[capacity]

    def of_round(self, nodes: int) -> int:
        """What one row's pass keeps until the commit."""

        def verify(models: FlatModules) -> Any:
            target, drafter = models.modules()
            tree = Tree.chain(jnp.zeros((1, nodes + 1), jnp.int32))
            cache = target.init_cache(1, self._runner.smallest)
            features, pending = target(tree, cache, drafter.taps)
            return features, pending, [target.logits(features.hidden)] * _LOGIT_COPIES

        if nodes not in self._rounds:
            self._rounds[nodes] = self.size_of(jax.eval_shape(verify, self._runner.models))
        return self._rounds[nodes]

    def size_of(self, shapes: Any) -> int:
        """On one device, of arrays that have the batch first."""
        arrays, mesh = jax.tree.leaves(shapes), self._runner.mesh
        sizes = [array.shape for array in arrays]
        if mesh:
            layouts = jax.tree.leaves(row_shardings(shapes, mesh))
            sizes = [layout.shard_shape(size) for layout, size in zip(layouts, sizes, strict=True)]
        return sum(math.prod(n) * x.dtype.itemsize for n, x in zip(sizes, arrays, strict=True))
