"""The target's answers and features, which do not depend on the drafter and so are made once."""

import dataclasses
import os
import zipfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped, UInt

from specjax.core.sampling import Sampler
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation import provenance, store
from specjax.serving.recorder import Recorder, recording_scheduler
from specjax.serving.recorder import record as record_features
from specjax.serving.request import Request
from specjax.settings import is_whole

_BATCH = 16
_SMALLEST_CAPACITY = 512


class Recording(NamedTuple):
    """Texts, each a prompt and then its answer, end to end.

    `features` has the bits of each token's taps and then of its last hidden state, or no columns
    if there are no taps. `np.savez(path, **recording._asdict())` saves it, and `load` reads that.
    """

    tokens: Int[np.ndarray, " total"]
    features: UInt[np.ndarray, "total width"]
    lengths: Int[np.ndarray, " texts"]
    prompt_lengths: Int[np.ndarray, " texts"]
    samplers: Shaped[np.ndarray, " texts"]  # records with the fields of `Sampler`
    taps: Int[np.ndarray, " taps"]
    target: Shaped[np.ndarray, ""]  # its `identity`

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Recording":
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return Recording(*(arrays[name] for name in Recording._fields))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise SpecjaxError(
                f"{path} is not a recording ({error}). Delete it and record again."
            ) from None

    def span(self, index: int) -> slice:
        """Where a text lies in `tokens` and `features`."""
        start = int(self.lengths[:index].sum())
        return slice(start, start + int(self.lengths[index]))

    def prompt(self, index: int) -> list[int]:
        return self.tokens[self.span(index)][: self.prompt_lengths[index]].tolist()

    def answer(self, index: int) -> list[int]:
        return self.tokens[self.span(index)][self.prompt_lengths[index] :].tolist()

    def sampler(self, index: int) -> Sampler:
        row = self.samplers[index : index + 1]
        stored = {name: jax.device_put(np.array(row[name])) for name in row.dtype.names or ()}
        return Sampler.create()._replace(**stored)


def record(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    taps: Sequence[int],
    seed: int,
    *,
    answers: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> Recording:
    """Have the target answer prompt `i` with `seed + i`, as `generate_many` does, in batches.

    `answers` that these options are known to give spare the decoding, and may end at a stop string.
    """
    target, layers = engine.target, len(engine.target.layers)
    resolved = engine.resolve({**options, "seed": seed})
    if not len(prompts) or (answers is not None and len(answers) != len(prompts)):
        raise SpecjaxError("Give at least one prompt to record, and an answer to each or to none.")
    if not all(is_whole(tap, 0, layers - 1) for tap in taps):
        raise SpecjaxError(f"taps must be layers from 0 to {layers - 1}, not {list(taps)}.")
    if resolved.stop and answers is None:
        raise SpecjaxError("A recording cannot end at a stop string. Use eos_token_id, or stop=[].")
    if resolved.has_grammar:
        raise SpecjaxError("A recording cannot follow a grammar. Leave json_schema and regex out.")
    prompts = [engine.encode(prompt, **options) for prompt in prompts]
    is_given = answers is not None
    if answers is None:
        texts, new = prompts, resolved.max_new_tokens
    else:  # They are fed like prompts, and the token that follows is left out.
        texts = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
        new = 1
    jobs = [
        Request(text, dataclasses.replace(resolved, seed=seed + i, max_new_tokens=new, stop=()))
        for i, text in enumerate(texts)
    ]

    taps = tuple(sorted({int(tap) for tap in taps}))
    recorder = Recorder(taps, target.config.hidden_size, feature_type(engine))
    capacity = min(capacity_for(max(job.max_length for job in jobs)), engine.max_length + is_given)
    scheduler = recording_scheduler(target, recorder, capacity)
    batch, kept = (1, slice(-1)) if is_given else (min(len(jobs), _BATCH), slice(None))
    _, tokens, features = zip(*record_features(scheduler, jobs, batch), strict=True)
    tokens, features = ([array[kept] for array in arrays] for arrays in (tokens, features))

    sampler, _ = resolved.for_loop(range(seed, seed + len(texts)), engine.vocab_size)
    columns = {name: np.asarray(column) for name, column in sampler._asdict().items()}
    samplers = np.zeros(len(texts), [(k, v.dtype, v.shape[1:]) for k, v in columns.items()])
    for name, column in columns.items():
        samplers[name] = column
    return Recording(
        tokens=np.concatenate(tokens),
        features=np.concatenate(features),
        lengths=np.array([len(text) for text in tokens], np.int32),
        prompt_lengths=np.array([len(prompt) for prompt in prompts], np.int32),
        samplers=samplers,
        taps=np.array(taps, np.int32),
        target=np.array(identity(engine)),
    )


def identity(engine: Engine) -> str:
    """What a recording depends on, besides its prompts and options: all of the weights."""
    return f"{store.digest(provenance.of_module(engine.target))} {engine.dtype}"


def feature_type(engine: Engine) -> str:
    """The type of the residual stream, which may be wider than the weights'."""
    token = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    return jax.eval_shape(lambda tokens: engine.target.embed(tokens), token).dtype.name


def capacity_for(tokens: int) -> int:
    return max(_SMALLEST_CAPACITY, 1 << (tokens - 1).bit_length())
