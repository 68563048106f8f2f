"""The reference for the delta rule: the plain recurrence, with a state stored for each node.

Tests compare TreeWY with it, and the TreeWY benchmark uses it as the baseline. It also has CPU and
GPU kernels, so that the timings are fair. Decoding never uses it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import Implementation, is_pallas
from pallas_kernels.common.numerics import pick
from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import cpu, surround
from pallas_kernels.delta.records import DeltaRule, DeltaState, DeltaWeights, Snapshots


def advance(recurrent: Array, token: surround.Terms) -> tuple[Array, Array]:
    """The state after one token, and the token's output. The terms have no axis of nodes."""
    queries, keys, values, log_decay, beta = token
    queries, keys = (jnp.repeat(x, beta.shape[1] // x.shape[1], axis=1) for x in (queries, keys))
    recurrent = jnp.exp(log_decay)[..., None] * recurrent
    update = beta[..., None] * (values - jnp.sum(keys[..., None] * recurrent, axis=-2))
    recurrent += keys[..., None] * update[..., None, :]
    return recurrent, jnp.sum(queries[..., None] * recurrent, axis=-2)


@functools.partial(jax.jit, static_argnames=("rule", "implementation"))
def verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
    implementation: Implementation = "xla",
) -> tuple[Float[Array, "batch nodes mixed"], Snapshots]:
    """`delta_verify` by stepping each node from its parent's state."""
    state = state.settled()
    if cpu.can_run(implementation, state):
        arguments = (projected, weights, state, visibility, rule, implementation)
        mixed, pending, states = cpu.verify(*arguments, take_snapshots=True)
        return mixed, Snapshots(pending.inputs, states)
    if is_pallas(implementation):
        from pallas_kernels.delta.gpu.snapshots import snapshots

        return snapshots(implementation, projected, weights, state, visibility, rule=rule)
    batch, nodes, _ = projected.shape
    terms = surround.terms_of(projected, weights, state.recent, visibility, rule)
    parents = surround.parents_of(visibility)

    def visit(states: Array, node: Array) -> tuple[Array, Array]:
        parent = parents[:, node]
        before = _state_at(states, parent, parent >= 0, state.recurrent)
        after, output = advance(before, surround.Terms(*(x[:, node] for x in terms)))
        return states.at[:, node].set(after), output

    states = jnp.zeros((batch, nodes, *state.recurrent.shape[1:]), jnp.float32)
    states, outputs = lax.scan(visit, states, jnp.arange(nodes))
    mixed = surround.finish(outputs.swapaxes(0, 1), projected, weights, visibility.size, rule)
    return mixed, Snapshots(projected[..., : rule.channels], states)


@functools.partial(jax.jit, static_argnames="implementation")
def commit(
    state: DeltaState,
    snapshots: Snapshots,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    implementation: Implementation = "xla",
) -> DeltaState:
    """`delta_commit` by copying the state of the path's last node. The result is settled."""
    state = state.settled()
    if cpu.can_run(implementation, state):
        return cpu.commit(state, snapshots, path, count, implementation)
    last = pick(path, count[:, None] - 1)[:, 0]
    return DeltaState(
        _state_at(snapshots.states, last, count > 0, state.recurrent),
        surround.advance_recent(state.recent, snapshots.inputs, path, count),
    )


def _state_at(states: Array, node: Array, exists: Array, committed: Array) -> Array:
    chosen = pick(states, node[:, None])[:, 0]
    return jnp.where(exists[:, None, None, None], chosen, committed)
