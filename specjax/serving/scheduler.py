"""Continuous batching: requests take the slots of one batch as these come free."""

import copy
import functools
import itertools
import threading
import traceback
import weakref
from collections.abc import Generator, Iterable, Mapping
from contextlib import nullcontext

from specjax.serving.admission import Admission, Entry
from specjax.serving.auto import costs
from specjax.serving.auto.controller import Controller
from specjax.serving.batch import ROUNDS_PER_CALL, Batch
from specjax.serving.compilation.compiler import Call, Seconds
from specjax.serving.guided.rounds import guided_round
from specjax.serving.memory import Footprint
from specjax.serving.prefixes import PrefixCache
from specjax.serving.programs import Programs
from specjax.serving.progress import waiting
from specjax.serving.request import Request, Update

_Inbox = dict[int, Update | Exception]
"""A caller's news: for each of its requests, the latest update or the error that ended it."""


class Scheduler:
    """`add` requests and call `step` until `is_idle`, or let `run` do both. Any thread may call.

    If it `adapts`, a controller chooses each round's budget. With `keeps_draft`, a request's last
    update has the drafter's state. `prefix_bytes` bounds the prefix cache, and with None follows
    from the free memory. If it `compiles_ahead`, a cache's next capacity is ready before its use.
    """

    def __init__(
        self,
        programs: Programs,
        *,
        adapts: bool = False,
        keeps_draft: bool = False,
        prefix_bytes: float | None = 0,
        compiles_ahead: bool = False,
    ) -> None:
        self.programs, self._keeps_draft = programs, keeps_draft
        self.controller = Controller(programs) if adapts and programs.nodes else None
        self.footprint = footprint = Footprint(programs, adapts=bool(self.controller))
        limit = footprint.for_prefixes if prefix_bytes is None else lambda: prefix_bytes
        self.prefixes = PrefixCache(programs, functools.cache(limit), footprint.size_of)
        itself = weakref.proxy(self)  # A cycle would keep the weights after the engine is deleted.
        footprint.reclaimable = lambda: itself.prefixes.size + itself._idle_bytes
        self._admission = Admission(programs, self.prefixes, footprint, uniform=keeps_draft)
        self._compiles_ahead = compiles_ahead and not programs.mesh
        self._ids = itertools.count()
        self._changed = threading.Condition()  # guards the entries, the inboxes and the driver
        self._empty()

    @property
    def is_idle(self) -> bool:
        return not (self._entries or self._inbox)

    def add(self, request: Request, batch_size: int | None = None) -> int:
        """Queue a request, and return its id.

        It opens a batch of `batch_size` slots, or widens the running one to that. With None, the
        batch follows the number of requests, as far as memory allows.
        """
        return self._add(Entry(request, batch_size, self._inbox))

    def cancel(self, request_id: int) -> None:
        """End a request before the next round. It gets no more updates."""
        with self._changed:
            self._entries.pop(request_id, None)
            self._inbox.pop(request_id, None)
            self._retain(self._batch)

    def step(self, rounds: int | None = None) -> list[Update]:
        """Run a pass of prefill or some rounds. While both are due, they take turns.

        Returns the news of the requests from `add`. One has an update after its prefill and at its
        end, and after every round if it is streamed or has stop strings. Given `rounds`, a step
        runs up to so many in either case. An error that ends only some requests names them in its
        `request_ids`.
        """
        self._step(rounds)
        return self._take(self._inbox)

    def prepare(self, batch: int, capacity: int) -> None:
        """Compile in the background what a batch of this shape will run."""

        def calls() -> list[Call]:
            budgets = costs.budgets_for(self.programs, batch) if self.controller else [None]
            found = self.programs.calls_for(batch, capacity, budgets, self.footprint.drafts(batch))
            sizes = {capacity, self.programs.bucket((capacity + 1) // 2)}
            return found + [x for size in sizes for x in self.prefixes.calls_for(size, capacity)]

        if self._compiles_ahead:
            self.programs.compile_ahead((batch, capacity), calls)

    def run(
        self, requests: Iterable[Request], batch_size: int | None = None
    ) -> Generator[Update, None, None]:
        """Add requests as slots come free for them, and step until they have ended.

        Threads take turns at stepping, so a slow reader gets only each request's latest update.
        Closing the generator cancels its requests.
        """
        if (thread := threading.get_ident()) in self._threads:
            # This thread has left a stream unread. That one waits, and this gets its own batch.
            apart = copy.copy(self)
            apart._empty()
            yield from apart.run(requests, batch_size)
            return
        queue, ids, inbox = iter(requests), set(), {}
        try:
            self._threads.add(thread)
            while True:
                with self._changed:
                    updates, ids = self._take(inbox), {key for key in ids if key in self._entries}
                if updates:
                    yield from updates
                    continue
                room = (batch_size or self.footprint.widest_batch) - len(ids)
                for request in itertools.islice(queue, room):
                    ids.add(self._add(Entry(request, batch_size, inbox)))
                if not ids:
                    return
                if self._take_turn(inbox):
                    self._step()
                    self._end_turn(inbox)
        finally:
            self._threads.discard(thread)
            for key in ids:
                self.cancel(key)
            self._end_turn(inbox)

    def _empty(self) -> None:
        self._entries: dict[int, Entry] = {}  # waiting or in a slot, in the order of arrival
        self._batch: Batch | None = None
        self._idle_bytes = 0
        self._inbox: _Inbox = {}  # of the requests from `add`
        self._threads: set[int] = set()  # those with an open `run`
        self._driver: _Inbox | None = None  # of the `run` whose turn it is to step
        self._opener: _Inbox | None = None  # of the caller that opened the last batch

    def _step(self, rounds: int | None = None) -> None:
        """After an error, the batch's requests start over. Those whose prefill failed end."""
        with self.programs.lock:
            entering = []
            try:
                batch, entries = self._schedule()
                if batch is None:
                    return
                if batch.prefills and not (batch.owes_round and batch.busy):
                    entering = [slot.id for slot in batch.prefills[0].slots.values()]
                    self._deliver(batch, self._prefill(batch, entries))
                else:
                    self._deliver(batch, self._decode(batch, rounds))
            except BaseException as error:
                # The batch's arrays may have been donated. A notebook keeps the traceback, whose
                # frames would keep them in memory.
                self._batch = batch = None
                if isinstance(error, Exception):  # It may be for want of memory.
                    self.prefixes.trim()
                traceback.clear_frames(error.__traceback__)
                if not (entering and isinstance(error, Exception)):
                    raise
                vars(error)["request_ids"] = entering
                with self._changed:
                    for key in entering:
                        if entry := self._entries.pop(key, None):
                            entry.inbox[key] = error
                    self._changed.notify_all()

    def _schedule(self) -> tuple[Batch | None, Mapping[int, Entry]]:
        """The batch, without the cancelled requests and with any that may begin their prefill."""
        with self._changed:
            batch, entries, self._idle_bytes = self._batch, self._entries.copy(), 0
        if batch and (cancelled := {slot.id for slot in batch.members} - entries.keys()):
            batch.drop(cancelled)
        if not (batch and batch.members):
            self._batch = batch = None
            if not entries:
                return None, entries
            request, wanted, inbox = next(iter(entries.values()))
            size = wanted or self.footprint.batch_for(len(entries), request.max_length)
            if self.controller and inbox is not self._opener:
                self.controller.start_call()
            batch = Batch(self.programs, self.prefixes, size, keeps_draft=self._keeps_draft)
            self._opener = inbox
            if not self.programs.executables and self.programs.stores:  # Two threads share a start.
                self.prepare(size, batch.capacity_for(request.first_room(self.programs.nodes)))
        if not (batch.owes_round and batch.busy):
            self._admission.admit(batch, entries)
        return batch, entries

    def _prefill(self, batch: Batch, entries: Mapping[int, Entry]) -> list[Update]:
        """One pass, or more for as long as nobody else is waiting."""
        updates, had_rows, prefill = [], bool(batch.busy), batch.prefills[0]
        is_long = prefill.remaining > 4 * self.programs.chunk
        with waiting(lambda: f"{prefill.remaining} tokens to read") if is_long else nullcontext():
            while not (updates := batch.prefill()) and len(entries) == len(prefill.slots):
                with self._changed:
                    if self._entries.keys() != entries.keys():
                        break
        is_watched = any(slot.request.is_watched for slot in batch.busy)
        # Requests that end at once would otherwise never leave a turn to those that go on.
        fills_up = bool(updates) and not any(update.done for update in updates)
        batch.owes_round = had_rows and (is_watched or not fills_up)
        return updates

    def _decode(self, batch: Batch, wanted: int | None) -> list[Update]:
        programs, seconds, budget, busy = self.programs, Seconds(float), None, batch.busy
        rounds = min(batch.make_room(seconds, wanted or 1), wanted or ROUNDS_PER_CALL)
        batch.owes_round = False
        size, capacity = len(batch.slots), batch.capacity
        if self.controller:
            budget, most = self.controller.choose(batch, seconds)
            rounds = min(rounds, most)
        drafts = self.footprint.drafts(size)
        if any(slot.request.is_guided for slot in busy):
            stats = guided_round(programs, seconds, batch, budget, drafts)
        else:  # The rounds end when a row does, so that its reply and its slot need not wait.
            limits = rounds, len(busy), budget, drafts
            batch.state, stats = programs.decode(seconds, batch.state, *limits)
        if self.controller and stats:
            self.controller.record(stats)
        for slot, phase in itertools.product(busy, seconds):
            slot.seconds[phase] += seconds[phase]
        # The cache will have to grow for a long reply, or for a later turn of a long chat.
        if capacity < programs.limit and any(
            2 * (slot.length if slot.request.max_length > capacity else slot.cached) > capacity
            for slot in busy
        ):
            self.prepare(size, programs.bucket(capacity + 1))
        return batch.updates()

    def _retain(self, batch: Batch | None) -> None:
        """An idle batch of one row stays for the next step to keep its prefix, if that fits."""
        self._idle_bytes = 0
        if batch and not self._entries and len(batch.slots) == 1 and (capacity := batch.capacity):
            size = self.footprint.of_row(capacity)
            self._idle_bytes = size * self.prefixes.has_room(size)
        self._batch = (
            batch if batch and batch.members and (self._entries or self._idle_bytes) else None
        )

    def _add(self, entry: Entry) -> int:
        with self._changed:
            self._entries[request_id := next(self._ids)] = entry
        return request_id

    def _deliver(self, batch: Batch, updates: list[Update]) -> None:
        with self._changed:
            for update in updates:
                if entry := self._entries.get(update.id):
                    entry.inbox[update.id] = update
                if update.done:
                    self._entries.pop(update.id, None)
            self._retain(batch)
            self._changed.notify_all()

    def _take(self, inbox: _Inbox) -> list[Update]:
        with self._changed:
            updates = [news for news in inbox.values() if isinstance(news, Update)]
            for key, news in inbox.items():
                if isinstance(news, Exception):
                    del inbox[key]
                    raise news
            inbox.clear()
        return updates

    def _take_turn(self, inbox: _Inbox) -> bool:
        """Wait until another thread's step has brought news, or it is this one's turn to step."""
        with self._changed:
            self._changed.wait_for(lambda: inbox or self._driver is None)
            if not inbox:
                self._driver = inbox
            return not inbox

    def _end_turn(self, inbox: _Inbox) -> None:
        with self._changed:
            if self._driver is inbox:
                self._driver = None
                self._changed.notify_all()
