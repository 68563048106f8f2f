"""From the router's logits to tiles of picks that have one expert each, with no sort.

A pick has the number `row * routing.picks + rank`. The picks of a padding row name the
expert `routing.stacked`, which does not exist.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.experts.records import Mixture, Picks, Routing
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import kernel_call

_NEVER = -(2**31)
_LARGEST_SCAN = 4096


class Groups(NamedTuple):
    """Each tile's expert, -1 if it is idle, and its picks. Free places hold the count of picks."""

    experts: Int[Array, " tiles"]
    picks: Int[Array, "tiles places"]


def route(
    logits: Float[Array, "batch nodes logits"],
    mixture: Mixture,
    size: Int[Array, " batch"],
    interpret: bool,
) -> Picks:
    """See `experts.reference.route`. A row has one warp, whose reductions need no barrier."""
    shape = (logits.shape[0] * logits.shape[1], mixture.routing.picks)
    out = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.float32)]
    kernel = functools.partial(_route, routing=mixture.routing)
    call = kernel_call(kernel, "route_experts", shape[:1], out, interpret, warps=1)
    return Picks(*call(logits, mixture.bias, mixture.scales, size))


def group(chosen: Int[Array, "rows picks"], experts: int, places: int, interpret: bool) -> Groups:
    """Give each expert a run of tiles. It finds the run by counting the picks of lower experts."""
    tiles = min(chosen.size, chosen.size // places + experts)
    scan = min(max(pl.next_power_of_2(chosen.size), places), _LARGEST_SCAN)
    out = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(tiles,), (tiles, places)]]
    kernel = functools.partial(_group, experts=experts, scan=scan)
    warps = min(pl.cdiv(scan, 256), 8)
    call = kernel_call(kernel, "group_experts", (experts,), out, interpret, warps)
    return Groups(*call(chosen.ravel()))


def _route(
    logits: Ref,
    bias: Ref | None,
    scales: Ref | None,
    size: Ref,
    experts: Ref,
    weights: Ref,
    *,
    routing: Routing,
) -> None:
    row, nodes = pl.program_id(0), logits.shape[1]
    batch, node = lax.div(row, nodes), lax.rem(row, nodes)
    expert = jnp.arange(pl.next_power_of_2(routing.experts))
    exists = expert < routing.experts
    logit = memory.load(logits, (batch, node, expert), exists, -jnp.inf)
    if routing.sigmoid:
        merit = scores = jax.nn.sigmoid(logit)
    else:
        merit, scores = logit, jnp.exp(logit - jnp.max(logit))
        scores /= jnp.sum(scores)
    if bias is not None:
        merit += memory.load(bias, (expert,), exists)
    if routing.groups_kept < routing.groups:
        exists &= _is_eligible(merit, routing)

    rank = jnp.arange(pl.next_power_of_2(routing.picks))
    chosen, weight = routing.experts - routing.active + rank, jnp.zeros(rank.shape, jnp.float32)
    keys = jnp.where(exists, _ordered(merit), jnp.int32(_NEVER))
    for place in range(routing.active):
        best = _first_best(keys, expert)
        score = jnp.sum(jnp.where(expert == best, scores, jnp.float32(0)))
        chosen = jnp.where(rank == place, best, chosen)
        weight = jnp.where(rank == place, score, weight)
        keys = jnp.where(expert == best, jnp.int32(_NEVER), keys)
    if routing.renormalize:
        weight /= jnp.sum(weight) + 1e-20
    if scales is not None:
        weight *= memory.load(scales, (chosen,), rank < routing.active)
    shared = jnp.float32(1)
    if routing.shared_gate:
        shared = jax.nn.sigmoid(
            memory.load(logits, (batch, node, jnp.int32(routing.experts)), None)
        )
    weight = jnp.where(rank < routing.active, weight * routing.scale, shared)

    live = node < memory.load(size, (batch,), None)
    chosen = jnp.where(live, chosen, jnp.int32(routing.stacked))
    memory.store(experts, (row, rank), rank < routing.picks, chosen)
    memory.store(weights, (row, rank), rank < routing.picks, weight)


