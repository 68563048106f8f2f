"""TreeWY's commit in one launch, in place: each program owns a few rows of one head's state."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.delta.gpu.tiles import Launcher, commit_tiles
from pallas_kernels.delta.records import DeltaPending, DeltaState
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_cards import padded
from pallas_kernels.gpu.triton_launch import float32_shape


@functools.partial(jax.jit, static_argnames="interpret")
def commit(
    state: DeltaState,
    pending: DeltaPending,
    path: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    interpret: bool,
) -> DeltaState:
    """See `delta_commit`. Tiles of one node follow the recurrence, with no matrix product."""
    batch, heads, key_size, _ = state.recurrent.shape
    tiles = commit_tiles(key_size, path.shape[1])
    launch, grid = Launcher(tiles, interpret), (pl.cdiv(key_size, tiles.span), heads, batch)

    def kernel(refs: SimpleNamespace) -> None:
        count = jnp.minimum(memory.load(refs.count, (pl.program_id(2),), None), path.shape[1])
        _advance_recurrent(refs, count, launch)
        _advance_recent(refs, count, launch, grid)

    arrays = state._asdict() | pending._asdict() | {"path": path, "count": count}
    results = {name: float32_shape(*array.shape) for name, array in state._asdict().items()}
    return DeltaState(**launch(kernel, "delta_commit", grid, arrays, results))


def _node_at(refs: SimpleNamespace, batch: Array, step: Array, live: Array) -> Array:
    node = memory.load(refs.path, (batch, step), live)
    return jnp.minimum(jnp.maximum(node, 0), refs.keys.shape[1] - 1)


def _advance_recurrent(refs: SimpleNamespace, count: Array, launch: Launcher) -> None:
    _, heads, key_size, value_size = refs.recurrent.shape
    tile, span = launch.tiles.nodes, launch.tiles.span
    head, batch = pl.program_id(1), pl.program_id(2)
    key_head = lax.div(head, heads // refs.keys.shape[2])
    row, column = pl.program_id(0) * span + jnp.arange(span), jnp.arange(padded(value_size))
    decay_row = jnp.minimum(row, refs.log_decay.shape[3] - 1)

    def read(ref: Ref, head: Array, channel: Array, step: Array, end: Array) -> Array:
        index = (batch, _node_at(refs, batch, step, step < end), head, channel)
        return memory.load(ref, index, (step < end) & (channel < ref.shape[3]))

    def add_node(step: Array, state: Array) -> Array:
        fade = jnp.exp(read(refs.log_decay, head, decay_row[:, None], step, count))
        keys = read(refs.keys, key_head, row[:, None], step, count)
        return fade * state + keys * read(refs.updates, head, column[None, :], step, count)

    def add_tile(index: Array, state: Array) -> Array:
        # The last step comes first, so that a running sum gives the decay that follows each.
        step = ((index + 1) * tile - 1 - jnp.arange(tile))[:, None]
        end = jnp.minimum((index + 1) * tile, count)
        log_decay = functools.partial(read, refs.log_decay, head, decay_row[None, :], end=end)
        later = jnp.cumsum(log_decay(step + 1), axis=0)
        keys = read(refs.keys, key_head, row[None, :], step, end) * jnp.exp(later)
        added = launch.product(keys, read(refs.updates, head, column[None, :], step, end), (0, 0))
        return jnp.exp(jnp.sum(log_decay(step), axis=0))[:, None] * state + added

    index = (batch, head, row[:, None], column[None, :])
    live = (row[:, None] < key_size) & (column[None, :] < value_size) & (count > 0)
    state = memory.load(refs.recurrent, index, live)
    steps = lax.div(count + (tile - 1), tile)
    state = lax.fori_loop(0, steps, add_node if tile == 1 else add_tile, state)
    memory.store(refs.recurrent, index, live, state)


def _advance_recent(
    refs: SimpleNamespace, count: Array, launch: Launcher, grid: tuple[int, int, int]
) -> None:
    """The programs of a batch row share the convolution's channels evenly."""
    _, history, channels = refs.recent.shape
    batch, share = pl.program_id(2), padded(pl.cdiv(channels, grid[0] * grid[1]))
    channel = ((pl.program_id(1) * grid[0] + pl.program_id(0)) * share + jnp.arange(share))[None, :]
    slot = jnp.arange(pl.next_power_of_2(history))[:, None]
    step = count - history + slot
    live = (slot < history) & (channel < channels) & (count > 0)
    node = _node_at(refs, batch, step, (step >= 0) & (slot < history))
    fresh = memory.load(refs.inputs, (batch, node, channel), live & (step >= 0))
    kept = memory.load(refs.recent, (batch, step + history, channel), live & (step < 0))
    launch.barrier()  # One thread may overwrite the row that another keeps.
    memory.store(refs.recent, (batch, slot, channel), live, fresh + kept)
