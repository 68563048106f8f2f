"""The frozen target's part in training: it writes answers and yields features, a batch at a time.

Both go through the decoding loop, so training sees the very numbers that a drafter will.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, UInt

from specjax import loop
from specjax.options import Options
from specjax.rollout import Recorder, batch_chunk, finish, prefill_program
from specjax.runner import Flat, padded
from specjax.sampling import Sampler, Stop
from specjax.targets import Decoder
from specjax.training.store import Row


class Answered(NamedTuple):
    rows: list[Row]
    features: list[UInt[np.ndarray, "_ width"]]


class Rollout:
    """A row's last token is never fed to the target, and its features are zero."""

    def __init__(self, target: Decoder, taps: tuple[int, ...]) -> None:
        self.recorder = Recorder(taps, target.config.hidden_size, target.precision.dtype)
        self._models = Flat.of((target, self.recorder))
        self._vocabulary = target.config.vocab_size
        self._target = target

    def answer(
        self, prompts: Sequence[Row], seeds: Sequence[int], options: Options, capacity: int
    ) -> Answered:
        """Each row equals `generate` with its seed. There may be more seeds, to fill a batch."""
        sampler, stop = options.for_loop(seeds, self._vocabulary)
        tokens, lengths = padded([row.tokens for row in prompts], len(seeds), capacity)
        state = finish(self._models, sampler, stop, self._prefill(sampler, stop, tokens, lengths))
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
        chunk = batch_chunk(self._target, *tokens.shape)
        return prefill_program(self._models, sampler, stop, tokens, lengths, chunk)
