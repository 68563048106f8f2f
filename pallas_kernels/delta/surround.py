"""The convolution and activations before the recurrence, and the gated norm after it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.numerics import pick
from pallas_kernels.common.records import Visibility
from pallas_kernels.delta.records import UNIT_EPS, DeltaRule, DeltaWeights


class Terms(NamedTuple):
    """The recurrence's inputs at each node."""

    queries: Float[Array, "batch nodes key_heads key_size"]
    keys: Float[Array, "batch nodes key_heads key_size"]
    values: Float[Array, "batch nodes heads value_size"]
    log_decay: Float[Array, "batch nodes heads decays"]
    beta: Float[Array, "batch nodes heads"]


def parents_of(visibility: Visibility) -> Int[Array, "batch nodes"]:
    """Each node's parent, or -1. This depends on the tree alone, so XLA shares it among layers."""
    index = jnp.arange(visibility.mask.shape[1], dtype=jnp.int32)
    return jnp.max(jnp.where(visibility.mask & (index < index[:, None]), index, -1), axis=-1)


def tap_rows(visibility: Visibility, taps: int) -> Int[Array, "batch nodes taps"]:
    """The row that each tap of a node reads: a node, or from -1 down the committed tokens."""
    wanted = visibility.depths[:, :, None] + jnp.arange(1 - taps, 1, dtype=jnp.int32)
    found = visibility.mask[:, :, None] & (visibility.depths[:, None, None] == wanted[..., None])
    index = jnp.arange(found.shape[-1], dtype=jnp.int32)
    return jnp.minimum(wanted, 0) + jnp.max(jnp.where(found, index, 0), axis=-1)


def terms_of(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    recent: Float[Array, "batch history channels"],
    visibility: Visibility,
    rule: DeltaRule,
) -> Terms:
    """Convolve along each node's ancestors, and apply the activations. Padding counts as zeros."""
    batch, nodes, _ = projected.shape
    live = jnp.arange(nodes) < visibility.size[:, None]
    projected = jnp.where(live[..., None], projected, 0)
    rows = jnp.concatenate([recent, projected[..., : rule.channels]], axis=1)
    read = tap_rows(visibility, rule.taps) + rule.taps - 1
    mixed = sum(pick(rows, read[..., tap]) * weights.convolution[tap] for tap in range(rule.taps))
    queries, keys, values = jnp.split(jax.nn.silu(mixed), starts_of(rule)[1:3], axis=-1)

    def unit(x: Array) -> Array:
        return unit_length(x.reshape(batch, nodes, rule.key_heads, rule.key_size))

    _, decay, beta = jnp.split(projected, starts_of(rule)[4:], axis=-1)
    decay = decay.reshape(batch, nodes, rule.heads, rule.decays) + weights.decay_bias
    return Terms(
        unit(queries) * rule.key_size**-0.5,
        unit(keys),
        values.reshape(batch, nodes, rule.heads, rule.value_size),
        log_decay_of(decay, weights.decay_rate[:, None], rule),
        jax.nn.sigmoid(beta),
    )


def unit_length(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    return _scaled(x, lax.rsqrt(jnp.sum(x * x, axis=-1) + UNIT_EPS))


def log_decay_of(
    biased: Array, rate: Array, rule: DeltaRule, log1p: Callable[[Array], Array] = jnp.log1p
) -> Array:
    if rule.decay_floor is None:
        return -rate * (jnp.maximum(biased, 0) + log1p(jnp.exp(-jnp.abs(biased))))
    return rule.decay_floor * jax.nn.sigmoid(rate * biased)


def gated_norm(outputs: Array, gates: Array, weight: Array, rule: DeltaRule) -> Array:
    """The output's RMS norm times its gate."""
    opened = jax.nn.silu(gates) if rule.gate == "silu" else jax.nn.sigmoid(gates)
    mean_square = jnp.sum(outputs * outputs, axis=-1) * (1 / rule.value_size)
    return _scaled(outputs, lax.rsqrt(mean_square + rule.eps)) * weight * opened


def finish(
    outputs: Float[Array, "batch nodes heads value_size"],
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    size: Int[Array, " batch"],
    rule: DeltaRule,
) -> Float[Array, "batch nodes mixed"]:
    """Normalise and gate each head's output. Padding gets zeros."""
    batch, nodes, _ = projected.shape
    gates = projected[..., slice(*starts_of(rule)[3:5])].reshape(outputs.shape)
    mixed = gated_norm(outputs, gates, weights.norm, rule).reshape(batch, nodes, -1)
    return jnp.where((jnp.arange(nodes) < size[:, None])[..., None], mixed, 0)


def advance_recent(
    recent: Float[Array, "batch history channels"],
    inputs: Float[Array, "batch nodes channels"],
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
) -> Float[Array, "batch history channels"]:
    """The convolution's last inputs after a path, with older ones if the path is short."""
    history = recent.shape[1]
    step = count[:, None] + jnp.arange(-history, 0)
    fresh = pick(inputs, pick(path, step))
    return jnp.where((step >= 0)[..., None], fresh, pick(recent, step + history))


def starts_of(rule: DeltaRule) -> tuple[int, ...]:
    """The first column of each part of a projected row."""
    return (0, *itertools.accumulate(rule.parts[:-1]))


def _scaled(x: Float[Array, "*rows width"], scale: Float[Array, "*rows"]) -> Array:
    """Kernels call this too, and their arrays cannot have an axis of length 1."""
    return x * lax.broadcast_in_dim(scale, x.shape, range(scale.ndim))
