"""Training on a mesh. Every device runs passes of its own, and keeps a slice of the optimiser.

A device holds the whole drafter in the precision of its products, and sums its own gradients. The
devices exchange them once a step. No result depends on the mesh, but for the order of sums.
"""

import functools
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from specjax.drafters.losses import Objective
from specjax.layers.placement import module_shardings
from specjax.serving.state import FlatModules
from specjax.sharding.mesh import AXES, distribute
from specjax.training import step
from specjax.training.dataset.batches import Pass
from specjax.training.step import Setup, Sums, Tensors, TrainState

Tree = TypeVar("Tree")

_DEALT = P(AXES)


def state_shardings(state: TrainState, mesh: Mesh) -> TrainState:
    """A trained matrix and its moments are cut along the first axis that the devices divide."""

    def cut(array: Any) -> NamedSharding:
        even = [axis for axis, size in enumerate(array.shape) if size % mesh.size == 0]
        is_cut = even and len(array.shape) > 1
        return NamedSharding(mesh, P(*[None] * even[0], AXES) if is_cut else P())

    whole = jax.tree.map(lambda _: NamedSharding(mesh, P()), state)
    parameters, moments = jax.tree.map(cut, (state.parameters, state.optimizer))
    return whole._replace(parameters=parameters, optimizer=moments)


def place_state(state: TrainState, mesh: Mesh | None) -> TrainState:
    if mesh is None:
        return jax.device_put(state)
    layout = state_shardings(state, mesh)
    return jax.tree.map(lambda array, to: distribute(array, mesh, to.spec), state, layout)


def deal(given: Pass, mesh: Mesh | None) -> Pass:
    """Each device gets an equal run of the rows."""
    if mesh is None:
        return jax.device_put(given)
    return jax.tree.map(lambda array: distribute(array, mesh, _DEALT), given)


def own_rows(count: int, mesh: Mesh | None) -> list[int]:
    """The rows that `deal` gives to this process's devices."""
    if mesh is None:
        return list(range(count))
    spans = NamedSharding(mesh, _DEALT).addressable_devices_indices_map((count,)).values()
    return sorted(row for span in spans if span for row in range(count)[span[0]])


def begin_step(
    mesh: Mesh, setup: Setup, frozen: FlatModules, parameters: Tensors, scales: Tensors
) -> tuple[FlatModules, Sums]:
    """The sums have a first axis for the devices."""
    drafter, sums = step.begin_step(setup, frozen, parameters, scales)
    sums = jax.tree.map(lambda x: lax.broadcast(x, (mesh.size,)), sums)
    return _laid(drafter, mesh, P()), _laid(sums, mesh, _DEALT)


def add_pass(
    mesh: Mesh,
    objective: Objective,
    frozen: FlatModules,
    drafter: FlatModules,
    sums: Sums,
    given: Pass,
) -> Sums:
    def on_device(frozen: FlatModules, drafter: FlatModules, sums: Sums, given: Pass) -> Sums:
        own = step.add_pass(objective, frozen, drafter, jax.tree.map(lambda x: x[0], sums), given)
        return jax.tree.map(lambda x: x[None], own)

    layout = jax.tree.map(
        lambda to: to.spec, FlatModules.of(module_shardings(frozen.modules(), mesh))
    )
    specs = layout, P(), _DEALT, _DEALT
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_DEALT, check_vma=False)
    return mapped(frozen, drafter, sums, given)


def update(
    mesh: Mesh,
    setup: Setup,
    frozen: FlatModules,
    state: TrainState,
    sums: Sums,
    rates: Float[Array, " 2"],
) -> tuple[TrainState, Float[Array, ""]]:
    new, norm = step.update(setup, frozen, state, _summed(sums), rates)
    return lax.with_sharding_constraint(new, state_shardings(state, mesh)), _laid(norm, mesh, P())


def totals(figures: Tree, mesh: Mesh | None) -> Tree:
    """A part of the sums, over all devices, on the host."""
    return jax.device_get(_totals(figures, mesh) if mesh else figures)


@functools.cache
def programs(mesh: Mesh | None) -> tuple[Any, Any, Any]:
    """The jitted `begin_step`, `add_pass` and `update`, with the arguments of those in `step`."""
    if mesh is None:
        return step.jitted(step.begin_step, step.add_pass, step.update)
    return step.jitted(*(functools.partial(part, mesh) for part in (begin_step, add_pass, update)))


@functools.partial(jax.jit, static_argnames="mesh")
def _totals(figures: Tree, mesh: Mesh) -> Tree:
    return _laid(_summed(figures), mesh, P())


def _summed(sums: Tree) -> Tree:
    return jax.tree.map(lambda x: x.sum(axis=0), sums)


def _laid(tree: Tree, mesh: Mesh, spec: P) -> Tree:
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))
