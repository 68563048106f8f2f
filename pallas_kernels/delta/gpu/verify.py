"""TreeWY's verification, by the equations of `delta.xla`, in three stages over tiles of nodes.

1. Terms: the convolution and the activations.
2. Blocks: the weights between nodes, the products with the committed state, and the inverse of the
   tile's own triangular block.
3. Solve: the updates and the outputs.

A tree that fits one tile takes all three in one launch. A wider one has a launch for each, because
in the first two its tiles can run side by side. A single node has a kernel of its own.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround, xla
from pallas_kernels.delta.gpu import ancestors
from pallas_kernels.delta.gpu.head import Head, channels, operands, term_shapes, tile_of
from pallas_kernels.delta.gpu.tiles import TERMS_TILE, Launcher, verify_tiles
from pallas_kernels.delta.records import DeltaPending, DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_cards import padded
from pallas_kernels.gpu.triton_launch import float32_shape


class _Block(NamedTuple):
    """A tile's part of the system. `missed` is its values minus what its keys recall so far."""

    inverse: Float[Array, "tile tile"]
    own_weights: Float[Array, "tile tile"]
    missed: Float[Array, "tile values"]
    seen: Float[Array, "tile values"]


# Jitted so that a model's layers share one trace and one lowering of the kernels.
@functools.partial(jax.jit, static_argnames=("rule", "dtype", "interpret"))
def verify(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
    dtype: DTypeLike,
    interpret: bool,
) -> tuple[Float[Array, "batch nodes mixed"], DeltaPending]:
    """See `delta_verify`."""
    batch, nodes, _ = projected.shape
    tiles = verify_tiles(rule, nodes, dtype)
    launch, count = Launcher(tiles, interpret), pl.cdiv(nodes, tiles.nodes)
    arrays = operands(projected, weights, state, visibility, rule)

    def run(stage: Callable, name: str, programs: int, results: dict) -> None:
        def kernel(refs: SimpleNamespace) -> None:
            stage(Head(refs, rule), launch, pl.program_id(0))

        arrays.update(launch(kernel, name, (programs, rule.heads, batch), arrays, results))

    def per_head(size: int, *names: str) -> dict[str, jax.ShapeDtypeStruct]:
        return dict.fromkeys(names, float32_shape(batch, nodes, rule.heads, size))

    terms = term_shapes(batch, nodes, rule)
    # XLA cancels the cast of `mixed` below against that of the next product, which saves a launch.
    results = per_head(rule.value_size, "updates")
    results["mixed"] = jax.ShapeDtypeStruct(results["updates"].shape, dtype)
    pairs = per_head(count * tiles.nodes, "on_keys", "on_queries")
    if nodes == 1:
        results |= {name: terms[name] for name in ("inputs", "keys", "log_decay")}
    elif rule.per_channel:
        arrays.update(parents=surround.parents_of(visibility), depths=visibility.depths)
        pairs |= per_head(rule.key_size, "fades")
    else:
        arrays.update(mask=visibility.mask.astype(jnp.int8))
        terms |= per_head(1, "coarse_sums", "fine_sums")

    if nodes == 1:
        run(_step, "delta_step", 1, results)
    elif count == 1:
        scratch = terms | pairs if rule.per_channel else terms
        run(_all_stages, "delta_verify", 1, scratch | results)
    else:
        pairs |= per_head(tiles.nodes, "inverse")
        pairs |= per_head(rule.value_size, "missed", "seen")
        run(_terms, "delta_terms", pl.cdiv(nodes, TERMS_TILE), terms)
        run(_store_block, "delta_blocks", count, pairs)
        run(_solve, "delta_solve", 1, results)
    mixed = arrays["mixed"].reshape(batch, nodes, -1).astype(jnp.float32)
    return mixed, DeltaPending(*(arrays[name] for name in DeltaPending._fields))


def _step(head: Head, _: Launcher, node: Array) -> None:
    """One pass over the state, with no matrix product."""
    rows, columns = (jnp.arange(padded(x)) for x in (head.rule.key_size, head.rule.value_size))
    state = head.state(rows[:, None], columns[None, :])
    queries, keys, values, log_decay = head.terms(node)
    fade = jnp.exp(log_decay)
    recalled, seen = (jnp.sum((x * fade)[:, None] * state, axis=0) for x in (keys, queries))
    update = head.beta(node) * (values - recalled)
    head.store(head.refs.updates, node, update)
    head.finish(node, seen + jnp.sum(queries * keys) * update)


def _all_stages(head: Head, launch: Launcher, index: Array) -> None:
    _terms(head, launch, index, launch.tiles.nodes)
    launch.barrier()
    _close(head, launch, index, _block(head, launch, index))


def _terms(head: Head, _: Launcher, index: Array, tile: int = TERMS_TILE) -> None:
    head.store_terms(tile_of(index, tile))
    if not head.rule.per_channel:
        ancestors.store_sums(head, tile_of(index, tile))


def _block(head: Head, launch: Launcher, index: Array) -> _Block:
    refs, rule, (tile, span) = head.refs, head.rule, launch.tiles[:2]
    node = tile_of(index, tile)
    weigh = ancestors.with_channel_decay if rule.per_channel else ancestors.with_scalar_decay
    pairs = weigh(head, launch, index)
    lower = head.beta(node) * pairs.on_keys
    inverse = xla.unit_lower_inverse(lower, launch.product, min(tile, head.nodes))

    missed = head.load(refs.values, node)
    seen = jnp.zeros_like(missed)
    for first in range(0, rule.key_size, span):
        row = first + jnp.arange(span)
        state = head.state(row[:, None], channels(node, rule.value_size))
        fade = pairs.fade(row[None, :])
        missed -= launch.product(head.load(refs.keys, node, row[None, :]) * fade, state)
        seen += launch.product(head.load(refs.queries, node, row[None, :]) * fade, state)
    return _Block(inverse, pairs.on_queries, missed, seen)


def _store_block(head: Head, launch: Launcher, index: Array) -> None:
    block, node = _block(head, launch, index), tile_of(index, launch.tiles.nodes)
    head.store(head.refs.inverse, node, block.inverse)
    head.store(head.refs.missed, node, block.missed)
    head.store(head.refs.seen, node, block.seen)


def _solve(head: Head, launch: Launcher, _: Array) -> None:
    refs, tile = head.refs, launch.tiles.nodes

    def solve_tile(index: Array, _: None) -> None:
        def stored(ref: Ref) -> Array:
            return head.load(ref, tile_of(index, tile))

        def add_tile(earlier: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            updates = head.load(refs.updates, tile_of(earlier, tile))
            weights = ancestors.load(head, index, earlier, tile)
            recalled, seen = (launch.product(x, updates) for x in weights)
            return sums[0] - recalled, sums[1] + seen

        sums = lax.fori_loop(0, index, add_tile, (stored(refs.missed), stored(refs.seen)))
        own_weights = ancestors.load(head, index, index, tile)[1]
        _close(head, launch, index, _Block(stored(refs.inverse), own_weights, *sums))
        launch.barrier()

    lax.fori_loop(0, pl.cdiv(head.nodes, tile), solve_tile, None)


def _close(head: Head, launch: Launcher, index: Array, block: _Block) -> None:
    """Store a tile's updates and outputs, once its block has taken in all earlier tiles."""
    node = tile_of(index, launch.tiles.nodes)
    updates = launch.product(block.inverse, head.beta(node) * block.missed)
    head.store(head.refs.updates, node, updates)
    head.finish(node, block.seen + launch.product(block.own_weights, updates))
