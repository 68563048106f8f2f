"""Modules that are sharded over a mesh. Their methods run on each device's shard, in `shard_map`.

A module's weights are its shards concatenated along the first axis, and a cache's arrays along the
second. So a device sees an ordinary module with an ordinary cache. Between calls, activations are
sharded only by batch row, and XLA partitions the work on them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from pallas_kernels import DeltaPending, DeltaState, KeyValues, Norm
from specjax.checkpoints.weights import Weights
from specjax.layers.basic import Linear
from specjax.layers.divisions import Divisible, divide
from specjax.layers.shards import Share
from specjax.sharding.mesh import DATA, GROUP, group_size

Module = TypeVar("Module")
Config = TypeVar("Config", bound=Divisible)

BY_HEAD = (KeyValues, DeltaState, DeltaPending)


def spread(build: Callable[[Weights, Config], Module], weights: Weights, config: Config) -> Module:
    """`build(weights, config)`; on a mesh, a `Spread` with the same methods and `config`."""
    if (mesh := weights.precision.mesh) is None:
        return build(weights, config)
    whole, division = weights.inventory(), divide(config, mesh)
    build(whole, config)

    def share(rank: int) -> Module:
        return build(Share(weights, whole.shapes, division, rank), division.config)

    return cast(Module, Spread(_joined(share, division.pieces, mesh), config, mesh))


def table(weights: Weights, name: str, vocabulary: int, width: int) -> "Linear | Spread":
    """An embedding or a head. On a mesh, each device holds a range of its rows."""

    def build(weights: Weights, rows: int) -> Linear:
        is_cut = isinstance(weights, Share) and weights.cut
        return (_TableShare if is_cut else Linear)(weights, {name: rows}, width)

    return spread(build, weights, vocabulary)


class Spread(nnx.Module):
    """A sharded module. In a method's arguments and results, caches are sharded by head.

    A `Norm` is replicated. Every other array has the batch first and is the same for all shards.
    The batch is split along the axis `data` if that divides it.
    """

    def __init__(self, shares: Any, config: Any, mesh: Mesh) -> None:
        self.shares, self.config, self.mesh = shares, config, mesh

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._call("__call__", *arguments, **named)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(type(vars(self).get("shares")), name, None)
        if name.startswith("_") or not inspect.isfunction(method):
            raise AttributeError(f"A module on a mesh offers only its methods, and not {name}.")
        return functools.partial(self._call, name)

    def init_cache(self, batch: int, capacity: int) -> Any:
        rows = row_axis(self.mesh, {batch})
        return self._map("init_cache", rows, (batch // self.mesh.shape.get(rows, 1), capacity), {})

    def _call(self, method: str, *arguments: Any, **named: Any) -> Any:
        if jax.sharding.get_abstract_mesh().manual_axes:
            return self._call_for_one_device(method, _Sorted.of((arguments, named)))
        parts = jax.tree.leaves((arguments, named), is_leaf=lambda node: isinstance(node, Norm))
        arrays = list(filter(_is_array, parts))
        # Outside a program the result is for the host, and every process must be able to read it.
        is_traced = any(isinstance(array, Tracer) for array in arrays)
        rows = row_axis(self.mesh, {len(array) for array in arrays}) if is_traced else None
        return self._map(method, rows, arguments, named)

    def _call_for_one_device(self, method: str, given: "_Sorted") -> Any:
        """Under training's `shard_map`, where each device has rows of its own and no cache.

        The group gathers all its rows, and each device gets back its own, with every head.
        """
        size = lax.axis_size(GROUP)

        def own_rows(array: Array) -> Array:
            return array.reshape(size, -1, *array.shape[1:])[lax.axis_index(GROUP)]

        def every_head(array: Array) -> Array:
            parts = jnp.split(lax.all_to_all(array, GROUP, 0, 1, tiled=True), size, axis=1)
            copies = size * array.shape[1] // self.config.kv_heads
            return jnp.concatenate(parts[::copies], axis=1)

        pooled = given.arrays | {"rows": lax.all_gather(given.arrays["rows"], GROUP, tiled=True)}
        arguments, named = dataclasses.replace(given, arrays=pooled).tree()
        found = _Sorted.of(getattr(self.shares, method)(*arguments, **named))
        own = {
            "rows": list(map(own_rows, found.arrays["rows"])),
            "heads": list(map(every_head, found.arrays["heads"])),
        }
        return dataclasses.replace(found, arrays=found.arrays | own).tree()

    def _map(self, method: str, rows: str | None, arguments: Any, named: Any) -> Any:
        given = _Sorted.of((arguments, named))
        return _mapped(self.shares, given, method, self.mesh, rows).tree()


class _TableShare(Linear):
    def __init__(self, weights: Any, parts: dict[str, int], inputs: int) -> None:
        super().__init__(weights, parts, inputs)
        self.cut, self.count = weights.cut, sum(parts.values())

    def __call__(self, *arguments: Any, **named: Any) -> Float[Array, "batch nodes outputs"]:
        return self.cut.joined(super().__call__(*arguments, **named))

    def rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        rank, row = jnp.divmod(jnp.clip(ids, 0, self.count * self.cut.pieces - 1), self.count)
        return self.cut.total(jnp.where((rank == self.cut.rank)[..., None], super().rows(row), 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sorted:
    """A tree's arrays, sorted by their layout, so that one set of specs serves every method.

    In `kinds`, a leaf that is not an array stands for itself, and stays a Python value.
    """

    arrays: dict[str, Any]
    kinds: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Any) -> "_Sorted":
        arrays, kinds = {"heads": [], "whole": [], "rows": []}, []
        for node in jax.tree.leaves(tree, is_leaf=lambda n: isinstance(n, (Norm, *BY_HEAD))):
            kind = "heads" if isinstance(node, BY_HEAD) else "rows" if _is_array(node) else "whole"
            for leaf in jax.tree.leaves(node):
                kinds.append(kind if _is_array(leaf) else (leaf,))
                arrays[kind] += [leaf] * _is_array(leaf)
        return _Sorted(arrays, tuple(kinds), jax.tree.structure(tree))

    def tree(self) -> Any:
        arrays = {kind: iter(leaves) for kind, leaves in self.arrays.items()}
        leaves = [next(arrays[kind]) if isinstance(kind, str) else kind[0] for kind in self.kinds]
        return jax.tree.unflatten(self.structure, leaves)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _mapped(shares: Any, given: _Sorted, method: str, mesh: Mesh, rows: str | None) -> _Sorted:
    results = []

    def run(share: Any, arrays: dict[str, Any]) -> dict[str, Any]:
        arguments, named = dataclasses.replace(given, arrays=arrays).tree()
        results.append(_Sorted.of(getattr(share, method)(*arguments, **named)))
        return results[0].arrays

    specs = {"heads": P(rows, GROUP), "whole": P(), "rows": P(rows)}
    # A Pallas call does not say along which axes its results vary, so that cannot be checked.
    mapped = jax.shard_map(
        run, mesh=mesh, in_specs=(P(GROUP), specs), out_specs=specs, check_vma=False
    )
    arrays = mapped(shares, given.arrays)
    return dataclasses.replace(results[0], arrays=arrays)


def _joined(share: Callable[[int], Any], pieces: int, mesh: Mesh) -> Any:
    """Builds the shares of this process's devices, each once, and joins their leaves."""
    size = group_size(mesh)
    ranks = [place * pieces // size for place in range(size)]
    if isinstance(jnp.zeros(()), Tracer):  # As under `jax.eval_shape`, there are no devices.
        shares = [share(rank) for rank in range(pieces)]
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(shares[r] for r in ranks))

    built, held = {}, []
    for device, rank in zip(mesh.devices.flat, ranks * mesh.shape[DATA], strict=True):
        if device.process_index == jax.process_index():
            if rank not in built:
                with jax.default_device(device):
                    built[rank] = share(rank)
            held.append(jax.device_put(built[rank], device))

    def join(*leaves: Array) -> Array:
        shape = (size * len(leaves[0]), *leaves[0].shape[1:])
        sharding = NamedSharding(mesh, P(GROUP))
        return jax.make_array_from_single_device_arrays(shape, sharding, list(leaves))

    return jax.tree.map(join, *held)


def row_axis(mesh: Mesh, counts: set[int]) -> str | None:
    return DATA if len(counts) == 1 and min(counts) % mesh.shape[DATA] == 0 else None


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape")
