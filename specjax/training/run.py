"""`train`: from prompts to a drafter, resuming wherever an earlier attempt stopped."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from specjax import sidecars
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.loading import dflash_shapes, draft_head
from specjax.machine import device_name
from specjax.recipe import check_recipe
from specjax.runner import Flat
from specjax.training import acceptance, export
from specjax.training.checkpoints import Checkpoints, Position
from specjax.training.corpus import Corpus, split
from specjax.training.estimate import drafter_size
from specjax.training.fit import Hooks, Trainer
from specjax.training.folder import Record
from specjax.training.initial import Start, fresh_start, scale_shapes
from specjax.training.job import Job
from specjax.training.metrics import Metrics
from specjax.training.plan import ANSWER_SHARE
from specjax.training.step import TrainState
from specjax.weights import Precision

logger = logging.getLogger(__name__)

Progress = Callable[[str, float, str], None]
"""Told the stage, the share of it that is done, and a few words on how it goes."""


def train(*, progress: Progress | None = None, **settings: Any) -> dict[str, Any]:
    """Train a drafter. The settings are the flags of `specjax train`, under their Python names.

    Returns what `training.json` in the folder `out` records, with `tokens_per_round` among it.
    """
    return run_job(settings, progress or (lambda *_: None), time.monotonic())


def run_job(settings: dict[str, Any], progress: Progress, began: float) -> dict[str, Any]:
    """`began` is the moment, on the monotonic clock, from which `minutes` count."""
    with _file_errors():
        job = Job(check_recipe(settings))
        if not job.record.finished:
            job.prepare()
            with job.folder.claimed():
                job.check_unchanged()
                _Run(job, progress, began).complete()
        else:
            logger.info("The run in %s is finished already.", job.folder.path)
        return json.loads((job.folder.path / sidecars.RECORD).read_bytes())


def dry_run(settings: dict[str, Any]) -> dict[str, Any]:
    """The plan, once its needs have been logged. No weight is read and `out` is not touched."""
    with _file_errors():
        job = Job(check_recipe(settings))
        job.prepare()
    return {k: v for k, v in dataclasses.asdict(job.record.plan).items() if k != "config"}


def show_example(settings: dict[str, Any], number: int) -> dict[str, Any]:
    """An example's tokens and loss mask, and its two parts as text, special tokens included."""
    with _file_errors():
        job = Job(check_recipe(settings))
        row = job.example(number)
    tokens, cut = row.tokens.tolist(), row.prompt_length
    return {
        "tokens": tokens,
        "loss_mask": [int(index >= cut) for index in range(len(tokens))],
        "prompt": job.tokenizer.spell(tokens[:cut]),
        "answer": job.tokenizer.spell(tokens[cut:]),
    }


@contextlib.contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecjaxError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. Make room or "
            "mend the path. What was saved is intact, and the same command resumes."
        ) from None


