"""Continuous batching: requests take the slots of one batch as these come free."""

import copy
import itertools
import threading
import traceback
from collections.abc import Generator, Iterable
from typing import NamedTuple

from specjax.serving.auto.controller import Controller
from specjax.serving.batch import Batch
from specjax.serving.memory import Footprint
from specjax.serving.programs import Programs, Seconds
from specjax.serving.request import Request, Update

_Inbox = dict[int, Update | Exception]
"""A caller's news: for each of its requests, the latest update or the error that ended it."""


class _Entry(NamedTuple):
    request: Request
    batch_size: int | None
    inbox: _Inbox


class Scheduler:
    """`add` requests and call `step` until `is_idle`, or let `run` do both. Any thread may call.

    If it `adapts`, a controller chooses each round's budget. With `keeps_draft`, a request's last
    update has the drafter's state.
    """

    def __init__(
        self, programs: Programs, *, adapts: bool = False, keeps_draft: bool = False
    ) -> None:
        self.programs, self._keeps_draft = programs, keeps_draft
        self.controller = Controller(programs) if adapts and programs.nodes else None
        self.footprint = Footprint(programs, adapts=bool(self.controller))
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
        return self._add(_Entry(request, batch_size, self._inbox))

    def cancel(self, request_id: int) -> None:
        """End a request before the next round. It gets no more updates."""
        with self._changed:
            self._entries.pop(request_id, None)
            self._inbox.pop(request_id, None)
            if not self._entries:
                self._batch = None

    def step(self) -> list[Update]:
        """Prefill the next request if it can have a slot, and otherwise decode some rounds.

        Returns the news of the requests from `add`. One has an update after its prefill and at its
        end, and after every round if it is streamed or has stop strings.
        """
        self._step()
        return self._take(self._inbox)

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
                    ids.add(self._add(_Entry(request, batch_size, inbox)))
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
        self._entries: dict[int, _Entry] = {}  # waiting or in a slot, in the order of arrival
        self._batch: Batch | None = None
        self._inbox: _Inbox = {}  # of the requests from `add`
        self._threads: set[int] = set()  # those with an open `run`
        self._driver: _Inbox | None = None  # of the `run` whose turn it is to step
        self._opener: _Inbox | None = None  # of the caller that opened the last batch

    def _step(self) -> None:
        """After an error, the batch's requests start over. One whose prefill failed ends."""
        with self.programs.lock:
            newcomer = None
            try:
                batch, newcomer = self._schedule()
                if batch is None:
                    return
                if newcomer:
                    return self._deliver(batch, batch.admit(*newcomer))
                seconds, budget, busy = Seconds(float), None, batch.busy
                rounds = batch.make_room(seconds)
                if self.controller:
                    budget, most = self.controller.choose(batch, seconds)
                    rounds = min(rounds, most)
                # The rounds end when a row does, so that its reply and its slot need not wait.
                limits = rounds, len(busy), budget, self.footprint.drafts(len(batch.slots))
                batch.state, stats = self.programs.decode(seconds, batch.state, *limits)
                if self.controller and stats:
                    self.controller.record(stats)
                for slot, phase in itertools.product(busy, seconds):
                    slot.seconds[phase] += seconds[phase]
                self._deliver(batch, batch.updates())
            except BaseException as error:
                # The batch's arrays may have been donated. A notebook keeps the traceback, whose
                # frames would keep them in memory.
                self._batch = batch = None
                traceback.clear_frames(error.__traceback__)
                if not (newcomer and isinstance(error, Exception)):
                    raise
                with self._changed:
                    if entry := self._entries.pop(newcomer[0], None):
                        entry.inbox[newcomer[0]] = error
                    self._changed.notify_all()

    def _schedule(self) -> tuple[Batch | None, tuple[int, Request, int] | None]:
        """The batch, and the request to admit next, if any, with the size that the batch needs."""
        with self._changed:
            batch, entries = self._batch, self._entries.copy()
        seated = {slot.id for slot in batch.busy} if batch else set()
        if batch and (cancelled := seated - entries.keys()):
            batch.drop(cancelled)
        if not (batch and batch.busy):
            self._batch = batch = None
        request_id = next((key for key in entries if key not in seated), None)
        if request_id is None:
            return batch, None

        request, wanted, inbox = entries[request_id]
        if batch is None:
            size = wanted or self.footprint.batch_for(len(entries), request.max_length)
            if self.controller and inbox is not self._opener:
                self.controller.start_call()
            batch, self._opener = Batch(self.programs, size, keeps_draft=self._keeps_draft), inbox
            return batch, (request_id, request, size)
        size = self.footprint.shared_batch(batch, request, wanted, len(entries))
        return batch, (request_id, request, size) if size > len(batch.busy) else None

    def _add(self, entry: _Entry) -> int:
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
            self._batch = batch if batch.busy and self._entries else None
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
