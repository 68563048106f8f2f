"""The specification of a mixture of experts. It runs every expert on every node."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.numerics import activate, rms_norm
from pallas_kernels.common.records import Norm
from pallas_kernels.experts.records import Mixture, Picks, Routing
from pallas_kernels.matmul.narrow import Narrow
from pallas_kernels.matmul.reference import linear


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    """See `api.mix_experts`. The matrices must not be in the CPU kernels' layout."""
    logits = linear(x, mixture.router.data, mixture.norm_for_router(norm))
    logits = logits.reshape(-1, logits.shape[-1])
    picks = route(logits, mixture.bias, mixture.routing, mixture.scales)
    rows = rms_norm(x, norm).reshape(-1, x.shape[-1])

    def add_expert(total: Array, own: tuple[Array, Any, Any]) -> tuple[Array, None]:
        expert, gate_up, down = own
        weight = jnp.sum(jnp.where(picks.experts == expert, picks.weights, 0), axis=-1)
        out = run_expert(
            rows, gate_up, down, mixture.rules(norm.eps).limit_of(expert), mixture.gelu
        )
        return total + weight[:, None] * out, None

    experts = jnp.arange(mixture.routing.stacked), mixture.gate_up.data, mixture.down.data
    mixed, _ = lax.scan(jax.checkpoint(add_expert), jnp.zeros_like(rows), experts)
    return mixture.residual(x) + mixed.reshape(x.shape)


def route(
    logits: Float[Array, "rows logits"],
    bias: Float[Array, " experts"] | None,
    routing: Routing,
    scales: Float[Array, " experts"] | None = None,
) -> Picks:
    rows = len(logits)
    logits, shared_logit = jnp.split(logits, [routing.experts], axis=-1)
    scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    # Rank by logit: the order is the softmax's, without the ties that its rounding creates.
    merit = scores if routing.sigmoid else logits
    if bias is not None:
        merit += bias
    if routing.groups_kept < routing.groups:
        grouped = merit.reshape(rows, routing.groups, -1)
        _, kept = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), routing.groups_kept)
        eligible = jnp.any(kept[:, :, None] == jnp.arange(routing.groups), axis=1)
        merit = jnp.where(eligible[:, :, None], grouped, -jnp.inf).reshape(merit.shape)
    _, experts = lax.top_k(merit, routing.active)
    weights = jnp.take_along_axis(scores, experts, axis=-1)
    if routing.renormalize:
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    if scales is not None:
        weights *= scales[experts]

    shape = (rows, routing.shared)
    shared = jnp.broadcast_to(jnp.arange(routing.experts, routing.stacked), shape)
    shared_weight = jax.nn.sigmoid(shared_logit) if routing.shared_gate else jnp.float32(1)
    return Picks(
        jnp.concatenate([experts, shared], axis=-1),
        jnp.concatenate([weights * routing.scale, jnp.broadcast_to(shared_weight, shape)], axis=-1),
    )


def run_expert(
    rows: Float[Array, "rows hidden"],
    gate_up: Float[Array, "both hidden"] | Narrow,
    down: Float[Array, "hidden width"] | Narrow,
    limit: Float[Array, ""],
    gelu: bool,
) -> Float[Array, "rows hidden"]:
    gate, up = jnp.split(linear(rows[None], gate_up), 2, axis=-1)
    inner = jnp.minimum(activate(gate, gelu), limit) * jnp.clip(up, -limit, limit)
    return linear(inner, down)[0]
