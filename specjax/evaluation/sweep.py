"""Runs several drafters and plain decoding over a set of prompts, and keeps what it measured.

The engines answer each prompt back to back, in an order that rotates, so a drifting machine is fair
to all. A result is stored together with the plain reply that was timed beside it.
"""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.data import Row
from specjax.engine import Engine
from specjax.evaluation import chimeras, provenance, store
from specjax.evaluation.outcomes import Outcome
from specjax.evaluation.speed import in_turn
from specjax.serving.reply import Reply
from specjax.sharding.hosts import broadcast, fail_together, leads

logger = logging.getLogger(__name__)

# One timing holds at least this many batches of requests, so that slots are refilled as in serving.
_BATCHES_TIMED = 4
_WARM_UP_TOKENS = 3
_UNKEPT = "object"  # starts the key of an arm whose results are not stored


class Question(NamedTuple):
    """A turn of the set's prompt `number`. Turns count from 1."""

    number: int
    turn: int
    row: Row
    ids: list[int]


Measured = list[tuple[Question, Outcome]]
Encode = Callable[[Row], list[int] | None]
"""A later turn's ids, or None if it cannot be asked."""


class Sweep:
    """Measures the arms. Results in `folder`, which only the first host uses, are reused."""

    def __init__(
        self,
        plain: Engine,
        arms: Sequence[tuple[Engine, Mapping[str, Any] | None]],
        folder: Path | None = None,
        *,
        counts_chimeras: bool = False,
    ) -> None:
        """An arm is an engine and the arguments of `with_drafter` that made it.

        Without arguments it is always measured, since the code of a user's drafter may change.
        """
        self._plain, self._engines = plain, [engine for engine, _ in arms]
        self._folder, self._counts_chimeras = folder, counts_chimeras
        self._warm: set[tuple[Engine, int]] = set()
        self.measured = self.reused = 0
        self._keys = list(map(str, range(len(arms))))
        if folder:
            shared = provenance.of_machine(), provenance.of_module(plain.target)
            limits = plain.dtype, plain.kernels, plain.model.max_length, str(plain.mesh)
            self._setup = store.digest(shared, limits, counts_chimeras)
            keys = [
                store.digest(provenance.of_module(e.drafter), given) if given else f"{_UNKEPT} {at}"
                for at, (e, given) in enumerate(arms)
            ]
            self._keys = broadcast(keys, plain.mesh)

    def run(
        self,
        prompts: Sequence[tuple[Row, list[int]]],
        options: Mapping[str, Any],
        batch: int,
        encode: Encode,
    ) -> list[Measured]:
        """For each arm, every turn of every prompt. Prompt `i` has the seed `seed + i`."""
        found: list[Measured] = [[] for _ in self._engines]
        parts = len(prompts) if batch == 1 else max(len(prompts) // (_BATCHES_TIMED * batch), 1)
        for part, numbers in enumerate(np.array_split(np.arange(len(prompts)), parts)):
            requests = [Question(number, 1, *prompts[number]) for number in numbers.tolist()]
            while requests:
                outcomes = self._outcomes(requests, options, batch, part, len(prompts))
                for measured, own in zip(found, outcomes, strict=True):
                    measured += zip(requests, own, strict=True)
                later = (
                    _next_turn(*each, encode) for each in zip(requests, outcomes[0], strict=True)
                )
                requests = [request for request in later if request]
        return found

    def _outcomes(
        self,
        requests: Sequence[Question],
        options: Mapping[str, Any],
        batch: int,
        part: int,
        prompts: int,
    ) -> list[list[Outcome]]:
        """Return each arm's outcomes, measuring only those that are not stored."""
        path, kept, mesh = None, {}, self._plain.mesh
        if self._folder:
            asked = [(r.number, r.ids, bool(r.row.follow_ups)) for r in requests]
            resolved = self._plain.resolve(options).key()
            resolved["eos_token_id"] = sorted(resolved["eos_token_id"])
            path = store.path_of(self._folder, "replies", self._setup, asked, resolved, batch)
            with fail_together(mesh):
                stored = store.read(path) if leads(mesh) else None
            kept = _parsed(broadcast(stored, mesh), len(requests))
        missing = {k: e for k, e in zip(self._keys, self._engines, strict=True) if k not in kept}
        self.measured += len(missing) * len(requests)
        self.reused += (len(self._keys) - len(missing)) * len(requests)
        if missing:
            first, last = requests[0], requests[-1]
            span = f"s {first.number + 1} to" if requests[1:] else ""
            turn = f", turn {first.turn}" if first.turn > 1 else ""
            logger.info("Prompt%s %d of %d%s", span, last.number + 1, prompts, turn)
            found = self._measure(list(missing.values()), requests, options, batch, part)
            kept |= zip(missing, found, strict=True)
            with fail_together(mesh):
                if path and leads(mesh):
                    lasting = (key for key in kept if not key.startswith(_UNKEPT))
                    store.keep(path, {key: [o.to_json() for o in kept[key]] for key in lasting})
        return [kept[key] for key in self._keys]

    def _measure(
        self,
        engines: Sequence[Engine],
        requests: Sequence[Question],
        options: Mapping[str, Any],
        batch: int,
        part: int,
    ) -> list[list[Outcome]]:
        *drafted, plain = in_turn(
            [*engines, self._plain], part, lambda arm: self._answer(arm, requests, options, batch)
        )
        unseeded = {name: value for name, value in options.items() if name != "seed"}

        def outcome(engine: Engine, request: Question, reply: Reply, twin: Reply) -> Outcome:
            found = Outcome.of(reply, twin)._replace(text=twin.text * bool(request.row.follow_ups))
            if not self._counts_chimeras:
                return found
            count = chimeras.in_answer(engine, request.ids, reply.tokens, reply.seed, **unseeded)
            return found._replace(chimeras=count)

        return [
            [outcome(engine, *each) for each in zip(requests, replies, plain, strict=True)]
            for engine, replies in zip(engines, drafted, strict=True)
        ]

    def _answer(
        self, engine: Engine, requests: Sequence[Question], options: Mapping[str, Any], batch: int
    ) -> list[Reply]:
        rows, compiling = min(batch, len(requests)), 0.0
        if (engine, rows) not in self._warm:  # A program's first run is slow.
            self._warm.add((engine, rows))
            tokens = min(_WARM_UP_TOKENS, options["max_new_tokens"])
            brief = {**options, "max_new_tokens": tokens, "min_new_tokens": tokens}
            compiling = timed(engine, [[0]] * rows, [0] * rows, brief, batch)[0].compile_seconds
        seeds = [(options["seed"] + request.number) % 2**64 for request in requests]
        first, *rest = timed(engine, [request.ids for request in requests], seeds, options, batch)
        return [
            dataclasses.replace(first, compile_seconds=first.compile_seconds + compiling),
            *rest,
        ]


def timed(
    engine: Engine,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    options: Mapping[str, Any],
    batch: int,
) -> list[Reply]:
    """Replies whose seconds add up to the time that they took together.

    Rows of a batch decode at once, and each reply reports the whole time for which it held a slot.
    So the clock decides here, and each reply gets a share in proportion to that time. A batch that
    met a new shape is run again, and what the first run took longer counts as compilation.
    """
    own, spent = [{"seed": seed} for seed in seeds], []
    while True:
        began = time.perf_counter()
        replies = engine.generate_many(prompts, batch_size=batch, per_prompt=own, **options)
        spent.append(time.perf_counter() - began)
        if batch == 1:
            return replies
        if not any(reply.compile_seconds for reply in replies):
            break
    decoding = max(spent[-1] - sum(reply.prefill_seconds for reply in replies), 0.0)
    held = sum(reply.decode_seconds for reply in replies) or 1.0
    compiling = max(sum(spent) - len(spent) * spent[-1], 0.0)
    return [
        dataclasses.replace(
            reply,
            decode_seconds=decoding * reply.decode_seconds / held,
            compile_seconds=0.0 if index else compiling,
        )
        for index, reply in enumerate(replies)
    ]


def _next_turn(request: Question, outcome: Outcome, encode: Encode) -> Question | None:
    """Build the next turn on plain decoding's answer, so that all arms get the same prompt."""
    row = request.row
    if not row.follow_ups:
        return None
    chat = [{"role": "user", "content": row.prompt}] if request.turn == 1 else row.prompt
    answer = {"role": "assistant", "content": outcome.text}
    question = {"role": "user", "content": row.follow_ups[0]}
    row = row._replace(prompt=[*chat, answer, question], follow_ups=row.follow_ups[1:])
    return Question(request.number, request.turn + 1, row, ids) if (ids := encode(row)) else None


def _parsed(stored: Any, count: int) -> dict[str, list[Outcome]]:
    """Parse stored outcomes. A missing or damaged file gives none."""
    try:
        kept = {key: list(map(Outcome.from_json, own)) for key, own in stored.items()}
    except (AttributeError, KeyError, TypeError):
        return {}
    return {key: own for key, own in kept.items() if len(own) == count}
