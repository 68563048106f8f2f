"""One head's view of a delta-rule layer from inside a kernel, and the steps around the recurrence.

A `node` is one index, which gives vectors, or a column of indices, which gives a row for each.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import Visibility
from pallas_kernels.delta import surround
from pallas_kernels.delta.records import DeltaRule, DeltaState, DeltaWeights
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_cards import padded
from pallas_kernels.gpu.triton_launch import float32_shape


class Head:
    """The program's head and batch row, which are the grid's axes 1 and 2. Padding reads as 0."""

    def __init__(self, refs: SimpleNamespace, rule: DeltaRule) -> None:
        self.refs, self.rule = refs, rule
        self.head, self.batch = pl.program_id(1), pl.program_id(2)
        self.key_head = lax.div(self.head, rule.group)
        self.nodes = refs.projected.shape[1]
        self.size = jnp.minimum(memory.load(refs.size, (self.batch,), None), self.nodes)

    def load(self, ref: Ref, node: Array, channel: Array | None = None) -> Array:
        """Load from an array of `[batch, nodes, heads or key heads, channels]`."""
        return memory.load(ref, *self._place(ref, node, channel, self.size))

    def store(self, ref: Ref, node: Array, value: Array, channel: Array | None = None) -> None:
        memory.store(ref, *self._place(ref, node, channel, self.nodes), value.astype(ref.dtype))

    def state(self, row: Array, column: Array) -> Array:
        """Load a tile of the committed state. `row` and `column` broadcast against each other."""
        inside = (row < self.rule.key_size) & (column < self.rule.value_size)
        return memory.load(self.refs.recurrent, (self.batch, self.head, row, column), inside)

    def beta(self, node: Array) -> Array:
        column = surround.starts_of(self.rule)[5] + self.head
        index = (self.batch, node, column)
        return jax.nn.sigmoid(memory.load(self.refs.projected, index, node < self.size))

    def log_decay(self, node: Array) -> Array:
        refs, rule = self.refs, self.rule
        channel = channels(node, rule.decays)
        bias = memory.load(refs.decay_bias, (self.head, channel), channel < rule.decays)
        rate = memory.load(refs.decay_rate, (self.head,), None)
        return surround.log_decay_of(self._part(node, 4, rule.decays) + bias, rate, rule)

    def terms(self, node: Array) -> tuple[Array, Array, Array, Array]:
        """Queries, keys, values and log-decays. Also stores those that a commit needs."""
        refs, rule = self.refs, self.rule
        queries, keys = (self._convolved(node, part, rule.key_size) for part in (0, 1))
        queries, keys = map(surround.unit_length, (queries, keys))
        values = self._convolved(node, 2, rule.value_size)
        log_decay = self.log_decay(node)
        # The heads of a group store the same keys, so each can read back its own.
        self.store(refs.keys, node, keys)
        self.store(refs.log_decay, node, log_decay)
        return queries * rule.key_size**-0.5, keys, values, log_decay

    def store_terms(self, node: Array) -> None:
        queries, _, values, _ = self.terms(node)
        self.store(self.refs.queries, node, queries)
        self.store(self.refs.values, node, values)

    def finish(self, node: Array, outputs: Array) -> None:
        """Normalise, gate and store the outputs."""
        size = self.rule.value_size
        channel = channels(node, size)
        weight = memory.load(self.refs.norm, (channel,), channel < size)
        mixed = surround.gated_norm(outputs, self._part(node, 3, size), weight, self.rule)
        self.store(self.refs.mixed, node, mixed)

    def _place(
        self, ref: Ref, node: Array, channel: Array | None, limit: Array | int
    ) -> tuple[tuple[Array, ...], Array]:
        _, _, heads, size = ref.shape
        channel = channels(node, size) if channel is None else channel
        head = self.head if heads == self.rule.heads else self.key_head
        return (self.batch, node, head, channel), (node >= 0) & (node < limit) & (channel < size)

    def _columns(self, node: Array, part: int, size: int) -> tuple[Array, Array]:
        """The head's columns in a part of a projected row, and which of them exist."""
        channel = channels(node, size)
        head = self.key_head if part < 2 else self.head
        return surround.starts_of(self.rule)[part] + head * size + channel, channel < size

    def _part(self, node: Array, part: int, size: int) -> Array:
        column, inside = self._columns(node, part, size)
        index = (self.batch, node, column)
        return memory.load(self.refs.projected, index, inside & (node < self.size))

    def _convolved(self, node: Array, part: int, size: int) -> Array:
        refs, history = self.refs, self.rule.taps - 1
        column, inside = self._columns(node, part, size)
        live = node < self.size

        def weight(tap: int) -> Array:
            return memory.load(refs.convolution, (jnp.int32(tap), column), inside)

        own = self._part(node, part, size)
        mixed = own * weight(history)
        for tap in range(history):
            if self.nodes == 1:
                row, x = jnp.full_like(node, tap - history), jnp.float32(0)
            else:
                row = memory.load(refs.tap_rows, (self.batch, node, jnp.int32(tap)), live)
                x = memory.load(
                    refs.projected, (self.batch, row, column), inside & live & (row >= 0)
                )
            index = (self.batch, row + history, column)
            mixed += (x + memory.load(refs.recent, index, inside & live & (row < 0))) * weight(tap)
        memory.store(refs.inputs, (self.batch, node, column), inside & (node < self.nodes), own)
        return jax.nn.silu(mixed)


def channels(node: Array, size: int) -> Array:
    """The indices of `size` channels, padded to a tile, shaped to broadcast against `node`."""
    channel = jnp.arange(1 if size == 1 else padded(size))
    return channel[None, :] if node.ndim else channel


def tile_of(index: Array, size: int, axis: int = 0) -> Array:
    """The indices in a tile, as a column, or along axis 1 as a row."""
    return jnp.expand_dims(index * size + jnp.arange(size), 1 - axis)


def operands(
    projected: Float[Array, "batch nodes width"],
    weights: DeltaWeights,
    state: DeltaState,
    visibility: Visibility,
    rule: DeltaRule,
) -> dict[str, Array]:
    """The arrays that a `Head` reads."""
    named = {"projected": projected, "size": visibility.size} | weights._asdict() | state._asdict()
    if projected.shape[1] > 1:
        named["tap_rows"] = surround.tap_rows(visibility, rule.taps)
    return named


def term_shapes(batch: int, nodes: int, rule: DeltaRule) -> dict[str, jax.ShapeDtypeStruct]:
    """The arrays that `Head.store_terms` writes."""
    keys = float32_shape(batch, nodes, rule.key_heads, rule.key_size)
    return {
        "inputs": float32_shape(batch, nodes, rule.channels),
        "queries": keys,
        "keys": keys,
        "values": float32_shape(batch, nodes, rule.heads, rule.value_size),
        "log_decay": float32_shape(batch, nodes, rule.heads, rule.decays),
    }
