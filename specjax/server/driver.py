"""The thread that steps the scheduler, and hands each client its pieces."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from specjax.engine import Engine
from specjax.errors import NotFiniteError
from specjax.server.errors import Refusal
from specjax.server.metrics import Metrics
from specjax.serving.detokenize import Detokenizer
from specjax.serving.reply import Reply
from specjax.serving.request import Request, Update

# Each step has a cost of its own, so it runs as many rounds as take about so long.
_STEP_SECONDS, _MOST_ROUNDS = 0.1, 16


class Piece(NamedTuple):
    """The news of one choice: its text, and the `span` of the update's tokens that is new."""

    choice: int
    text: str
    update: Update
    span: range
    reply: Reply | None


class Ticket:
    """The pieces of the choices of one HTTP request."""

    def __init__(self, choices: int) -> None:
        self.ids: list[int] = []
        self._choices, self._loop = choices, asyncio.get_running_loop()
        self._news: asyncio.Queue[Piece | Exception] = asyncio.Queue()

    def post(self, news: Piece | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The server has been stopped by force.
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while self._choices:
            if isinstance(news := await self._news.get(), Exception):
                raise news
            self._choices -= news.reply is not None
            yield news


@dataclasses.dataclass
class _Job:
    ticket: Ticket
    choice: int
    reader: Detokenizer
    began: float
    sent: int = 0  # tokens
    has_begun: bool = False


class Driver:
    """At most `max_requests` choices are running or waiting."""

    def __init__(self, engine: Engine, metrics: Metrics, max_requests: int) -> None:
        self._scheduler, self._tokenizer = engine.scheduler, engine.model.tokenizer
        self._metrics, self._most = metrics, max_requests
        self._jobs: dict[int, _Job] = {}
        self._changed, self._is_stopped = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="specjax-driver")
        metrics.open.set_function(lambda: len(self._jobs))
        metrics.prefix_bytes.set_function(lambda: self._scheduler.prefixes.size)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._is_stopped = True
                self._changed.notify()
            self._thread.join()

    def check_room(self, choices: int) -> None:
        if choices > self._most:
            raise Refusal(400, f"This asks for {choices} choices, and the limit is {self._most}.")
        if len(self._jobs) + choices > self._most:
            raise Refusal(429, f"The queue of {self._most} requests is full. Try again soon.")

    def submit(self, requests: Sequence[Request]) -> Ticket:
        ticket = Ticket(len(requests))
        with self._changed:
            self.check_room(len(requests))
            for choice, request in enumerate(requests):
                ticket.ids.append(key := self._scheduler.add(request))
                reader = Detokenizer(request, self._tokenizer)
                self._jobs[key] = _Job(ticket, choice, reader, time.monotonic())
            self._changed.notify()
        return ticket

    def abandon(self, ticket: Ticket) -> None:
        """Free whatever slots it still has."""
        self._end(ticket, Refusal(499, "The client has left."), "abandoned")

    def _end(self, ticket: Ticket, error: Exception, reason: str) -> None:
        if ended := sum(map(self._release, ticket.ids)):
            self._metrics.ended.labels(reason).inc(ended)
            ticket.post(error)

    def _release(self, key: int) -> bool:
        with self._changed:
            self._scheduler.cancel(key)
            return self._jobs.pop(key, None) is not None

    def _work(self) -> None:
        rounds = 4
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_stopped)
                if self._is_stopped:
                    return
            try:
                began, updates = time.monotonic(), self._scheduler.step(rounds)
                is_short = time.monotonic() - began < _STEP_SECONDS
                rounds = min(rounds + 1, _MOST_ROUNDS) if is_short else max(rounds * 3 // 4, 1)
                for update in updates:
                    self._read(update)
            except Exception as error:  # Without an owner, it would recur if the batch went on.
                with self._changed:
                    keys = getattr(error, "request_ids", self._jobs)
                    for job in [self._jobs[key] for key in keys if key in self._jobs]:
                        self._end(job.ticket, error, "error")

    def _read(self, update: Update) -> None:
        with self._changed:
            if (job := self._jobs.get(update.id)) is None:
                return
        seconds, reply = time.monotonic() - job.began, job.reader.read(update)
        if isinstance(reply, Exception):
            error = Refusal(500, str(reply)) if isinstance(reply, NotFiniteError) else reply
            return self._end(job.ticket, error, "error")
        if not job.has_begun:
            job.has_begun = True
            self._metrics.first_token.observe(seconds)
        if reply and self._release(update.id):
            self._metrics.count(reply, seconds)
        if reply or update.request.streamed:
            text = job.reader.rest if reply else job.reader.text.take()
            span = range(job.sent, len(reply.tokens if reply else update.tokens))
            job.sent = span.stop
            job.ticket.post(Piece(job.choice, text, update, span, reply))
