"""Continuous batching: requests take the slots of a batch as these come free.

A request is prefilled alone, and its row is then copied into a slot. A single request is a batch
of one slot, which needs no copy.
"""

import collections
import dataclasses
import logging
import operator
import traceback
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from pallas_kernels import branches_are_cheap
from specjax.errors import SpecjaxError
from specjax.machine import shown
from specjax.serving import budgets, memory
from specjax.serving.auto.controller import Controller, Live
from specjax.serving.options import Options
from specjax.serving.programs import Programs, Seconds

logger = logging.getLogger(__name__)

# When nobody waits for text, the loop returns to Python only this often, so that Ctrl-C is heard.
ROUNDS_PER_CALL = 32
# A request starts with room for this many new tokens, and the cache grows if it needs more.
_FIRST_ROOM = 256
# Beyond these, a pass is bound by arithmetic, and more rows only make each request wait longer.
_CPU_BATCH, _GPU_BATCH = 32, 256
# The rest is for the programs' temporaries, and for whatever else runs.
_MEMORY_SHARE = 0.7

_Item = TypeVar("_Item")


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """A checked request. Setting `cancelled` ends it before the next round."""

    prompt: Sequence[int]
    options: Options
    streamed: bool = False
    cancelled: bool = False

    @property
    def most(self) -> int:
        """The tokens that it may come to hold."""
        return len(self.prompt) + self.options.max_new_tokens

    @property
    def is_watched(self) -> bool:
        """Whether someone reads its text after every round."""
        return self.streamed or bool(self.options.stop)


class Update(NamedTuple):
    """A job so far. In a batch, its `seconds` are those for which it held a slot."""

    number: int
    job: Request
    tokens: list[int]
    logprobs: list[float]
    rounds: list[int]
    done: bool
    seconds: Seconds
    draft: Any


Reports = Generator[Update, None, None]


