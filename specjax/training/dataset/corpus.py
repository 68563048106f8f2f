"""A run's view of the store: it has the target answer prompts, and supplies rows and features."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import filelock
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.errors import SpecjaxError
from specjax.serving.options import Options
from specjax.sharding.hosts import broadcast, fail_together, leads, once
from specjax.sharding.mesh import to_host
from specjax.targets import Decoder
from specjax.training.dataset.answers import Rollout
from specjax.training.dataset.batches import Batches, Layout, Placed, bucket
from specjax.training.dataset.prefills import prefill_depth, prefilled
from specjax.training.dataset.store import FeatureFile, Store, TokenRow, TokenTable
from specjax.training.initial import SAMPLE, Steps
from specjax.training.parallel import own_rows
from specjax.training.plan import Plan

logger = logging.getLogger(__name__)

_COUNTED_ROWS = 50_000
_STEPS, _STEP_ROWS = 2**15, 1024
_PRIOR_COUNT, _COMMON_IDS = 2.5, 4096


def split(store: Store, plan: Plan) -> tuple[int, list[list[int]]]:
    """How many of the first examples may be trained on, and the held-out prompts: the last ones.

    At most a tenth is held out, so fewer than ten examples leave none. Where the target can write
    more, it is a third.
    """
    total = len(store.examples)
    count = min(plan.held_out, total // (3 if plan.least_examples else 10))
    rows = (store.examples[index] for index in range(total - 1, total - 1 - count, -1))
    prompts = [row.tokens[: row.prompt_length].tolist() for row in rows]
    return min(total - count, plan.examples or total), prompts


class Corpus:
    """On a mesh of several processes, all compute, the first writes the store, and all read it."""

    def __init__(self, store: Store, target: Decoder, plan: Plan, options: Options) -> None:
        self._store, self._target, self._plan, self._options = store, target, plan, options
        self._mesh, taps = target.precision.mesh, plan.drafter(target.config).taps
        self._rollout = Rollout(target, taps)
        # Features come for nothing while answering. But a resumed run may have to make them by
        # prefill, so they are taken only where the two agree to the bit.
        records = plan.feature_cache and target.is_shape_invariant
        self._answerer = self._rollout if records else Rollout(target, ())
        recorder = self._rollout.recorder
        self._cache = store.features(taps, recorder.width, recorder.word)
        longest = int(store.examples.entries()["prompt_length"].max()) + plan.max_new_tokens
        self._capacity = bucket(longest, longest)

    def ready(self) -> int:
        """The examples that have all that training reads."""
        return broadcast(
            len(self._cache if self._plan.feature_cache else self._store.answers), self._mesh
        )

    def fill(self, wanted: int, seconds: float | None, report: Callable[[float], None]) -> int:
        """Make `wanted` examples ready, or as many as take `seconds`, and return their number.

        Those that were ready before count as if they had been made at this run's pace.
        """
        began, first, pace, waited = time.monotonic(), self.ready(), 0.0, False
        batch = self._plan.answer_batch

        def spent() -> float:
            return time.monotonic() - began + first * pace

        def is_late() -> bool:
            """The answers that are under way take about half a batch's time to finish."""
            return bool(seconds and broadcast(spent() + pace * batch / 2 > seconds, self._mesh))

        def announce() -> None:
            report(min(max(self.ready() / wanted, spent() / seconds if seconds else 0), 1))

        while self.ready() < wanted:
            with self._turn() as is_ours:
                if is_ours:
                    now, ready = time.monotonic(), self.ready()
                    for _ in self._extend(ready, wanted, is_late):
                        took = (time.monotonic() - now) / max(self.ready() - ready, batch)
                        pace = min(pace or took, took)  # The first batch has to compile.
                        announce()
            if not is_ours:
                if not waited:
                    logger.info("Another run is writing these answers, and this one shares them")
                waited = True
                announce()
            if self.ready() and is_late():
                break
        return min(self.ready(), wanted)

    def answer_one(self, number: int) -> TokenRow:
        """What `fill` would store for this example."""
        prompts = [(number, self._store.examples[number])]
        return next(self._answerer.answer(prompts, self._options, 1, self._capacity))[0]

    def batches(self, rows: int, anchors: int | None = None) -> Batches:
        plan, source = self._plan, functools.partial(self._features, dealt=True)
        return Batches(self._store.answers, rows, anchors or plan.anchors, plan.seed, source)

    def commonest_tokens(self, rows: int, count: int) -> tuple[Int[np.ndarray, " count"], float]:
        """In rising order, and their share of the answers.

        Tokenizers number common tokens first, so a low id counts for more than a chance occurrence.
        """
        answers, prompts = self._counts(rows)
        prior = _PRIOR_COUNT * _COMMON_IDS / np.maximum(np.arange(len(answers)), _COMMON_IDS)
        tokens = np.sort(np.lexsort((-prompts, -answers - prior))[:count]).astype(np.int32)
        return tokens, answers[tokens].sum() / answers.sum()

    def recurring_tokens(self, rows: int, known: Int[np.ndarray, " _"]) -> Int[np.ndarray, " new"]:
        """Those beside the `known` that answers hold three times or more, the commonest first."""
        answers = self._counts(rows)[0]
        answers[known] = 0
        return np.argsort(-answers, kind="stable")[: np.sum(answers >= 3)]

    def _counts(self, rows: int) -> Float[np.ndarray, "2 vocabulary"]:
        """How often each token stands in the answers, and in the prompts."""
        counts = np.zeros((2, self._target.config.vocab_size))
        for index in range(min(rows, _COUNTED_ROWS)):
            tokens, prompt_length = self._store.answers[index]
            np.add.at(counts[0], tokens[prompt_length:], 1)
            np.add.at(counts[1], tokens[:prompt_length], 1)
        return counts

    def sample_taps(self, rows: int) -> Float[np.ndarray, "sample tapped"]:
        """The finite taps of some answer tokens."""
        samples, hidden = [], self._target.config.hidden_size
        for row, bits in self._first_features(min(rows, 64)):
            bits = bits[row.prompt_length - 1 : len(row.tokens) - 1, :-hidden]
            taps = bits[:: -(-len(bits) * 64 // SAMPLE)].view(
                jnp.dtype(self._target.precision.dtype)
            )
            samples.append(taps[np.isfinite(taps).all(axis=1)].astype(np.float32))
        return _joined(samples)

    def sample_steps(self, rows: int) -> Steps:
        """The finite steps of the first answers."""
        found, count, hidden = [], 0, self._target.config.hidden_size
        for (tokens, start), bits in self._first_features(min(rows, _STEP_ROWS)):
            states = bits[start - 1 : len(tokens) - 1, -hidden:]
            states = states.view(jnp.dtype(self._target.precision.dtype)).astype(np.float32)
            is_finite = np.isfinite(states).min(axis=1)
            kept = is_finite[:-1] & is_finite[1:]
            found.append((tokens[start:-1][kept], states[:-1][kept], states[1:][kept]))
            if (count := count + kept.sum()) >= _STEPS:
                break
        return Steps(*map(_joined, zip(*found, strict=True)))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[bool]:
        """Whether this run got the store's lock within a second."""
        with contextlib.ExitStack() as stack:
            with fail_together(self._mesh), contextlib.suppress(filelock.Timeout):
                if leads(self._mesh):
                    stack.enter_context(self._store.lock.acquire(timeout=1))
            yield broadcast(self._store.lock.is_locked, self._mesh)

    def _append(self, file: TokenTable | FeatureFile, rows: Sequence[Any]) -> None:
        once(lambda: file.append(rows), self._mesh)

    def _first_features(self, count: int) -> Iterator[tuple[TokenRow, np.ndarray]]:
        """In the shapes of training's passes, so that the target is compiled for no others."""
        batch = self._plan.at_once(self._mesh.size if self._mesh else 1)
        texts = [self._store.answers[number] for number in range(count)]
        rows = [[Placed(*each)] for each in enumerate(texts)] + [[]] * (-count % batch)
        layouts = [Layout(rows[i : i + batch], self._capacity) for i in range(0, count, batch)]
        bits = itertools.chain.from_iterable(map(to_host, self._features(layouts)))
        return zip(texts, bits, strict=False)

    def _extend(self, first: int, wanted: int, is_late: Callable[[], bool]) -> Iterator[None]:
        """Make examples from `first` on ready, and yield whenever a batch of them is stored."""
        store, batch = self._store, self._plan.answer_batch
        if first >= wanted:
            return
        size = self._target.config.hidden_size * self._rollout.recorder.word.itemsize
        once(lambda: store.drop_stray_features(size), self._mesh)
        example, answered = store.examples[first], broadcast(len(store.answers), self._mesh)
        if first < answered or example.prompt_length < len(example.tokens):  # Answers are given.
            if first == answered:
                given = [store.examples[i] for i in range(first, wanted)[:batch]]
                self._append(store.answers, given)
            self._cache_features(range(first, min(wanted, len(store.answers)))[:batch])
            yield
            return
        numbers = itertools.takewhile(
            lambda number: number < first + batch or not is_late(), range(first, wanted)
        )
        prompts = ((number, store.examples[number]) for number in numbers)
        answers = self._answerer.answer(prompts, self._options, batch, self._capacity)
        with contextlib.closing(answers):
            while some := list(itertools.islice(answers, batch)):
                rows, features = zip(*some, strict=True)
                self._append(store.answers, rows)
                if self._answerer is self._rollout:
                    self._append(self._cache, features)
                else:
                    self._cache_features(range(len(store.answers))[-len(rows) :])
                yield

    def _cache_features(self, numbers: range) -> None:
        if self._plan.feature_cache:
            rows = [self._store.answers[number] for number in numbers]
            bits = to_host(self._rollout.features(rows, self._plan.answer_batch, self._capacity))
            self._append(self._cache, [bits[i, : len(row.tokens)] for i, row in enumerate(rows)])

    def _features(
        self, layouts: Sequence[Layout], *, dealt: bool = False
    ) -> Iterator[np.ndarray | Array]:
        """If they are to be `dealt` to the devices, those of other processes are not read."""
        if not self._plan.feature_cache:
            depth = prefill_depth(self._plan, self._mesh.size if self._mesh else 1)
            yield from prefilled(self._rollout, layouts, depth, self._capacity, self._mesh)
            return
        recorder = self._rollout.recorder
        for rows, capacity in layouts:
            bits = np.zeros((len(rows), capacity, recorder.width), recorder.word)
            for row in own_rows(len(rows), self._mesh if dealt else None):
                for number, text, start in rows[row]:
                    bits[row, start : start + len(text.tokens)] = self._cache[number]
            yield bits


def _joined(samples: Sequence[np.ndarray]) -> np.ndarray:
    if not sum(map(len, samples)):
        raise SpecjaxError("The target's features are not finite. Check its weights.")
    return np.concatenate(samples)
