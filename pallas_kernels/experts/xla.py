"""Experts in plain XLA: a loop over tiles of rows that picked the same expert.

`lax.ragged_dot` would be shorter, but XLA expands it to a product with every expert.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import branches_are_cheap
from pallas_kernels.common.numerics import rms_norm
from pallas_kernels.common.records import Norm
from pallas_kernels.experts import reference
from pallas_kernels.experts.records import Mixture, Routing
from pallas_kernels.matmul.api import linear


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    """See `api.mix_experts`. Its derivatives are the reference's, which runs every expert."""

    @jax.custom_jvp
    def mixed(x: Array, mixture: Mixture, size: Array, scale: Array) -> Array:
        return _by_tiles(x, mixture, size, Norm(scale, norm.eps))

    def densely(x: Array, mixture: Mixture, size: Array, scale: Array) -> Array:
        live = (jnp.arange(x.shape[1]) < size[:, None])[..., None]
        every = reference.mix_experts(x, mixture, Norm(scale, norm.eps))
        return jnp.where(live, every, mixture.residual(x))

    @mixed.defjvp
    def slope(primals: Any, tangents: Any) -> Any:
        return jax.jvp(densely, primals, tangents)  # A loop of unknown length has no transpose.

    return mixed(x, mixture, size, norm.weight)


def _by_tiles(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    batch, nodes, hidden = x.shape
    routing, count = mixture.routing, batch * nodes
    logits = linear(x, mixture.router, size, norm=mixture.norm_for_router(norm))
    picks = reference.route(logits.reshape(count, -1), mixture.bias, routing, mixture.scales)
    tile = _tile_rows(count, routing)
    picks, mixture = mixture.on_this_device(picks)
    routing, rows = mixture.routing, rms_norm(x, norm).reshape(count, hidden)

    # Sorted by expert, with the picks of padding nodes behind all others, where no tile reaches.
    live = (jnp.arange(nodes) < size[:, None]).reshape(count, 1)
    experts = jnp.where(live, picks.experts, routing.stacked).ravel()
    order = jnp.argsort(experts)
    loads = jnp.bincount(experts, length=routing.stacked + 1)[:-1]
    tiles = -(-loads // tile)
    ends, tile_ends = jnp.cumsum(loads), jnp.cumsum(tiles)

    def add_tile(index: Array, total: Array) -> Array:
        expert = jnp.minimum(jnp.sum(tile_ends <= index), routing.stacked - 1)
        within = index - (tile_ends[expert] - tiles[expert])
        place = ends[expert] - loads[expert] + within * tile + jnp.arange(tile)
        pick = order.at[place].get(mode="clip")
        row = pick // routing.picks
        # Without the barrier, XLA's CPU backend may convert all bfloat16 experts to float32.
        gate_up, down, _ = lax.optimization_barrier(
            (mixture.gate_up.data, mixture.down.data, index)
        )
        limit = reference.limit_of(mixture, expert)
        out = reference.run_expert(rows[row], gate_up[expert], down[expert], limit, mixture.gelu)
        out *= picks.weights.ravel()[pick, None]
        return total.at[jnp.where(place < ends[expert], row, count)].add(out, mode="drop")

    # On a GPU a loop of unknown length stalls the host, so it runs for the worst-case count.
    steps = tile_ends[-1] if branches_are_cheap("xla") else most_tiles(count, tile, routing)
    mixed = lax.fori_loop(0, steps, add_tile, jnp.zeros_like(rows))
    return mixture.residual(x) + mixed.reshape(x.shape)


def most_tiles(rows: int, tile: int, routing: Routing) -> int:
    """How many tiles the picks of `rows` rows can take, if a tile has only one expert."""
    picks = rows * routing.active
    used = min(picks, routing.experts)
    routed = min(used + (picks - used) // tile, used * -(-rows // tile))
    return routed + routing.shared * -(-rows // tile)


def _tile_rows(rows: int, routing: Routing) -> int:
    """Twice an expert's mean load, so that most experts are read once."""
    return min(rows, max(8, 2 * rows * routing.active // routing.experts), 512)