class Scheduler:
    """Drives a runner whose drafter proposes at most `nodes` nodes. If it `adapts`, often fewer."""

    def __init__(
        self, runner: Programs, vocab_size: int, nodes: int, *, adapts: bool = False
    ) -> None:
        self.controller = Controller(runner) if adapts and nodes else None
        self.programs, self.vocab_size, self.nodes = runner, vocab_size, nodes
        self.footprint = memory.Footprint(runner)

    def check(self, job: Request, free: int) -> None:
        """Refuse a job whose cache would outgrow `free` bytes even if it ran alone."""
        first, last = map(self.programs.bucket, (self.first_tokens(job), job.most))
        if (needed := self.footprint.of_cache(first, last)) > free:
            raise SpecjaxError(
                f"The prompt's {len(job.prompt)} tokens and {job.options.max_new_tokens} new ones "
                f"need {shown(needed)} for a cache of {last} tokens, and "
                f"{shown(free)} is free. Shorten the prompt, ask for fewer new tokens "
                "(max_new_tokens), or set max_length to just what is needed."
            )

    def first_tokens(self, job: Request) -> int:
        return min(len(job.prompt) + _FIRST_ROOM + self.nodes + 1, job.most)

    def run_all(self, jobs: Sequence[Request], batch_size: int | None = None) -> Reports:
        """`run` in batches that fit. Jobs too long for the widest get a narrower one to themselves.

        A `batch_size` that not even the shortest jobs fit in is refused at once.
        """
        if len(jobs) == 1:
            return self.run(jobs)
        groups, free = collections.defaultdict(list), self.footprint.free()
        buckets = [self.programs.bucket(job.most) for job in jobs]
        sizes = {
            size: self._batch(len(jobs), size, batch_size, free, is_shortest=size == min(buckets))
            for size in set(buckets)
        }
        for number, bucket in enumerate(buckets):
            groups[sizes[bucket]].append(number)

        def run_groups() -> Reports:
            for size, numbers in groups.items():
                some, batch = [jobs[n] for n in numbers], min(size, self._holding(len(numbers)))
                logger.info("Answering %d prompts, %d at a time", len(some), min(batch, len(some)))
                queue = iter(list(zip(numbers, some, strict=True)))  # It knows how many are left.
                yield from self._run(queue, _Batch(self, batch))

        return run_groups()

    def run(self, jobs: Iterable[Request], batch: int = 1, *, keeps_draft: bool = False) -> Reports:
        """Report on a job after its prefill and at its end, and if it is watched after each round.

        A job is read only when a slot is free for it. With `keeps_draft`, its last report has the
        drafter's state.
        """
        return self._run(enumerate(jobs), _Batch(self, batch, keeps_draft=keeps_draft))

    def _run(self, jobs: Iterator[tuple[int, Request]], batch: "_Batch") -> Reports:
        try:
            is_open = True
            while True:
                while is_open and (slot := batch.free_slot()) is not None:
                    if is_open := (numbered := next(jobs, None)) is not None:
                        batch.admit(slot, *numbered)
                        yield from batch.reports(slot)
                if not batch.is_busy():
                    return
                batch.decode(refills=is_open, is_last=not operator.length_hint(jobs, int(is_open)))
                yield from batch.reports()
        except KeyboardInterrupt as interrupt:
            # A notebook keeps the traceback, whose frames would keep the caches.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        finally:
            batch.release()

    def _batch(
        self, count: int, capacity: int, given: int | None, free: int, *, is_shortest: bool
    ) -> int:
        on_cpu = branches_are_cheap(self.programs.target.precision.implementation)
        replicas = self.footprint.replicas
        if given and given > 1 and given % replicas:
            raise SpecjaxError(
                f"batch_size must be a multiple of {replicas}, the mesh's data axis."
            )
        widest = given or replicas * (_CPU_BATCH if on_cpu else _GPU_BATCH)
        batch = min(int(widest), self._holding(count))
        room = free if given else _MEMORY_SHARE * free
        while batch > 1:
            if (needed := self.footprint.of_batch(batch, capacity, self._nodes_in(batch))) <= room:
                break
            if given and is_shortest:
                raise SpecjaxError(
                    f"A batch of {batch} requests of up to {capacity} tokens needs "
                    f"{shown(needed)}, and {shown(free)} is free. Lower batch_size, "
                    "or leave it out."
                )
            batch = batch // (2 * replicas) * replicas or 1
        return batch

    def _nodes_in(self, batch: int) -> int:
        """The controller verifies few in a large batch, but a drafter still scores its block."""
        if not self.controller:
            return self.nodes
        depth = getattr(self.programs.drafter, "depth", 0)
        return min(self.nodes, max(*budgets.sizes_for(self.programs, batch), depth))

    def _holding(self, count: int) -> int:
        """A batch for this many requests, with a power of two of rows for each replica."""
        replicas = self.footprint.replicas
        return replicas << (-(-count // replicas) - 1).bit_length() if count > 1 else 1


class _Tenant(NamedTuple):
    number: int
    job: Request
    seconds: Seconds


class _Batch:
    """The slots of one run. All of the run's state on the device is here, and nowhere else."""

    def __init__(self, scheduler: Scheduler, size: int, *, keeps_draft: bool = False) -> None:
        self._scheduler, self._runner, self._keeps_draft = (
            scheduler,
            scheduler.programs,
            keeps_draft,
        )
        self._tenants: list[_Tenant | None] = [None] * size
        self._rows: Any = None
        self._policy = scheduler.controller and scheduler.controller.policy(size)
        self._ends = np.zeros(size, int)  # the tokens in each slot, the anchor counted

    def free_slot(self) -> int | None:
        self._drop_cancelled()
        return self._tenants.index(None) if None in self._tenants else None

    def is_busy(self) -> bool:
        self._drop_cancelled()
        return any(self._tenants)

    def release(self) -> None:
        self._rows = None

    def admit(self, slot: int, number: int, job: Request) -> None:
        runner, size, seconds = self._runner, len(self._tenants), Seconds(float)
        tokens = self._scheduler.first_tokens(job)
        if size == 1:
            self.release()
        capacity = self._capacity_for(tokens)
        request = job.options.for_loop([job.options.seed], self._scheduler.vocab_size)
        row = runner.prefill(seconds, job.prompt, *request, capacity)
        if size == 1:
            self._rows = row
        elif self._rows is None:
            self._rows = runner.widen(seconds, row, size)
        else:
            self._grow(seconds, capacity)
            self._rows = runner.place(seconds, self._rows, row, slot)
        self._tenants[slot] = _Tenant(number, job, seconds)
        if self._policy:
            self._policy.admit(slot)

    def decode(self, *, refills: bool, is_last: bool) -> None:
        """Some rounds. If a free slot may be refilled, they end when a row does.

        `is_last` if it is known that no job waits.
        """
        seconds, longest_round = Seconds(float), self._scheduler.nodes + 1
        busy = [(int(self._ends[slot]), t.job) for slot, t in enumerate(self._tenants) if t]
        # The cache grows before a round could fill it, so that rounds do not depend on buckets.
        self._grow(seconds, max(min(end + longest_round, job.most) for end, job in busy))
        capacity = self._rows.state.tokens.shape[1]
        safe = [(capacity - end) // longest_round for end, job in busy if job.most > capacity]
        rounds = min([1 if any(job.is_watched for _, job in busy) else ROUNDS_PER_CALL, *safe])
        if self._policy and (controller := self._scheduler.controller):
            given = self._policy, seconds, self._rows, self._live(), rounds
            self._rows = controller.decode(*given, is_last=is_last)
        else:
            min_active = len(busy) if refills else 1
            self._rows = self._runner.decode(seconds, self._rows, rounds, min_active)
        for tenant in filter(None, self._tenants):
            for phase, spent in seconds.items():
                tenant.seconds[phase] += spent

    def reports(self, admitted: int | None = None) -> list[Update]:
        """On the slot just filled, or on those with news after rounds. Frees those that ended."""
        get, state = self._runner.get, self._rows.state
        self._ends, done, texts, found = get(state.cache.length) + 1, get(state.done), None, []
        for slot, tenant in enumerate(self._tenants):
            if tenant is None or admitted not in (None, slot):
                continue
            number, job, seconds = tenant
            end = int(self._ends[slot])
            has_ended = bool(done[slot]) or end >= min(job.most, self._runner.limit)
            if not (has_ended or job.is_watched or slot == admitted):
                continue
            texts = texts or [
                *map(get, (state.tokens, state.logprobs, state.rounds, state.round_count))
            ]
            tokens, logprobs, rounds, count = (array[slot] for array in texts)
            new, draft = slice(len(job.prompt), end), None
            if has_ended:
                self._tenants[slot] = None
                if self._keeps_draft:
                    draft = jax.tree.map(lambda x, slot=slot: get(x[slot]), state.draft)
            lists = tokens[new].tolist(), logprobs[new].tolist(), rounds[:count].tolist()
            found.append(Update(number, job, *lists, has_ended, seconds, draft))
        return found

    def _live(self) -> list[Live]:
        return [
            Live(slot, end, tenant.job.most - end, tenant.job.options.temperature)
            for slot, (tenant, end) in enumerate(zip(self._tenants, self._ends, strict=True))
            if tenant
        ]

    def _drop_cancelled(self) -> None:
        if any(tenant and tenant.job.cancelled for tenant in self._tenants):
            self._tenants = [None if t and t.job.cancelled else t for t in self._tenants]
            self._rows = self._runner.with_done(
                self._rows, np.array([not t for t in self._tenants])
            )

    def _capacity_for(self, tokens: int) -> int:
        """A single row may take a larger capacity that is compiled. A batch was sized without."""
        runner = self._runner
        return runner.capacity(tokens) if len(self._tenants) == 1 else runner.bucket(tokens)

    def _grow(self, seconds: Seconds, tokens: int) -> None:
        if min(tokens, self._runner.limit) > self._rows.state.tokens.shape[1]:
            self._rows = self._runner.grow(seconds, self._rows, self._capacity_for(tokens))


def in_order(numbered: Iterable[tuple[int, _Item]]) -> Iterator[_Item]:
    """Items by their numbers from 0, each as soon as those before it have come."""
    waiting, due = {}, 0
    for number, item in numbered:
        waiting[number] = item
        while due in waiting:
            yield waiting.pop(due)
            due += 1
