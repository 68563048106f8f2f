"""The contracts of the delta rule's two operations, and the dispatch to an implementation."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import Implementation, is_pallas
from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import cpu, xla
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights


def delta_verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    *,
    rule: DeltaRule,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending]:
    """Run a delta-rule layer over a tree, from its input projection to its output projection.

    A row of `projected` is `[queries; keys; values; gates; decays; betas]`, of widths `rule.parts`,
    before any activation. The first three are convolved along the node's own path and pass through
    SiLU. Queries and keys get unit length, and queries a factor of `key_size ** -0.5`. Each head
    then takes its parent's state `S`, or at the root the committed one, through

        S = exp(log_decay) S;  update = sigmoid(beta) (value - S^T key);  S += key update^T

    and returns `norm(S^T query) * gate`, in float32. The result may have been rounded to `dtype`,
    the type of the next product. Padding nodes' results are finite. Passes of different shapes
    agree up to rounding, and to the bit where `is_shape_invariant` holds for the key and value
    sizes.

    The state stays valid. One node on a state with room to defer it hands the recurrent array on
    in its pending record: in place if only the commit's result is used later, and else as a copy.
    """
    _check(projected, weights, state, rule)
    arguments = (projected.astype(jnp.float32), weights, state, visibility)
    if cpu.can_run(implementation, state):
        return cpu.verify(*arguments, rule, implementation)[:2]
    if is_pallas(implementation):
        from pallas_kernels.delta.gpu import step, verify

        operation = step.step if xla.defers(projected, state) else verify.verify
        return operation(implementation, *arguments, rule=rule, dtype=jnp.dtype(dtype).name)
    return xla.verify(*arguments, rule)


def delta_commit(
    state: DeltaState,
    pending: DeltaPending,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    *,
    implementation: Implementation,
) -> DeltaState:
    """The state after the nodes `path[:count]`, which run from the root down; in place if donated.

    In a row whose `count` is 0, the settled state stays exactly as it is. `pending` must come from
    the same implementation.
    """
    if cpu.can_run(implementation, state):
        return cpu.commit(state, pending, path, count, implementation)
    if is_pallas(implementation):
        from pallas_kernels.delta.gpu.commit import commit

        return commit(implementation, state, pending, path, count)
    return xla.commit(state, pending, path, count)


def _check(projected: Array, weights: DeltaWeights, state: DeltaState, rule: DeltaRule) -> None:
    """Kernels address memory by the rule's sizes, so the arrays must agree with it."""
    if projected.shape[-1] != sum(rule.parts):
        raise ValueError(
            f"Projected rows have {projected.shape[-1]} columns, but the parts of this delta rule, "
            f"{rule.parts}, have {sum(rule.parts)}."
        )
    shapes = {
        "convolution": (rule.taps, rule.channels),
        "decay_rate": (rule.heads,),
        "decay_bias": (rule.heads, rule.decays),
        "norm": (rule.value_size,),
        "recurrent": (len(projected), rule.heads, rule.key_size, rule.value_size),
        "recent": (len(projected), rule.taps - 1, rule.channels),
        "keys": (len(projected), rule.heads, rule.key_size),
        "updates": (len(projected), rule.heads, rule.value_size),
        "log_decay": (len(projected), rule.heads, rule.key_size),
    }
    arrays = weights._asdict() | {"recurrent": state.recurrent, "recent": state.recent}
    for name, array in (arrays | (state.deferred._asdict() if state.deferred else {})).items():
        if array.shape != shapes[name] or array.dtype != jnp.float32:
            raise ValueError(
                f"This delta rule needs `{name}` as float32 {shapes[name]}, "
                f"not {array.dtype} {array.shape}."
            )