def _is_eligible(merit: Float[Array, " experts"], routing: Routing) -> Bool[Array, " experts"]:
    """Whether each expert is in one of the best groups."""
    expert, index = jnp.arange(len(merit)), jnp.arange(pl.next_power_of_2(routing.groups))
    own_group, lowest = lax.div(expert, routing.experts // routing.groups), jnp.float32(-jnp.inf)
    members = jnp.where(own_group[None, :] == index[:, None], merit[None, :], lowest)
    best = jnp.max(members, axis=1)
    at = jnp.min(jnp.where(members == best[:, None], expert[None, :], jnp.int32(len(merit))), 1)
    second = jnp.max(jnp.where(expert[None, :] == at[:, None], lowest, members), axis=1)
    keys = jnp.where(index < routing.groups, _ordered(best + second), jnp.int32(_NEVER))
    eligible = jnp.zeros(expert.shape, bool)
    for _ in range(routing.groups_kept):
        kept = _first_best(keys, index)
        eligible |= own_group == kept
        keys = jnp.where(index == kept, jnp.int32(_NEVER), keys)
    return eligible


def _ordered(values: Float[Array, " count"]) -> Int[Array, " count"]:
    """Integers in the same order, all above `_NEVER`. Even NaN then picks experts that exist."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _NEVER + 1)


def _first_best(keys: Int[Array, " count"], index: Int[Array, " count"]) -> Int[Array, ""]:
    return jnp.min(jnp.where(keys == jnp.max(keys), index, jnp.int32(len(keys))))


def _group(chosen: Ref, tile_experts: Ref, tile_picks: Ref, *, experts: int, scan: int) -> None:
    (picks,), (tiles, places) = chosen.shape, tile_picks.shape
    expert, lane = pl.program_id(0), jnp.arange(scan)

    def read(step: Array) -> tuple[Array, Array]:
        pick = step * scan + lane
        return pick, memory.load(chosen, (pick,), pick < picks, experts)

    def count(step: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
        _, theirs = read(step)
        lower, same = (theirs < expert).astype(jnp.int32), (theirs == expert).astype(jnp.int32)
        return counts[0] + lower, counts[1] + same

    def first_tile(expert: Array, lower_picks: Array) -> Array:
        """Reserve enough for any routing: a tile per pick, or one spare tile per expert."""
        return lower_picks if tiles == picks else lax.div(lower_picks, places) + expert

    steps, zeros = pl.cdiv(picks, scan), jnp.zeros(scan, jnp.int32)
    lower, load = map(jnp.sum, lax.fori_loop(0, steps, count, (zeros, zeros)))
    start = first_tile(expert, lower)
    busy_end = start + lax.div(load + places - 1, places)
    end = jnp.where(expert == experts - 1, jnp.int32(tiles), first_tile(expert + 1, lower + load))

    def put(place: Array, wanted: Array, pick: Array) -> None:
        # The interpreter writes masked lanes back, so they must not share a live lane's index.
        tile = jnp.where(wanted, start + lax.div(place, places), jnp.int32(tiles))
        memory.store(tile_picks, (tile, lax.rem(place, places)), wanted, pick)

    def gather(step: Array, placed: Array) -> Array:
        pick, theirs = read(step)
        same = (theirs == expert).astype(jnp.int32)
        put(placed + jnp.cumsum(same) - 1, theirs == expert, pick)
        return placed + jnp.sum(same)

    def label(step: Array, _: None) -> None:
        tile = start + step * scan + lane
        owner = jnp.where(tile < busy_end, expert, jnp.int32(-1))
        memory.store(tile_experts, (tile,), tile < end, owner)

    lax.fori_loop(0, steps, gather, jnp.int32(0))
    free = load + jnp.arange(places)
    put(free, free < (busy_end - start) * places, jnp.full(places, picks, jnp.int32))
    lax.fori_loop(0, lax.div(end - start + scan - 1, scan), label, None)
