"""Runs a batch through the decoding loop and keeps the target's features of every token."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, UInt

from pallas_kernels import branches_are_cheap
from specjax import loop
from specjax.interfaces import Accepted, Cache, Target
from specjax.runner import ROUNDS_PER_CALL, Flat, decode_program
from specjax.sampling import Sampler, Stop
from specjax.tree import Tree


class Recorder(nnx.Module):
    """A drafter that proposes nothing and keeps each token's taps, then its last hidden state.

    They are kept as the bits of the target's type, since XLA on a CPU would convert a whole
    bfloat16 buffer for each write. Without taps it keeps nothing.
    """

    def __init__(self, taps: tuple[int, ...], hidden_size: int, dtype: str) -> None:
        self.taps, self.dtype = taps, dtype
        self.width = (len(taps) + 1) * hidden_size if taps else 0
        self.word = np.dtype(f"<u{jnp.dtype(dtype).itemsize}")

    def init_state(self, batch: int, capacity: int) -> UInt[Array, "batch capacity width"]:
        return jnp.zeros((batch, capacity, self.width), self.word)

    def observe(
        self, state: UInt[Array, "batch capacity width"], target: Target, accepted: Accepted
    ) -> UInt[Array, "batch capacity width"]:
        if not self.taps:
            return state
        vectors = jnp.concatenate([accepted.features.taps, accepted.features.hidden], axis=-1)
        bits = lax.bitcast_convert_type(vectors.astype(self.dtype), self.word)
        steps = jnp.arange(bits.shape[1])
        live = steps < accepted.length[:, None]
        slots = jnp.where(live, accepted.start[:, None], state.shape[1]) + steps
        rows = jnp.arange(len(state))[:, None]
        return state.at[rows, slots].set(bits, mode="drop", unique_indices=True)

    def propose(
        self, state: Array, target: Target, cache: Cache, anchor: Int[Array, " batch"]
    ) -> Tree:
        return Tree.chain(anchor[:, None])


@functools.partial(jax.jit, static_argnames="chunk")
def prefill_program(
    models: Flat,
    sampler: Sampler,
    stop: Stop,
    tokens: Int[Array, "batch capacity"],
    lengths: Int[Array, " batch"],
    chunk: int,
) -> loop.State:
    """Rows of length 0 are done from the start."""
    target, recorder = models.modules()
    state = loop.start(target, recorder, tokens, lengths, tokens.shape[1])
    return loop.prefill(target, recorder, sampler, stop, state._replace(done=lengths == 0), chunk)


def batch_chunk(target: Target, batch: int, capacity: int) -> int:
    """A GPU needs many rows to be busy; a CPU wants them to stay in its caches."""
    rows_per_pass = 256 if branches_are_cheap(target.precision.implementation) else 4096
    passes = math.ceil(capacity / min(max(rows_per_pass // batch, 8), 256))
    return math.ceil(capacity / passes)


def finish(models: Flat, sampler: Sampler, stop: Stop, state: loop.State) -> loop.State:
    """Decode a prefilled state until every row has ended."""
    while np.array(state.active).any():
        state = decode_program(models, sampler, stop, state, np.int32(ROUNDS_PER_CALL))
    return state