class _Run:
    def __init__(self, job: Job, progress: Progress, began: float) -> None:
        self.job, self.progress, self.out = job, progress, job.folder.path
        self.origin = began - job.record.seconds
        self.engine: Engine = job.load()
        self.record: Record = job.record
        self.plan, self.target = self.record.plan, self.engine.target
        self.setup = self.plan.setup(self.target.config)
        job.folder.write(self.record)
        self.corpus = Corpus(job.store, self.target, self.plan, job.options)
        most, self.held_out = split(job.store, self.plan)
        self.examples = self._answer(most)
        self.batches = self.corpus.batches(self.examples)

    def complete(self) -> None:
        plan, batches = self.plan, self.batches
        logger.info("Training on %d answers of %d tokens", self.examples, batches.answer_tokens)
        if batches.too_short:
            logger.warning("%d answers are skipped for having only one token.", batches.too_short)
        if not self.held_out:
            logger.warning("With under ten examples, acceptance is measured on training prompts.")
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(
                contextlib.closing(Checkpoints(self.out / "checkpoints"))
            )
            if checkpoints.exist():
                state, position = checkpoints.restore(self._shapes())
                logger.info("Resuming from step %d", position.step)
                position.seconds += self._clock() - self.record.seconds
            else:
                state, position = self._state(*self._start()), Position()
                position.seconds = self._clock()
            self.metrics = stack.enter_context(contextlib.closing(Metrics(self.out, position.step)))
            precision = Precision(plan.precision, "xla")
            head = draft_head(self.target, np.asarray(state.vocabulary), precision)
            trainer = Trainer(plan, self.setup, Flat.of((self.target, head)), batches)
            recipe, reserve = self.job.recipe, min(2 * (plan.minutes or 0), 60)
            hooks = Hooks(
                self._log,
                self._measure,
                checkpoints.save,
                reserve,
                recipe.eval_every,
                recipe.save_every,
            )
            self._measure(trainer.fit(state, position, hooks), position)
        if position.skipped:
            logger.warning("%d passes were skipped for not being finite.", position.skipped)
        if plan.minutes and position.step < 50:
            logger.warning("There was time for only %d steps. Raise minutes.", position.step)
        self.record.finished = True
        self.job.folder.write(self.record)

    def _clock(self) -> float:
        return time.monotonic() - self.origin

    def _answer(self, most: int) -> int:
        """Settle the number of examples. A resumed run makes again what its store has lost."""
        record, seconds = self.record, None
        is_open = record.examples is None
        if is_open and self.plan.minutes:
            seconds = ANSWER_SHARE * 60 * self.plan.minutes

        def report(share: float) -> None:
            self.progress("Answering", share, f"{self.corpus.ready()} examples")
            if is_open:
                self.job.folder.write(dataclasses.replace(record, seconds=self._clock()))

        record.examples = self.corpus.fill(record.examples or most, seconds, report)
        if is_open:
            self.job.folder.write(dataclasses.replace(record, seconds=self._clock()))
        return record.examples

    def _vocabulary(self) -> np.ndarray:
        count, init = self.plan.draft_vocabulary, self.job.init
        if count is None and init and init.vocabulary is not None:
            return init.vocabulary
        if not count:
            return np.arange(self.target.config.vocab_size, dtype=np.int32)
        tokens, share = self.corpus.commonest_tokens(self.examples, count)
        logger.info(
            "The %d tokens of the draft vocabulary make %.1f%% of the answers", count, 100 * share
        )
        return tokens

    def _start(self) -> tuple[Start, np.ndarray]:
        vocabulary, init, config = self._vocabulary(), self.job.init, self.setup.config
        if init:
            tensors = {
                name: tensor.read().astype(np.float32) for name, tensor in init.tensors.items()
            }
            return Start(tensors, {}), vocabulary
        taps, shapes = self.corpus.sample_taps(self.examples), dflash_shapes(config)
        return fresh_start(
            config, shapes, self.target, vocabulary, taps, self.plan.seed
        ), vocabulary

    def _shapes(self) -> TrainState:
        def like(shapes: dict[str, Any]) -> dict[str, Any]:
            return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}

        shapes, init = dflash_shapes(self.setup.config), self.job.init
        start = Start(like(shapes), {} if init else like(scale_shapes(shapes)))
        return jax.eval_shape(self._state, start, self._vocabulary())

    def _state(self, start: Start, vocabulary: np.ndarray) -> TrainState:
        parameters, scales, tokens = jax.device_put((*start, vocabulary))
        return TrainState(parameters, scales, self.setup.optimizer.build().init(parameters), tokens)

    def _log(self, position: Position, figures: dict[str, Any]) -> None:
        self.metrics.write(
            {"step": position.step, "seconds": round(position.seconds, 2), **figures}
        )
        self.progress(
            "Training", position.progress, f"step {position.step}, loss {figures['loss']:.3f}"
        )

    def _measure(self, state: TrainState, position: Position) -> None:
        job, plan, config = self.job, self.plan, self.target.config
        export.write_drafter(self.out, plan.config, state, config.vocab_size)
        rows = (job.store.examples[index] for index in range(min(self.examples, plan.held_out)))
        prompts = self.held_out or [row.tokens[: row.prompt_length].tolist() for row in rows]
        depth = self.setup.config.block_size - 1
        found = acceptance.measure(self.engine, self.out, prompts, job.options, plan.nodes, depth)
        logger.info("Step %d: %s", position.step, found)
        self.metrics.write({"step": position.step, **found._asdict()})
        record = {
            "kind": "dflash",
            **job.description(),
            "target_fingerprint": self.target.fingerprint(),
            "examples": self.examples,
            "answer_tokens": self.batches.answer_tokens,
            "parameters": drafter_size(plan, config),
            "draft_vocabulary": len(state.vocabulary),
            "steps": position.step,
            "anchors": position.anchors,
            "skipped_passes": position.skipped,
            "seconds": round(position.seconds),
            "device": device_name(),
            "finished": position.progress >= 1,
            "nodes": plan.nodes,
            "prompts": len(prompts),
            "held_out": bool(self.held_out),
            **found._asdict(),
            "settings": {k: v for k, v in dataclasses.asdict(plan).items() if k != "config"},
        }
        export.write_record(self.out, record)
