"""One head's view of a delta-rule layer from inside a kernel."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from pallas_kernels.delta import surround
from pallas_kernels.delta.records import DeltaRule
from pallas_kernels.gpu.launch import Index, plgpu
from pallas_kernels.gpu.registers import FEW_ROWS, Layouts, load, per_column, per_row

SIZE = 128
"""Of a head's keys and values. A warpgroup has as many threads."""

QUERIES, KEYS, VALUES, GATES, DECAYS, BETAS = range(6)
VECTOR = plgpu.Layout.WG_STRIDED((SIZE,), vec_size=1)
# Each warp holds whole columns, so a sum over rows needs no shared memory.
MATRIX = Layouts.of(16).sums
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


def suits(rule: DeltaRule) -> bool:
    """Columns are read in pairs, so a projected row's width must be even."""
    is_even = sum(rule.parts) % 2 == 0
    return rule.key_size == rule.value_size == SIZE and is_even and rule.taps - 1 <= FEW_ROWS


def either(condition: Bool[Array, ""], chosen: Array, other: Array | int) -> Array:
    """`jnp.where` for a scalar condition, which Mosaic does not broadcast."""
    return jnp.where(jnp.broadcast_to(condition, chosen.shape), chosen, other)


def advanced(
    state: Float[Array, "rows columns"],
    keys: Float[Array, " rows"],
    updates: Float[Array, " columns"],
    log_decay: Float[Array, " rows"],
) -> Float[Array, "rows columns"]:
    """Some rows of a state, after a node."""
    added = per_row(keys, state) * per_column(updates, state)
    return per_row(jnp.exp(log_decay), state) * state + added


def settled_rows(refs: SimpleNamespace, rows: Any) -> Float[Array, "rows columns"]:
    """Rows of the program's state in `refs.recurrent`, with `refs.deferred` applied."""
    own = refs.batch, refs.head
    state = load(refs.recurrent.at[*own, rows], MATRIX)
    if refs.deferred is None:
        return state
    keys, updates, log_decay = refs.deferred
    keys, log_decay = (load(ref.at[*own, rows], PER_ROW) for ref in (keys, log_decay))
    return advanced(state, keys, load(updates.at[own], PER_COLUMN), log_decay)


class Head:
    """For a program whose grid has the axes `batch` and `head`."""

    def __init__(self, refs: SimpleNamespace, rule: DeltaRule) -> None:
        self.refs, self.rule, self.weights = refs, rule, refs.weights
        self.projected, self.recent = refs.projected.at[refs.batch], refs.recent.at[refs.batch]
        self.key_head = lax.div(refs.head, rule.group)

    def columns(self, part: Index) -> Any:
        """The head's columns in a part of a projected row, up to the decays of its channels."""
        rule = self.rule
        before = jnp.minimum(part, 2) * rule.key_heads + jnp.maximum(part - 2, 0) * rule.heads
        return pl.ds((before + jnp.where(part < 2, self.key_head, self.refs.head)) * SIZE, SIZE)

    def column(self, part: int) -> Array:
        """The head's column among the betas, or among scalar decays."""
        return surround.starts_of(self.rule)[part] + self.refs.head

    def log_decay(self, biased: Array) -> Array:
        rate = self.weights.decay_rate[self.refs.head]
        return surround.log_decay_of(biased, rate, self.rule, _log1p)

    def terms(self, node: Index, earlier: Callable[[int, Any], Array]) -> surround.Terms:
        """Those of one node. `earlier` loads some columns of the row that a tap reads."""
        row, bias = self.projected.at[node], self.weights.decay_bias.at[self.refs.head]

        def convolved(columns: Any) -> Array:
            taps = [earlier(tap, columns) for tap in range(self.rule.taps - 1)]
            taps.append(load(row.at[columns], VECTOR))
            weights = (self.weights.convolution.at[tap, columns] for tap in range(len(taps)))
            terms = [x * load(weight, VECTOR) for x, weight in zip(taps, weights, strict=True)]
            return jax.nn.silu(sum(terms[1:], terms[0]))

        queries, keys, values = (convolved(self.columns(part)) for part in (QUERIES, KEYS, VALUES))
        if self.rule.per_channel:
            decay = load(row.at[self.columns(DECAYS)], VECTOR) + load(bias, VECTOR)
        else:
            decay = row[self.column(DECAYS)] + bias[0]
        queries, keys = surround.unit_length(queries) * SIZE**-0.5, surround.unit_length(keys)
        beta = jax.nn.sigmoid(row[self.column(BETAS)])
        return surround.Terms(queries, keys, values, self.log_decay(decay), beta)


def _log1p(x: Array) -> Array:
    """For 0 to 1. Mosaic lacks it, and `log(1 + x)` would lose the digits of a weak decay."""
    return jnp.where(x < 0.03, x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4))), jnp.log(1 + x))
