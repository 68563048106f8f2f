"""Requests on the device, and the small programs that move their rows between batches."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from specjax.core import loop
from specjax.core.sampling import Sampler, Stop
from specjax.layers.placement import place_rows

RowShapes = tuple[tuple[int, ...] | None, ...]
"""The shape of each array of a state, without the batch, and None for each part that it lacks."""


class BatchState(NamedTuple):
    """Every array has the batch first."""

    sampler: Sampler
    stop: Stop
    state: loop.State


@jax.tree_util.register_pytree_node_class
class FlatModules:
    """Modules, flattened once. Doing it on every call would take milliseconds."""

    def __init__(self, structure: Any, leaves: Sequence[Any]) -> None:
        self.structure, self.leaves = structure, leaves

    @staticmethod
    def of(modules: Any) -> "FlatModules":
        leaves, structure = jax.tree.flatten(modules)
        return FlatModules(structure, leaves)

    def modules(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Sequence[Any]) -> "FlatModules":
        return cls(structure, leaves)


@functools.partial(jax.jit, static_argnames=("batch", "capacity"))
def empty_program(models: FlatModules, batch: int, capacity: int) -> loop.State:
    target, drafter = models.modules()
    nothing = jnp.zeros((batch, 1), jnp.int32)
    state = loop.start(target, drafter, nothing, nothing[:, 0], capacity)
    return place_rows(state, target.precision.mesh)


@functools.partial(jax.jit, static_argnames=("rows", "shapes", "mesh"))
def copy_program(
    state: loop.State, first: Int[Array, ""], rows: int, shapes: RowShapes, mesh: Mesh | None
) -> loop.State:
    """So many `rows` from the `first` on, cut or padded to another capacity."""

    def copy(array: Array, shape: tuple[int, ...]) -> Array:
        sizes = rows, *map(min, shape, array.shape[1:])
        kept = lax.dynamic_slice(_bits(array), (first, *[jnp.int32(0)] * len(shape)), sizes)
        return _pad(kept, (rows, *shape)).view(array.dtype)

    arrays, structure = jax.tree.flatten(state)
    return place_rows(
        structure.unflatten(map(copy, arrays, (x for x in shapes if x is not None))), mesh
    )


@functools.partial(jax.jit, static_argnames=("batch", "mesh"))
def widen_program(rows: BatchState, batch: int, mesh: Mesh | None) -> BatchState:
    """The rows keep their slots. The new slots hold copies that are done."""
    size = len(rows.state.done)
    rows = jax.tree.map(lambda x: jnp.tile(x, (-(-batch // size), *[1] * (x.ndim - 1))), rows)
    rows = jax.tree.map(lambda x: x[:batch], rows)
    done = rows.state.done | (jnp.arange(batch) >= size)
    return place_rows(rows._replace(state=rows.state._replace(done=done)), mesh)


@functools.partial(jax.jit, donate_argnames="rows", static_argnames="mesh")
def place_program(
    rows: BatchState, row: BatchState, slot: Int[Array, ""], mesh: Mesh | None
) -> BatchState:
    """Nothing of the slot's last request is left. The row's capacity may be the smaller."""

    def place(array: Array, new: Array) -> Array:
        whole = _pad(_bits(new), (1, *array.shape[1:]))
        return lax.dynamic_update_slice_in_dim(_bits(array), whole, slot, axis=0).view(array.dtype)

    return place_rows(jax.tree.map(place, rows, row), mesh)


def without_end(rows: BatchState, context: int) -> BatchState:
    """A copy to time rounds on. Each row has `context` tokens cached, and runs until it fills."""

    def copy(array: Any) -> Array:
        return jnp.copy(array) if isinstance(array, jax.Array) else jnp.zeros_like(array)

    sampler, stop, state = jax.tree.map(copy, rows)
    stop = stop._replace(
        ends=jnp.zeros_like(stop.ends), max_new_tokens=jnp.full_like(stop.max_new_tokens, 2**30)
    )
    state = state._replace(
        done=jnp.zeros_like(state.done),
        round_count=jnp.zeros_like(state.round_count),
        prompt_length=jnp.minimum(state.prompt_length, context),
        cache=state.cache._replace(length=jnp.full_like(state.cache.length, context)),
    )
    return BatchState(sampler, stop, state)


def _bits(array: Array) -> Array:
    """XLA on a CPU would convert a whole bfloat16 array, to and fro, in order to move a part."""
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array


def _pad(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(array, [(0, b - a) for a, b in zip(array.shape, shape, strict=True)])
