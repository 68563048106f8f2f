"""A training run: from prompts to a drafter, resuming wherever an earlier attempt stopped."""

import contextlib
import dataclasses
import json
import logging
import re
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from pallas_kernels import Backend
from specjax.drafters import sidecars
from specjax.drafters.checkpoint import draft_head
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.layers.placement import place_modules
from specjax.machine import device_name
from specjax.serving.compilation.store import keeping_programs
from specjax.serving.state import FlatModules
from specjax.sharding.hosts import broadcast, leads, once, spans_processes
from specjax.training import Progress, acceptance, verdict
from specjax.training.dataset.corpus import Corpus, split
from specjax.training.estimate import drafter_size
from specjax.training.fit import Hooks, Trainer
from specjax.training.job import TrainingJob
from specjax.training.modes import mode_usage
from specjax.training.outputs import export
from specjax.training.outputs.checkpoints import Checkpoints, Position
from specjax.training.outputs.curves import plot_curves
from specjax.training.outputs.folder import Record
from specjax.training.outputs.metrics import Metrics
from specjax.training.recipe import SAMPLING, check_recipe
from specjax.training.state import Initializer
from specjax.training.step import TrainState

logger = logging.getLogger(__name__)

_USAGE_STEPS = 20
_VERDICT_SHARE = 0.15  # of `minutes`, at most
_PLOT_SECONDS = 60  # between two plots, of which each takes about one


@keeping_programs()
def run_job(settings: dict[str, Any], progress: Progress, began: float) -> dict[str, Any]:
    """`began` is the moment, on the monotonic clock, from which `minutes` count."""
    with _explained():
        job = TrainingJob(check_recipe(settings))
        result, has_ended = broadcast((job.result(), job.has_ended()), job.mesh)
        missing = broadcast(_missing_files(job, result), job.mesh)
        if has_ended and not missing and result:
            logger.info("The run in %s is finished already.", job.folder.path)
            if result.get("nodes") != job.record.plan.nodes:
                with job.folder.claimed():
                    _measure_again(job, result)
        else:
            has_state = any(job.folder.path.glob("checkpoints/*/state"))
            if broadcast(has_ended and export.WEIGHTS not in missing and not has_state, job.mesh):
                raise SpecjaxError(
                    f"{job.folder.path} holds finished weights, but lacks {missing[0]} and the "
                    "checkpoint to write it from. Restore either, or name a new folder as out."
                )
            job.supply.report = lambda share: progress("Writing prompts", share, "")
            job.prepare()
            with job.folder.claimed(), job.using_store():
                job.check_unchanged()
                _Run(job, progress, began).complete()
        return json.loads((job.folder.path / sidecars.RECORD).read_bytes())


def dry_run(settings: dict[str, Any]) -> dict[str, Any]:
    """The plan, once its needs are logged. The target is not loaded and `out` is not touched."""
    with _explained():
        job = TrainingJob(check_recipe(settings))
        job.prepare()
    return job.record.plan.settings()


def show_example(settings: dict[str, Any], number: int) -> dict[str, Any]:
    """An example's tokens and loss mask, and its two parts as text, special tokens included."""
    with _explained():
        job = TrainingJob(check_recipe(settings), states_needs=False)
        row = job.example(number)
    tokens, cut = row.tokens.tolist(), row.prompt_length
    return {
        "tokens": tokens,
        "loss_mask": [int(index >= cut) for index in range(len(tokens))],
        "prompt": job.tokenizer.spell(tokens[:cut]),
        "answer": job.tokenizer.spell(tokens[cut:]),
    }


def _missing_files(job: TrainingJob, result: dict[str, Any] | None) -> list[str]:
    """The files of a finished run that the folder lacks."""
    names = [export.WEIGHTS, "config.json", sidecars.RECORD]
    size = job.record.plan.config.get("vocab_size", 0)
    names += [sidecars.VOCABULARY] * bool(result and result.get("draft_vocabulary", size) < size)
    return [name for name in names if not (job.folder.path / name).exists()]


def _measure_again(job: TrainingJob, result: dict[str, Any]) -> None:
    """Measure a finished drafter with another number of nodes. Only the figures change."""
    engine, plan = job.engine, job.record.plan
    found, _ = _acceptance(job, engine, job.record.examples or 0)
    logger.info("At %d nodes: %s", plan.nodes, found)
    settings = {**result.get("settings", {}), "nodes": plan.nodes}
    record = {**result, "nodes": plan.nodes, **found._asdict(), "settings": settings}
    once(lambda: export.write_record(job.folder.path, record), job.mesh)
    job.folder.write(dataclasses.replace(job.record, finished=True))


