"""The fit loop: steps, the schedule, and when to measure and to save."""

import contextlib
import dataclasses
import itertools
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from specjax.errors import SpecjaxError
from specjax.serving.state import FlatModules
from specjax.sharding.hosts import broadcast, gathered
from specjax.training import parallel
from specjax.training.dataset.batches import Batches, Pass, Tally
from specjax.training.outputs.checkpoints import Position
from specjax.training.plan import Plan
from specjax.training.schedule import Phase, phase_at
from specjax.training.step import Setup, TrainState

logger = logging.getLogger(__name__)

_MEASUREMENTS = 5
_MEASURING_SHARE = 0.08  # of the time so far, above which a measurement is left out
_SAVE_SECONDS, _SAVING_SHARE = 60.0, 0.02
_MOST_EMPTY_STEPS = 20


class Hooks(NamedTuple):
    """What the loop calls. `measure_seconds` is the time that it leaves for the last `measure`."""

    log: Callable[[Position, dict[str, Any]], None]
    measure: Callable[[TrainState, Position], None]
    save: Callable[[TrainState, Position], None]
    measure_seconds: float
    eval_every: int | None
    save_every: int | None
    closing_seconds: float = 0.0  # that it leaves for what follows


@dataclasses.dataclass
class Trainer:
    """`frozen` is the target and the draft head."""

    plan: Plan
    setup: Setup
    frozen: FlatModules
    batches: Batches
    mesh: Mesh | None = None
    first_batches: Batches | None = None  # for the first of two stages, if they differ
    _ahead: dict[tuple[Batches, int], tuple[Iterator[Pass], Tally]] = dataclasses.field(
        default_factory=dict, init=False
    )

    @property
    def steps(self) -> int | None:
        """None when the clock decides."""
        plan = self.plan
        if plan.epochs:
            return math.ceil(plan.epochs * self.batches.rows / plan.sequences)
        return plan.steps

    def step(
        self, state: TrainState, number: int, phase: Phase
    ) -> tuple[TrainState, dict[str, Any]]:
        """Step `number`, counted from 0, and its figures. The old state is used up."""
        begin, add, update = parallel.programs(self.mesh)
        drafter, sums = begin(self.setup, self.frozen, state.parameters, state.scales)
        batches = self.batches if phase.objective.has_modes else self.first_batches or self.batches
        passes, tally = self._ahead.pop((batches, number), None) or self._take(batches, number)
        for given in passes:
            jax.block_until_ready(sums.skipped)  # One pass is made ready ahead, and no more.
            sums = add(phase.objective, self.frozen, drafter, sums, given)
        state, norm = update(self.setup, self.frozen, state, sums, np.array(phase.rates, "f4"))
        # The devices are still busy, and would otherwise wait for the next step's first pass.
        self._ahead = {(batches, number + 1): self._take(batches, number + 1)}
        loss, skipped = parallel.totals((sums.loss, sums.skipped), self.mesh)
        accuracy = loss.hits / np.maximum(loss.labels, 1)
        return state, {
            "loss": float(loss.total / loss.weight) if loss.weight else math.nan,
            "accuracy_by_position": [round(float(share), 4) for share in accuracy],
            "learning_rate": phase.rates[phase.objective.selects] * self.plan.learning_rate,
            "gradient_norm": float(norm),
            "anchors": tally.anchors,
            "context_tokens": tally.tokens,
            "mean_anchor_position": round(tally.positions / tally.anchors, 1),
            "skipped": int(skipped),
            **({"mode_wins": loss.wins.tolist()} if len(loss.wins) > 1 else {}),
        }

    def fit(self, state: TrainState, position: Position, hooks: Hooks) -> TrainState:
        """Train until `position`, which is updated, is at the end. Ctrl-C saves first.

        Of several processes, the first one's clock decides, and a signal to any stops them all.
        """
        origin = time.monotonic() - position.seconds
        reserve, measuring, saving, saved = hooks.measure_seconds, 0.0, 0.0, time.monotonic()
        durations, empty = [0.0], 0
        with _deferred_interrupt() as interrupted:
            while position.progress < 1:
                began, before = time.monotonic(), position.progress
                later = reserve + saving + hooks.closing_seconds
                progress = self._advance(position, min(durations), later)
                position.progress = broadcast(progress, self.mesh)
                phase = phase_at((before + position.progress) / 2, self.plan, self.setup.objective)
                state, figures = self.step(state, position.step, phase)
                # The shortest of three recent steps, since a step may have had to compile.
                # By the clock, the first three thus make no progress and only warm the optimiser.
                durations = [*durations[-2:], time.monotonic() - began]
                position.step, position.seconds = position.step + 1, time.monotonic() - origin
                position.skipped += figures["skipped"]
                position.anchors += figures["anchors"]
                tokens = figures["anchors"] * (self.plan.unroll or self.setup.config.block_size)
                hooks.log(position, figures | {"tokens_per_second": round(tokens / durations[-1])})
                empty = 0 if math.isfinite(figures["gradient_norm"]) else empty + 1
                if empty == _MOST_EMPTY_STEPS or (
                    empty == position.step and position.progress >= 1
                ):
                    raise SpecjaxError(
                        f"The last {empty} steps had no finite loss. Train in a new folder with a "
                        "lower learning_rate, or with float32 as dtype and precision."
                    )
                if position.progress >= 1 or any(gathered(interrupted.is_set(), self.mesh)):
                    break

                if hooks.eval_every:
                    due = position.step % hooks.eval_every == 0
                else:
                    marks = (int(_MEASUREMENTS * x) for x in (before, position.progress))
                    due = len(set(marks)) > 1 and measuring <= _MEASURING_SHARE * position.seconds
                if broadcast(due, self.mesh):
                    took = _timed(hooks.measure, state, position)
                    reserve, measuring = min(took, reserve) if measuring else took, measuring + took
                if hooks.save_every:
                    due = position.step % hooks.save_every == 0
                else:
                    due = time.monotonic() - saved > max(_SAVE_SECONDS, saving / _SAVING_SHARE)
                position.seconds = time.monotonic() - origin
                if broadcast(due, self.mesh) and not empty:
                    saving, saved = _timed(hooks.save, state, position), time.monotonic()
            hooks.save(state, position)
        if any(gathered(interrupted.is_set(), self.mesh)):
            logger.info("Saved at step %d. The same command resumes.", position.step)
            raise KeyboardInterrupt
        return state

    def _take(self, batches: Batches, number: int) -> tuple[Iterator[Pass], Tally]:
        """Step `number`'s passes, on their devices. The first is made at once."""
        visits = range(number * self.plan.sequences, (number + 1) * self.plan.sequences)
        passes, tally = batches.take(visits, self.plan.at_once(self.mesh.size if self.mesh else 1))
        dealt = (parallel.deal(given, self.mesh) for given in passes)
        return itertools.chain([next(dealt)], dealt), tally

    def _advance(self, position: Position, duration: float, reserve: float) -> float:
        """The progress after the next step. The clock spreads the rest over the time left."""
        if self.steps:
            return (position.step + 1) / self.steps
        left = 60 * (self.plan.minutes or 0) - position.seconds - reserve
        if left <= 1.5 * duration:
            return 1.0
        return position.progress + (1 - position.progress) * duration / left


def _timed(action: Callable[[TrainState, Position], None], *arguments: Any) -> float:
    began = time.monotonic()
    action(*arguments)
    return time.monotonic() - began


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C or a polite kill only sets the event. A second one acts as it would have."""
    event, previous = threading.Event(), {}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def handle(number: int, frame: Any) -> None:
        event.set()
        restore()

    if threading.current_thread() is threading.main_thread():
        previous = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield event
    finally:
        restore()
