"""From the router's logits to each row's picks, with a program for each row and no sort."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.experts import xla
from pallas_kernels.experts.gpu.vectors import await_inputs, in_each_warp, starts
from pallas_kernels.experts.records import Picks, Routing
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch, plgpu
from pallas_kernels.gpu.operation import Operation, largest_error, random_like

_LEAST = -1e38
_NEAR_TIE = 1e-4


def _kernel(
    logits: Float[Array, "batch nodes logits"],
    size: Int[Array, " batch"],
    bias: Float[Array, " experts"] | None,
    scales: Float[Array, " experts"] | None,
    *,
    routing: Routing,
    card: Card,
    tiles: bool,
) -> Picks:
    (batch, nodes, _), layout = logits.shape, in_each_warp(routing.experts)

    def body(refs: SimpleNamespace) -> None:
        await_inputs(card, early=tiles)
        own = refs.logits.at[refs.row]
        logit = registers.load(own.at[pl.ds(0, routing.experts)], layout)
        merit = _sigmoid(logit) if routing.sigmoid else logit
        if refs.bias is not None:
            merit += registers.load(refs.bias, layout)
        best = _best(merit, plgpu.layout_cast(lax.iota(jnp.int32, len(merit)), layout), routing)

        if routing.sigmoid:
            weights = [_sigmoid(own[expert]) for expert in best]
        else:
            top = jnp.max(logit)
            whole = jnp.sum(jnp.exp(logit - top))
            weights = [jnp.exp(own[expert] - top) / whole for expert in best]
        factor = routing.scale / (sum(weights) + 1e-20) if routing.renormalize else routing.scale
        weights = [weight * factor for weight in weights]
        if refs.scales is not None:
            weights = [weight * refs.scales[at] for weight, at in zip(weights, best, strict=True)]
        shared = _sigmoid(own[routing.experts]) if routing.shared_gate else jnp.float32(1)

        live = lax.rem(refs.row, nodes) < refs.size[lax.div(refs.row, nodes)]
        experts = [*best, *map(jnp.int32, range(routing.experts, routing.stacked))]
        for rank, weight in enumerate(weights + [shared] * routing.shared):
            refs.experts[refs.row, rank] = jnp.where(live, experts[rank], routing.stacked)
            refs.weights[refs.row, rank] = weight

    shape, kinds = (batch * nodes, routing.picks), {"experts": jnp.int32, "weights": jnp.float32}
    inputs = {"logits": logits.reshape(shape[0], -1), "size": size, "bias": bias, "scales": scales}
    outputs = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in kinds.items()}
    return Picks(**launch(body, "route", card, {"row": shape[0]}, inputs, outputs))


def _best(
    merit: Float[Array, " experts"], index: Int[Array, " experts"], routing: Routing
) -> list[Int[Array, ""]]:
    """The picks in order. They are distinct experts even in a row of NaN."""
    merit, found = jnp.where(merit > _LEAST, merit, _LEAST), []
    if routing.groups_kept < routing.groups:
        merit = jnp.where(_is_eligible(merit, index, routing), merit, -jnp.inf)
    for _ in range(routing.active):
        found.append(_first_best(merit, index))
        merit = jnp.where(index == found[-1], -jnp.inf, merit)
    return found


def _is_eligible(
    merit: Float[Array, " experts"], index: Int[Array, " experts"], routing: Routing
) -> Bool[Array, " experts"]:
    """Whether fewer than `groups_kept` groups beat each expert's own."""
    own_group = lax.div(index, routing.experts // routing.groups)
    own_worth, worths = merit, []
    for group in range(routing.groups):
        members = jnp.where(own_group == group, merit, -jnp.inf)
        others = jnp.where(index == _first_best(members, index), -jnp.inf, members)
        worths.append(jnp.max(members) + jnp.max(others))
        own_worth = jnp.where(own_group == group, worths[-1], own_worth)
    beaten = jnp.zeros_like(index)
    for group, worth in enumerate(worths):
        beats = (worth > own_worth) | ((worth == own_worth) & (group < own_group))
        beaten = jnp.where(beats, beaten + 1, beaten)
    return beaten < routing.groups_kept


def _first_best(merit: Float[Array, " experts"], index: Int[Array, " experts"]) -> Int[Array, ""]:
    return jnp.min(jnp.where(merit == jnp.max(merit), index, len(index)))


def _sigmoid(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return 1 / (1 + jnp.exp(-x))


def _tiles(*_: Any, routing: Routing, card: Card) -> list[bool]:
    """A thread holds at most 32 of the experts."""
    lanes = np.gcd(routing.experts, 32)
    return starts(card) if lanes > 1 and routing.experts <= 32 * lanes else []


def _example(key: Array, *shapes: Any, **_: Any) -> tuple[Any, ...]:
    """The last node of a tree of several is padding."""
    logits, size, bias, scales = random_like(key, shapes)
    return logits, size + max(logits.shape[1] - 1, 1), None if bias is None else bias / 10, scales


def _error(actual: Picks, wanted: Picks, logits: Array, *others: Any, routing: Routing) -> float:
    """Compares each expert's weight, in the rows whose picks do not hang on rounding."""

    def by_expert(picks: Picks) -> np.ndarray:
        experts, weights = np.asarray(picks.experts), np.asarray(picks.weights)
        is_pick = experts[:, :, None] == np.arange(routing.stacked)
        return np.where(is_pick, weights[:, :, None], 0).sum(axis=1)

    ours, theirs = by_expert(actual), by_expert(wanted)
    handicap = np.zeros((len(theirs), logits.shape[-1]), np.float32)
    handicap[:, : routing.experts] = _NEAR_TIE * (theirs[:, : routing.experts] != 0)
    again = by_expert(xla.route(logits - handicap.reshape(logits.shape), *others, routing=routing))
    is_clear = np.all((again != 0) == (theirs != 0), axis=1)
    return largest_error(ours[is_clear], theirs[is_clear])


route = Operation("route", xla.route, _kernel, _tiles, _example, lambda *_, **__: 1e-5, _error)
