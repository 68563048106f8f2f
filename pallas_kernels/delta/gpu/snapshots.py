"""The snapshot method as a kernel: the baseline that TreeWY is timed against, not used to decode.

A program owns a few columns of one head's state and visits the nodes in order. It reads a parent's
snapshot only if the parent is not the node before, whose state it still holds.
"""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.gpu.head import Head, operands, term_shapes, tile_of
from pallas_kernels.delta.gpu.tiles import TERMS_TILE, DeltaTiles, Launcher
from pallas_kernels.delta.records import DeltaRule, DeltaState, DeltaWeights, Snapshots
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.triton_cards import padded
from pallas_kernels.gpu.triton_launch import float32_shape

_TILES = DeltaTiles(nodes=1, span=32, warps=4, precision="float32")
"""Here `span` counts columns of the state."""


@functools.partial(jax.jit, static_argnames=("rule", "interpret"))
def verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
    interpret: bool,
) -> tuple[Float[Array, "batch nodes mixed"], Snapshots]:
    batch, nodes, _ = projected.shape
    launch = Launcher(_TILES, interpret)

    def store_terms(refs: SimpleNamespace) -> None:
        Head(refs, rule).store_terms(tile_of(pl.program_id(0), TERMS_TILE))

    def kernel(refs: SimpleNamespace) -> None:
        head = Head(refs, rule)
        row = jnp.arange(padded(rule.key_size))
        column = pl.program_id(0) * _TILES.span + jnp.arange(_TILES.span)
        inside = (row[:, None] < rule.key_size) & (column[None, :] < rule.value_size)

        def place(node: Array) -> tuple[Array, ...]:
            return head.batch, node, head.head, row[:, None], column[None, :]

        def visit(node: Array, held: Array) -> Array:
            parent = memory.load(refs.parents, (head.batch, node), None)
            queries, keys, log_decay = (
                head.load(ref, node)[:, None] for ref in (refs.queries, refs.keys, refs.log_decay)
            )
            values, beta = head.load(refs.values, node, column), head.beta(node)
            stored = memory.load(refs.states, place(parent), inside & (parent != node - 1))
            state = jnp.exp(log_decay) * jnp.where(parent == node - 1, held, stored)
            state += keys * (beta * (values - jnp.sum(keys * state, axis=0)))[None, :]
            memory.store(refs.states, place(node), inside, state)
            head.store(refs.outputs, node, jnp.sum(queries * state, axis=0), column)
            launch.barrier()
            return state

        lax.fori_loop(0, head.size, visit, head.state(row[:, None], column[None, :]))

    arrays = operands(projected, weights, state, visibility, rule)
    grid = (pl.cdiv(nodes, TERMS_TILE), rule.heads, batch)
    terms = term_shapes(batch, nodes, rule)
    arrays |= launch(store_terms, "delta_terms", grid, arrays, terms, warps=8)
    arrays["parents"] = surround.parents_of(visibility)
    results = {
        "states": float32_shape(batch, nodes, *state.recurrent.shape[1:]),
        "outputs": float32_shape(*arrays["values"].shape),
    }
    grid = (pl.cdiv(rule.value_size, _TILES.span), rule.heads, batch)
    arrays |= launch(kernel, "delta_snapshots", grid, arrays, results)
    mixed = surround.finish(arrays["outputs"], projected, weights, visibility.size, rule)
    return mixed, Snapshots(arrays["inputs"], arrays["states"])
