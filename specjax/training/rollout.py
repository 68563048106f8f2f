"""The frozen target's part in training: it writes answers and yields features, a batch at a time.

Both go through the decoding loop, so training sees the very numbers that a drafter will.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int, UInt

from pallas_kernels import branches_are_cheap
from specjax import loop
from specjax.interfaces import Accepted, Cache, Target
from specjax.options import Options
from specjax.runner import ROUNDS_PER_CALL, Flat, decode_program, padded
from specjax.sampling import Sampler, Stop
from specjax.targets import Decoder
from specjax.training.store import Row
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


class Answered(NamedTuple):
    rows: list[Row]
    features: list[UInt[np.ndarray, "_ width"]]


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


class Rollout:
    """A row's last token is never fed to the target, and its features are zero."""

    def __init__(self, target: Decoder, taps: tuple[int, ...]) -> None:
        self.recorder = Recorder(taps, target.config.hidden_size, target.precision.dtype)
        self._models = Flat.of((target, self.recorder))
        self._vocabulary = target.config.vocab_size
        # A GPU needs many rows to be busy; a CPU wants them to stay in its caches.
        self._rows_per_pass = 256 if branches_are_cheap(target.precision.implementation) else 4096

    def answer(
        self, prompts: Sequence[Row], seeds: Sequence[int], options: Options, capacity: int
    ) -> Answered:
        """Each row equals `generate` with its seed. There may be more seeds, to fill a batch."""
        sampler, stop = options.for_loop(seeds, self._vocabulary)
        tokens, lengths = padded([row.tokens for row in prompts], len(seeds), capacity)
        state = self._prefill(sampler, stop, tokens, lengths)
        while np.array(state.active).any():
            state = decode_program(self._models, sampler, stop, state, np.int32(ROUNDS_PER_CALL))
        tokens, ends, features = jax.device_get((state.tokens, state.cache.length + 1, state.draft))
        return Answered(
            [Row(tokens[i, : ends[i]], row.prompt_length) for i, row in enumerate(prompts)],
            [features[i, : ends[i]] for i in range(len(prompts))],
        )

    def features(
        self, rows: Sequence[Row], batch: int, capacity: int
    ) -> UInt[Array, "batch capacity width"]:
        tokens, lengths = padded([row.tokens[:-1] for row in rows], batch, capacity)
        sampler, stop = Sampler.create([0] * batch), Stop.create(self._vocabulary, 1, batch=batch)
        return self._prefill(sampler, stop, tokens, lengths).draft

    def _prefill(
        self, sampler: Sampler, stop: Stop, tokens: np.ndarray, lengths: np.ndarray
    ) -> loop.State:
        batch, capacity = tokens.shape
        chunk = min(max(self._rows_per_pass // batch, 8), 256, capacity)
        return prefill_program(self._models, sampler, stop, tokens, lengths, chunk)