def _acceptance(
    job: TrainingJob, plain: Engine, examples: int
) -> tuple[acceptance.Acceptance, int]:
    """The saved drafter's acceptance, and the number of prompts, which are held out if possible."""
    plan = job.record.plan
    rows = (job.store.examples[index] for index in range(min(examples, plan.held_out)))
    prompts = split(job.store, plan)[1] or [
        row.tokens[: row.prompt_length].tolist() for row in rows
    ]
    prompts = prompts[: plan.measured_prompts]
    depth = plan.drafter(plain.target.config).depth
    found = acceptance.measure(plain, job.folder.path, prompts, job.options, plan.nodes, depth)
    return found, len(prompts)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SpecjaxError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}. Make room or "
            "mend the path. What was saved is intact, and the same command resumes."
        ) from None
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).partition("\n")[0]
        if jax.process_count() > 1 and re.search("gloo|nccl", cause, re.IGNORECASE):
            raise SpecjaxError(
                f"The processes have lost each other ({cause}). What was saved is intact, and the "
                "same command resumes, on this mesh or another."
            ) from None
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SpecjaxError(
            f"The device ran out of memory ({cause}). Resume with remat or a lower answer_batch, "
            "or begin in a new folder with fewer anchors or a lower batch."
        ) from None


class _Run:
    def __init__(self, job: TrainingJob, progress: Progress, began: float) -> None:
        self.job, self.progress, self.out = job, progress, job.folder.path
        self.mesh = job.mesh
        self.origin = began - job.record.seconds
        self.plotted, self.had_ended = time.monotonic(), False
        self.outcome: dict[str, Any] = {}  # what only the last record has
        self.engine: Engine = job.engine
        self.record: Record = job.record
        self.plan, self.target = self.record.plan, self.engine.target
        self.setup = self.plan.setup(self.target.config)
        job.folder.write(self.record)
        began_writing, store = time.monotonic(), job.store
        self.writing_seconds = time.monotonic() - began_writing
        self.corpus = Corpus(store, self.target, self.plan, job.options)
        most, self.held_out = split(job.store, self.plan)
        self.examples = self._answer(most)
        self.batches = self.corpus.batches(self.examples)

    def complete(self) -> None:
        plan, batches = self.plan, self.batches
        logger.info(
            "Training on %d of the %d examples, with %d answer tokens. "
            "The budget and --examples limit how many.",
            *(self.examples, len(self.job.store.examples), batches.answer_tokens),
        )
        if batches.too_short:
            logger.warning("%d answers are skipped for having only one token.", batches.too_short)
        if not self.held_out:
            logger.warning("With under ten examples, acceptance is measured on training prompts.")
        elif len(self.held_out) < (self.job.recipe.held_out or 0):
            logger.warning("Only %d prompts are held out: a tenth of the data.", len(self.held_out))
        if self.mesh and plan.sequences % plan.at_once(self.mesh.size):
            logger.warning(
                "A step's %d sequences leave some of the %d devices idle at times. In a new run, "
                "make accumulate a multiple of that.",
                *(plan.sequences, self.mesh.size),
            )
        with contextlib.ExitStack() as stack:
            checkpoints = stack.enter_context(
                contextlib.closing(Checkpoints(self.out / "checkpoints"))
            )
            initializer = Initializer(plan, self.target, self.job.init, self.corpus, self.examples)
            if checkpoints.exist():
                state, position = checkpoints.restore(initializer.shapes(), self.mesh)
                logger.info("Resuming from step %d", position.step)
                position.seconds += self._clock() - self.record.seconds
            else:
                state, position = initializer.state(), Position()
                position.seconds = self._clock()
            self.had_ended = broadcast(self.job.has_ended() and position.progress >= 1, self.mesh)
            if position.progress < 1:
                self._reopen()
            once(lambda: self._open_metrics(stack, position.step), self.mesh)
            if self.job.init and position.step == 0:  # What training has to beat.
                self._measure(state, position)
                position.seconds = self._clock()
            backend = Backend(plan.precision, "xla")
            head = draft_head(self.target, np.asarray(state.vocabulary), backend)
            frozen = FlatModules.of((self.target, place_modules(head, self.mesh)))
            anchors = plan.proposer_anchors
            first = self.corpus.batches(self.examples, anchors) if anchors else None
            trainer = Trainer(plan, self.setup, frozen, batches, self.mesh, first)
            recipe, reserve = self.job.recipe, min(2 * (plan.minutes or 0), 60)
            hooks = Hooks(
                self._log,
                self._measure,
                checkpoints.save,
                reserve,
                recipe.eval_every,
                recipe.save_every,
                self._verdict_seconds(),
            )
            self._finish(trainer.fit(state, position, hooks), position, initializer)
        if position.skipped:
            logger.warning("%d passes were skipped for not being finite.", position.skipped)
        if plan.minutes and position.step < 50:
            logger.warning("There was time for only %d steps. Raise minutes.", position.step)
        self.record.finished = True
        self.job.folder.write(self.record)

    def _finish(self, state: TrainState, position: Position, initializer: Initializer) -> None:
        found, prompts = self._export(state, position)
        first = broadcast(leads(self.mesh) and self._first_acceptance(), self.mesh)
        if self.job.init and found.tokens_per_round < first:
            logger.warning(
                "init gave %.2f tokens per round on these prompts, and the new drafter gives %.2f. "
                "Keep init, or try a lower learning_rate or more data.",
                *(first, found.tokens_per_round),
            )
            if self.plan.keeps_start and not self.had_ended:
                logger.warning("The folder gets the weights that the run started from.")
                self.outcome["kept_start"] = True
                found, prompts = self._export(initializer.state(), position)
        if self.job.recipe.verdict is not False:
            try:
                self._judge()
            except (SpecjaxError, jax.errors.JaxRuntimeError) as error:
                if spans_processes(self.mesh):  # The others may be waiting for this one.
                    raise
                logger.warning("The drafter is finished, but could not be timed. %s", error)
        once(lambda: self._report(state, position, found, prompts), self.mesh)

    def _judge(self) -> None:
        self.progress("Timing", 0, "against auto and plain decoding")
        recipe = self.job.recipe.given()
        options = {name: recipe[name] for name in SAMPLING if name in recipe}
        options["ignore_settings"] = self.job.options.ignore_settings
        given = self.engine, self.out, self.held_out, self.plan.max_new_tokens
        speeds = broadcast(verdict.measure(*given, **options), self.mesh)
        name = self.out.absolute().name
        self.outcome |= {"speeds": speeds, "verdict": verdict.sentence(speeds, name)}

    def _first_acceptance(self) -> float:
        return next(iter(self.metrics.recent("tokens_per_round", 2**20)), 0.0)

    def _verdict_seconds(self) -> float:
        prompts = len(self.held_out)
        if self.job.recipe.verdict is False or prompts < verdict.FEWEST_PROMPTS:
            return 0.0
        most = _VERDICT_SHARE * 60 * (self.plan.minutes or 0)
        return min(verdict.expected_seconds(self.target.config, prompts), most)

    def _reopen(self) -> None:
        """A run that has lost its weights trains again, and until then is not finished."""
        result = broadcast(self.job.result(), self.mesh)
        if result and result.get("finished"):
            once(lambda: export.write_record(self.out, result | {"finished": False}), self.mesh)
        if self.record.finished:
            self.record.finished = False
            self.job.folder.write(self.record)

    def _open_metrics(self, stack: contextlib.ExitStack, step: int) -> None:
        self.metrics = stack.enter_context(contextlib.closing(Metrics(self.out, step)))

    def _clock(self) -> float:
        return time.monotonic() - self.origin

    def _answer(self, most: int) -> int:
        """Settle the number of examples. A resumed run makes again what its store has lost."""
        record, seconds = self.record, None
        is_open = record.examples is None
        if is_open and self.plan.minutes:
            seconds = self.plan.answer_share * 60 * self.plan.minutes
            seconds -= min(self.writing_seconds, seconds / 2)

        def report(share: float) -> None:
            self.progress("Answering", share, f"{self.corpus.ready()} examples")
            if is_open:
                self.job.folder.write(dataclasses.replace(record, seconds=self._clock()))

        record.examples = self.corpus.fill(record.examples or most, seconds, report)
        if is_open:
            self.job.folder.write(dataclasses.replace(record, seconds=self._clock()))
        return record.examples

    def _log(self, position: Position, figures: dict[str, Any]) -> None:
        line = {"step": position.step, "seconds": round(position.seconds, 2), **figures}
        once(lambda: self.metrics.write(line), self.mesh)
        self.progress(
            "Training", position.progress, f"step {position.step}, loss {figures['loss']:.3f}"
        )

    def _measure(self, state: TrainState, position: Position) -> None:
        found, prompts = self._export(state, position)
        once(lambda: self._report(state, position, found, prompts), self.mesh)

    def _export(self, state: TrainState, position: Position) -> tuple[acceptance.Acceptance, int]:
        given = self.plan.config, state, self.target.config.vocab_size, self.mesh
        export.write_drafter(self.out, *given, only_missing=self.had_ended)
        found, prompts = _acceptance(self.job, self.engine, self.examples)
        logger.info("Step %d: %s", position.step, found)
        return found, prompts

    def _report(
        self, state: TrainState, position: Position, found: acceptance.Acceptance, prompts: int
    ) -> None:
        job, plan, config = self.job, self.plan, self.target.config
        usage = mode_usage(self.metrics.recent("mode_wins", _USAGE_STEPS))
        self.metrics.write({"step": position.step, **found._asdict(), **usage})
        record = {
            "kind": self.setup.config.kind,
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
            "device": f"{self.mesh.size} x {device_name()}" if self.mesh else device_name(),
            "finished": position.progress >= 1,
            "nodes": plan.nodes,
            "prompts": prompts,
            "held_out": bool(self.held_out),
            **found._asdict(),
            **usage,
            **self.outcome,
            "settings": plan.settings(),
        }
        export.write_record(self.out, record)
        if position.progress >= 1 or time.monotonic() - self.plotted > _PLOT_SECONDS:
            title = f"Measured on {prompts} {'held-out' if self.held_out else 'training'}"
            title += f" prompts, at {plan.nodes} nodes"
            plot_curves(self.metrics.path, self.out / "curves.png", title)
            self.plotted = time.monotonic()
