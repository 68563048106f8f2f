"""The calls from JAX into the delta rule's C++ handlers. The contracts are in `api`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import Implementation, uses_cpu_kernels
from pallas_kernels.common.records import Visibility
from pallas_kernels.cpu.ffi import handler, integers
from pallas_kernels.delta.records import (
    DeltaPending,
    DeltaRule,
    DeltaState,
    DeltaWeights,
    Snapshots,
)


def can_run(implementation: Implementation, state: DeltaState) -> bool:
    return state.deferred is None and uses_cpu_kernels(implementation, state.recurrent.shape[2:])


def verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
    variant: str,
    *,
    take_snapshots: bool = False,
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending, Float[Array, "batch nodes ..."]]:
    """The last result is the state after each node with `take_snapshots`, and otherwise empty."""
    per_node = [
        (rule.heads * rule.value_size,),
        (rule.channels,),
        (rule.key_heads, rule.key_size),
        (rule.heads, rule.value_size),
        (rule.heads, rule.decays),
        state.recurrent.shape[1:] if take_snapshots else (0,),
    ]
    results = [jax.ShapeDtypeStruct((*projected.shape[:2], *x), jnp.float32) for x in per_node]
    mixed, *pending, states = handler("delta_verify", variant, results)(
        projected,
        *weights,
        state.recurrent,
        state.recent,
        visibility.mask,
        integers(visibility.size),
        decay_floor=np.float32(rule.decay_floor or 0),
        silu_gate=rule.gate == "silu",
        eps=np.float32(rule.eps),
    )
    return mixed, DeltaPending(*pending), states


def commit(
    state: DeltaState,
    pending: DeltaPending | Snapshots,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    variant: str,
) -> DeltaState:
    name = "delta_restore" if isinstance(pending, Snapshots) else "delta_commit"
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in jax.tree.leaves(state)]
    call = handler(name, variant, results, input_output_aliases={0: 0, 1: 1})
    return DeltaState(*call(*jax.tree.leaves((state, pending)), integers(path), integers(count)))
