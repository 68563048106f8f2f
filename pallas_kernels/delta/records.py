"""The settings, weights and state of a delta-rule layer."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.common.backend import Implementation, is_pallas

UNIT_EPS = 1e-6
"""Added to the sum of squares of a query or a key before it is scaled to unit length."""


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """The sizes and the variant of a layer. Head `h` uses key head `h // group`.

    `per_channel` gives each key channel its own decay, as in Kimi Delta Attention. The log-decay
    is `-rate * softplus(x + bias)`, or with a `decay_floor` (a negative number)
    `decay_floor * sigmoid(rate * (x + bias))`. `gate` is the activation of the output's gate, and
    `eps` belongs to the output's norm.
    """

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int = 4
    per_channel: bool = False
    decay_floor: float | None = None
    gate: Literal["silu", "sigmoid"] = "silu"
    eps: float = 1e-6

    def __post_init__(self) -> None:
        if min(self.key_heads, self.heads, self.key_size, self.value_size) < 1:
            raise ValueError(f"A delta rule's head counts and sizes must be positive: {self}.")
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.key_heads} key heads evenly.")
        if self.taps < 2:
            raise ValueError(f"The convolution needs at least 2 taps, not {self.taps}.")
        if self.decay_floor is not None and not self.decay_floor < 0:
            raise ValueError(f"The floor of a log-decay must be negative, not {self.decay_floor}.")
        if self.gate not in ("silu", "sigmoid"):
            raise ValueError(f"The output gate is 'silu' or 'sigmoid', not {self.gate!r}.")

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def decays(self) -> int:
        """The number of decays in a head."""
        return self.key_size if self.per_channel else 1

    @property
    def parts(self) -> tuple[int, int, int, int, int, int]:
        """The widths of a projected row's queries, keys, values, gates, decays and betas."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return keys, keys, values, values, self.heads * self.decays, self.heads

    @property
    def channels(self) -> int:
        """The width of the convolution, which covers queries, keys and values."""
        return sum(self.parts[:3])

    def empty_state(self, batch: int, implementation: Implementation = "xla") -> "DeltaState":
        """Any implementation can continue it. The GPU kernels' has room for a deferred node."""
        sizes = self.key_size, self.value_size, self.key_size
        deferred = (jnp.zeros((batch, self.heads, size), jnp.float32) for size in sizes)
        return DeltaState(
            jnp.zeros((batch, self.heads, self.key_size, self.value_size), jnp.float32),
            jnp.zeros((batch, self.taps - 1, self.channels), jnp.float32),
            Deferred(*deferred) if is_pallas(implementation) else None,
        )


class DeltaWeights(NamedTuple):
    """A layer's small weights, in float32.

    The convolution's last tap weighs the node itself. `decay_rate` is `exp(A_log)`, and `norm`
    multiplies each head's normalised output.
    """

    convolution: Float[Array, "taps channels"]
    decay_rate: Float[Array, " heads"]
    decay_bias: Float[Array, "heads decays"]
    norm: Float[Array, " value_size"]


class Deferred(NamedTuple):
    """A committed node that has yet to enter the recurrent state. Zeros change nothing."""

    keys: Float[Array, "batch heads key_size"]
    updates: Float[Array, "batch heads value_size"]
    log_decay: Float[Array, "batch heads key_size"]


class DeltaState(NamedTuple):
    """The recurrent state and the convolution's last inputs, oldest first, all in float32.

    If there is room for a `deferred` node, the commit of a one-node tree only puts it there. The
    next pass applies it as it reads `recurrent`, so plain decoding reads that array once a step.
    """

    recurrent: Float[Array, "batch heads key_size value_size"]
    recent: Float[Array, "batch history channels"]
    deferred: Deferred | None = None

    def settled(self) -> "DeltaState":
        """The same state, with its deferred node applied and no room for another."""
        if self.deferred is None:
            return self
        keys, updates, log_decay = self.deferred
        added = keys[..., None] * updates[..., None, :]
        return DeltaState(jnp.exp(log_decay)[..., None] * self.recurrent + added, self.recent)


class DeltaPending(NamedTuple):
    """What a commit needs: node `i` takes a state `S` to `exp(log_decay_i) S + key_i update_i^T`.

    Entries of padding nodes may hold anything. The GPU kernels keep whole projected rows as
    `inputs`, a key for every head, and whole tiles of nodes. Where the commit will defer its
    node, `recurrent` is the settled state before that node.
    """

    inputs: Float[Array, "batch nodes channels"]
    keys: Float[Array, "batch nodes key_heads key_size"]
    updates: Float[Array, "batch nodes heads value_size"]
    log_decay: Float[Array, "batch nodes heads decays"]
    recurrent: Float[Array, "batch heads key_size value_size"] | None = None


class Snapshots(NamedTuple):
    """The convolution's input at each node, and the whole state after it."""

    inputs: Float[Array, "batch nodes channels"]
    states: Float[Array, "batch nodes heads key_size value_size"]
