"""Runs requests through the decoding loop and keeps the target's features of every token."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, UInt

from pallas_kernels import branches_are_cheap
from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.tree import Tree
from specjax.errors import NotFiniteError
from specjax.serving.programs import Programs
from specjax.serving.request import Request, in_order
from specjax.serving.scheduler import Scheduler
from specjax.targets import Decoder


class Recorder(nnx.Module):
    """A drafter that proposes nothing and keeps each token's taps, then its last hidden state.

    They are kept as the bits of the target's type, since XLA on a CPU would convert a whole
    bfloat16 buffer for each write. Without taps it keeps nothing.
    """

    nodes: int = 0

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


def batch_chunk(target: Target, batch: int, capacity: int) -> int:
    """A GPU needs many rows to be busy; a CPU wants them to stay in its caches."""
    rows_per_pass = 256 if branches_are_cheap(target.precision.implementation) else 4096
    passes = math.ceil(capacity / min(max(rows_per_pass // batch, 8), 256))
    return math.ceil(capacity / passes)


def record(
    scheduler: Scheduler, requests: Iterable[Request], batch: int
) -> Generator[tuple[Request, Int[np.ndarray, " _"], UInt[np.ndarray, "_ width"]], None, None]:
    """Each request in order, with its prompt and answer and with their features.

    The scheduler's drafter is a `Recorder`. The last token is never fed, and its features are zero.
    """
    order, queue = itertools.tee(requests)
    with contextlib.closing(scheduler.run(queue, batch)) as updates:
        for update in in_order(order, ((each.request, each) for each in updates if each.done)):
            if np.isnan(update.logprobs).any():
                raise NotFiniteError
            text = np.array([*update.request.prompt, *update.tokens], np.int32)
            yield update.request, text, update.draft[: len(text)].copy()


def recording_scheduler(target: Decoder, recorder: Recorder, capacity: int) -> Scheduler:
    """Its shapes never change, so an answer does not depend on the others, in any precision."""
    return Scheduler(Programs(target, recorder, capacity, fixed=True), keeps_draft=True)
