"""The memory that requests need, from shapes alone, and the batches that fit in it."""

import collections
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import DeltaPending, branches_are_cheap, uses_cpu_kernels, using_tuner
from specjax.core.tree import Tree
from specjax.errors import SpecjaxError
from specjax.layers.placement import row_shardings
from specjax.machine import free_bytes, shown
from specjax.serving.auto.costs import grid_for
from specjax.serving.batch import Batch
from specjax.serving.programs import Programs
from specjax.serving.request import Request, Slot
from specjax.serving.state import FlatModules
from specjax.sharding.hosts import gathered
from specjax.sharding.mesh import replica_count

logger = logging.getLogger(__name__)

# Sampling makes a few arrays of the size of the logits, and a drafter has logits of its own.
_LOGIT_COPIES = 4
# Beyond these, a pass is bound by arithmetic, and more rows only make each request wait longer.
_CPU_BATCH, _GPU_BATCH = 32, 256
# The rest is for the programs' temporaries, and for whatever else runs.
_MEMORY_SHARE, _PREFIX_SHARE = 0.7, 0.1


class Footprint:
    """The bytes that requests take on a device beside the weights."""

    def __init__(self, programs: Programs, *, adapts: bool = False) -> None:
        self._programs, self._adapts = programs, adapts
        self._rows: dict[int, int] = {}
        self._rounds: dict[int, int] = {}
        self.reclaimable: Callable[[], int] = lambda: 0  # the bytes that requests may take back
        # The groups of devices that share out a batch, if they divide it.
        self.replicas = replica_count(programs.mesh)
        on_cpu = branches_are_cheap(programs.target.precision.implementation)
        self.widest_batch = self.replicas * (_CPU_BATCH if on_cpu else _GPU_BATCH)

    def check(self, request: Request, free: int) -> None:
        """Refuse a request whose cache would outgrow `free` bytes even if it ran alone."""
        lengths = request.first_room(self._programs.nodes), request.max_length
        first, last = map(self._programs.bucket, lengths)
        if (needed := self.of_cache(first, last)) > free:
            raise SpecjaxError(
                f"The prompt's {len(request.prompt)} tokens and {request.options.max_new_tokens} "
                f"new ones need {shown(needed)} for a cache of {last} tokens, and {shown(free)} is "
                "free. Shorten the prompt, ask for fewer new tokens (max_new_tokens), or set "
                "max_length to just what is needed."
            )

    def plan(
        self, requests: Sequence[Request], batch_size: int | None
    ) -> list[tuple[int | None, list[Request]]]:
        """Sizes of batches, each with its requests. Those too long for one get a narrower one."""
        if len(requests) < 2:
            return [(None, list(requests))]
        if batch_size and batch_size > 1 and batch_size % self.replicas:
            raise SpecjaxError(
                f"batch_size must be a multiple of {self.replicas}, the mesh's data axis."
            )
        buckets = [self._programs.bucket(request.max_length) for request in requests]
        widest = min(int(batch_size or self.widest_batch), self._holding(len(requests)))
        room = self.free() * (1 if batch_size else _MEMORY_SHARE)
        sizes = {bucket: self._fitting(widest, bucket, room) for bucket in set(buckets)}
        if batch_size and sizes[shortest := min(buckets)] < widest:
            raise SpecjaxError(
                f"A batch of {widest} requests of up to {shortest} tokens needs "
                f"{shown(self.of_batch(widest, shortest))}, and {shown(int(room))} is free. Lower "
                "batch_size, or leave it out."
            )
        groups = collections.defaultdict(list)
        for request, bucket in zip(requests, buckets, strict=True):
            groups[sizes[bucket]].append(request)
        for size, group in groups.items():
            logger.info("Answering %d prompts, %d at a time", len(group), min(size, len(group)))
        return [(min(size, self._holding(len(group))), group) for size, group in groups.items()]

    def batch_for(self, count: int, length: int) -> int:
        """The batch for `count` requests of up to `length` tokens, as far as memory allows."""
        if count == 1:
            return 1
        widest = min(self.widest_batch, self._holding(count))
        return self._fitting(widest, self._programs.bucket(length), _MEMORY_SHARE * self.free())

    def shared_batch(
        self, batch: Batch, members: list[Slot], request: Request, wanted: int | None, count: int
    ) -> int:
        """The size that a batch needs to take in another request, or 0 if that must wait."""
        size = len(batch.slots)
        if wanted == size:  # Whoever asked for this size has checked that it fits.
            return size
        held = self._programs.bucket(max(slot.request.max_length for slot in members))
        held = max(held, batch.capacity, *(prefill.capacity for prefill in batch.prefills))
        length = max(held, self._programs.bucket(request.max_length))
        if length == held and len(members) < size:
            return size
        wanted = max(size, wanted or min(self.widest_batch, self._holding(count)))
        fitting = self._fitting(wanted, length, _MEMORY_SHARE * self.free())
        return fitting if fitting >= size else 0

    def wider_batches(self, most: int) -> list[int]:
        """The sizes above one that a batch takes as it grows to so many requests."""
        return sorted({min(self._holding(count), most) for count in range(2, most + 1)})

    def drafts(self, batch: int) -> int:
        """The most drafts that a row of such a batch verifies."""
        return grid_for(self._programs, batch).widest if self._adapts else self._programs.nodes

    def free(self) -> int:
        """The least of all devices, so that all processes decide alike."""
        mesh = self._programs.mesh
        own = min(map(free_bytes, mesh.local_devices)) if mesh else free_bytes()
        return min(gathered(own, mesh)) + self.reclaimable()

    def for_prefixes(self) -> float:
        """The default size of the prefix cache."""
        return _PREFIX_SHARE * self.free()

    def spare(self, batch: int, capacity: int) -> float:
        """The bytes that such a batch leaves to other uses."""
        rounds = self.of_batch(batch, capacity) if batch > 1 else 2 * self.of_row(capacity)
        return self.free() - rounds / _MEMORY_SHARE

    def of_cache(self, first: int, last: int) -> int:
        """One row that grows from the capacity `first` to `last`, and then holds two at once."""
        before = self._programs.bucket((last + 1) // 2)
        return self.of_row(last) + (self.of_row(before) if first < last else 0)

    def of_batch(self, batch: int, capacity: int) -> int:
        """With their rounds, and the request that is being prefilled beside them."""
        # A drafter scores its whole block, however few drafts are verified.
        depth = getattr(self._programs.drafter, "depth", 0)
        nodes = min(self._programs.nodes, max(self.drafts(batch), depth))
        each = self.of_cache(self._programs.smallest, capacity) + self.of_round(nodes)
        rows = batch if batch % self.replicas else batch // self.replicas
        return rows * each + self.of_row(capacity)

    def _fitting(self, batch: int, capacity: int, room: float) -> int:
        while batch > 1 and self.of_batch(batch, capacity) > room:
            batch = batch // (2 * self.replicas) * self.replicas or 1
        return batch

    def _holding(self, count: int) -> int:
        """A batch for this many requests, with a power of two of rows for each replica.

        The CPU kernels skip idle rows, so there a power of four serves, and fewer shapes compile.
        """
        bits = (-(-count // self.replicas) - 1).bit_length()
        bits += bits % 2 * uses_cpu_kernels(self._programs.target.precision.implementation)
        return self.replicas << bits if count > 1 else 1

    def of_row(self, capacity: int) -> int:
        if capacity not in self._rows:
            self._rows[capacity] = self.size_of(self._programs.row_shapes(capacity))
        return self._rows[capacity]

    def of_round(self, nodes: int) -> int:
        """What one row's pass keeps until the commit."""

        def verify(models: FlatModules) -> Any:
            target, drafter = models.modules()
            tree = Tree.chain(jnp.zeros((1, nodes + 1), jnp.int32))
            cache = target.init_cache(1, self._programs.smallest)
            features, pending = target(tree, cache, drafter.taps)
            # A recurrent state that a pass hands on is in the cache's own buffer.
            pending = [
                x._replace(recurrent=None) if type(x) is DeltaPending else x for x in pending
            ]
            return features, pending, [target.logits(features.hidden)] * _LOGIT_COPIES

        if nodes not in self._rounds:
            with using_tuner(None):  # No kernel will run at these shapes.
                self._rounds[nodes] = self.size_of(jax.eval_shape(verify, self._programs.models))
        return self._rounds[nodes]

    def size_of(self, shapes: Any) -> int:
        """On one device, of arrays that have the batch first."""
        arrays, mesh = jax.tree.leaves(shapes), self._programs.mesh
        sizes = [array.shape for array in arrays]
        if mesh:
            layouts = jax.tree.leaves(row_shardings(shapes, mesh))
            sizes = [layout.shard_shape(size) for layout, size in zip(layouts, sizes, strict=True)]
        return sum(math.prod(n) * x.dtype.itemsize for n, x in zip(sizes, arrays, strict=True))
