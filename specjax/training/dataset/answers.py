"""The frozen target's part in training: it writes answers and yields features.

Both go through the decoding loop, so training sees the very numbers that a drafter will.
"""

import dataclasses
import functools
from collections.abc import Generator, Iterable, Sequence

import numpy as np
from jaxtyping import Array, UInt

from specjax.core.sampling import Sampler, Stop
from specjax.layers.placement import place_rows
from specjax.serving.options import Options
from specjax.serving.programs import padded, prefill_program
from specjax.serving.recorder import Recorder, batch_chunk, record, recording_scheduler
from specjax.serving.request import Request
from specjax.serving.state import FlatModules
from specjax.sharding.mesh import replica_count
from specjax.targets import Decoder
from specjax.training.dataset.store import TokenRow


class Rollout:
    """A row's last token is never fed to the target, and its features are zero."""

    def __init__(self, target: Decoder, taps: tuple[int, ...]) -> None:
        self.recorder = Recorder(taps, target.config.hidden_size, target.precision.dtype)
        self._models = FlatModules.of((target, self.recorder))
        self._vocabulary = target.config.vocab_size
        self._target = target
        self._scheduler = functools.cache(
            functools.partial(recording_scheduler, target, self.recorder)
        )

    def answer(
        self, prompts: Iterable[tuple[int, TokenRow]], options: Options, batch: int, capacity: int
    ) -> Generator[tuple[TokenRow, UInt[np.ndarray, "_ width"]], None, None]:
        """Each prompt comes with a seed, and its row equals `generate` with that seed.

        A prompt is read only when one of the `batch` slots is free for it.
        """
        jobs = (
            Request(row.tokens.tolist(), dataclasses.replace(options, seed=seed))
            for seed, row in prompts
        )
        for job, tokens, features in record(self._scheduler(capacity), jobs, batch):
            yield TokenRow(tokens, len(job.prompt)), features

    def features(
        self, rows: Sequence[TokenRow], batch: int, capacity: int
    ) -> UInt[Array, "batch capacity width"]:
        tokens, lengths = padded([row.tokens[:-1] for row in rows], batch, capacity)
        sampler, stop = Sampler.create([0] * batch), Stop.create(self._vocabulary, 1, batch=batch)
        mesh = self._target.precision.mesh
        chunk = batch_chunk(self._target, batch // replica_count(mesh), capacity)
        inputs = place_rows((sampler, stop, tokens, lengths), mesh)
        return prefill_program(self._models, *inputs, chunk).draft
