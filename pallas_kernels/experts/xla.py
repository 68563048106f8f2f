"""Experts in plain XLA: a loop over tiles of rows that picked the same expert.

`lax.ragged_dot` would be shorter, but XLA expands it to a product with every expert.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import branches_are_cheap
from pallas_kernels.common.numerics import rms_norm
from pallas_kernels.common.records import Norm
from pallas_kernels.experts import reference
from pallas_kernels.experts.records import Mixture, Picks, Routing, Rules
from pallas_kernels.matmul.api import linear
from pallas_kernels.matmul.narrow import Narrow


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    """See `api.mix_experts`."""
    logits = linear(x, mixture.router, size, norm=mixture.norm_for_router(norm))
    picks = route(logits, size, mixture.bias, mixture.scales, routing=mixture.routing)
    picks, stacks = mixture.on_this_device(picks), (mixture.gate_up.data, mixture.down.data)
    rules, open_loop = mixture.rules(norm.eps), branches_are_cheap("xla")
    return run_picks(x, norm.weight, picks, *stacks, rules=rules, open_loop=open_loop)


def route(
    logits: Float[Array, "batch nodes logits"],
    size: Int[Array, " batch"],
    bias: Float[Array, " experts"] | None,
    scales: Float[Array, " experts"] | None,
    *,
    routing: Routing,
) -> Picks:
    """A padding node's picks name the expert `routing.stacked`, which does not exist."""
    live = (jnp.arange(logits.shape[1]) < size[:, None]).reshape(-1, 1)
    picks = reference.route(logits.reshape(len(live), -1), bias, routing, scales)
    return Picks(jnp.where(live, picks.experts, routing.stacked), picks.weights)


def run_picks(
    x: Float[Array, "batch nodes hidden"],
    norm_weight: Float[Array, " hidden"],
    picks: Picks,
    gate_up: Float[Array, "stacked both hidden"] | Narrow,
    down: Float[Array, "stacked hidden width"] | Narrow,
    *,
    rules: Rules,
    open_loop: bool = False,
) -> Float[Array, "batch nodes hidden"]:
    """On a GPU an `open_loop` would stall the host, so the loop runs for the worst case."""
    count, routing = len(picks.experts), rules.routing
    rows, tile = rms_norm(x, Norm(norm_weight, rules.eps)), _tile_rows(count, routing)
    rows = rows.reshape(count, -1)

    # Sorted by expert, with the absent picks behind all others, where no tile reaches.
    order = jnp.argsort(picks.experts.ravel())
    loads = jnp.bincount(picks.experts.ravel(), length=rules.absent + 1)[:-1]
    tiles = -(-loads // tile)
    ends, tile_ends = jnp.cumsum(loads), jnp.cumsum(tiles)

    def add_tile(index: Array, total: Array) -> Array:
        expert = jnp.minimum(jnp.sum(tile_ends <= index), rules.absent - 1)
        within = index - (tile_ends[expert] - tiles[expert])
        place = ends[expert] - loads[expert] + within * tile + jnp.arange(tile)
        pick = order.at[place].get(mode="clip")
        row = pick // routing.picks
        # Without the barrier, XLA's CPU backend may convert all bfloat16 experts to float32.
        *stacks, _ = lax.optimization_barrier((gate_up, down, index))
        first, second = jax.tree.map(lambda stack: stack[expert], stacks)
        out = reference.run_expert(rows[row], first, second, rules.limit_of(expert), rules.gelu)
        out *= picks.weights.ravel()[pick, None]
        return total.at[jnp.where(place < ends[expert], row, count)].add(out, mode="drop")

    most = most_tiles(count, tile, dataclasses.replace(routing, experts=rules.held))
    mixed = lax.fori_loop(0, tile_ends[-1] if open_loop else most, add_tile, jnp.zeros_like(rows))
    return mixed.reshape(x.shape) + (x if rules.adds_input else 0)


def most_tiles(rows: int, tile: int, routing: Routing) -> int:
    """How many tiles the picks of `rows` rows can take, if a tile has only one expert."""
    picks = rows * routing.active
    used = min(picks, routing.experts)
    routed = min(used + (picks - used) // tile, used * -(-rows // tile))
    return routed + routing.shared * -(-rows // tile)


def _tile_rows(rows: int, routing: Routing) -> int:
    """Twice an expert's mean load, so that most experts are read once."""
    return min(rows, max(8, 2 * rows * routing.active // routing.experts), 512)
