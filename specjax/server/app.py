"""The routes, and the guards in front of them."""

import asyncio
import contextlib
import dataclasses
import functools
import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from specjax.engine import Engine
from specjax.server import bodies
from specjax.server.answer import Answer
from specjax.server.chat import Chat
from specjax.server.completions import Completion
from specjax.server.driver import Driver, Ticket
from specjax.server.errors import Refusal, report
from specjax.server.metrics import Metrics

_BODY_SECONDS = 60
_Endpoint = Callable[[Request], Awaitable[Response]]


@dataclasses.dataclass
class Service:
    """An engine under a model's `name`. Without an `api_key`, it answers only this machine."""

    engine: Engine
    name: str
    api_key: str | None
    max_requests: int
    max_body_bytes: int

    def __post_init__(self) -> None:
        self._metrics, self._created = Metrics(), int(time.time())
        self._driver = Driver(self.engine, self._metrics, self.max_requests)
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self) -> Starlette:
        @contextlib.asynccontextmanager
        async def lifespan(_: Starlette) -> AsyncIterator[None]:
            with self._driver.running():
                yield

        async def unrouted(_: Request, error: Any) -> Response:
            return _failure(Refusal(error.status_code, f"{error.detail}."), error.headers)

        chat = functools.partial(self._answer, Chat, bodies.ChatBody)
        completion = functools.partial(self._answer, Completion, bodies.CompletionBody)
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._guarded(self._report)),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._models)),
            Route("/v1/chat/completions", self._guarded(chat), methods=["POST"]),
            Route("/v1/completions", self._guarded(completion), methods=["POST"]),
        ]
        return Starlette(
            routes=routes, lifespan=lifespan, exception_handlers={HTTPException: unrouted}
        )

    def _guarded(self, endpoint: _Endpoint) -> _Endpoint:
        async def guarded(request: Request) -> Response:
            try:
                self._check_caller(request)
                response = await endpoint(request)
            except ClientDisconnect:
                response = Response(status_code=499)
            except Exception as error:
                response = _failure(error)
            self._metrics.responses.labels(response.status_code).inc()
            return response

        return guarded

    def _check_caller(self, request: Request) -> None:
        """A page in a browser can reach the loopback too, but names its own site in a header."""
        if self.api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(
                given.strip().encode("latin-1"), self.api_key.encode()
            )
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "The API key is missing or wrong. Send it as a bearer token.")
        elif not all(
            _is_local(prefix + request.headers[name])
            for name, prefix in (("host", "//"), ("origin", ""))
            if name in request.headers
        ):
            raise Refusal(403, "To answer for another host or site, the server needs --api-key.")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.name, self.name.rstrip("/").rpartition("/")[2]):
            raise Refusal(404, f"This server has only the model {self.name}.", "model")

    async def _health(self, _: Request) -> Response:
        is_alive = self._driver.is_alive
        return _json({"status": "ok" if is_alive else "failed"}, 200 if is_alive else 503)

    async def _report(self, _: Request) -> Response:
        content = prometheus.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._check_model(name := request.path_params.get("name"))
        model = {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "specjax",
        }
        model["max_model_len"] = self.engine.max_length
        return _json(model if name else {"object": "list", "data": [model]})

    async def _answer(
        self, kind: type[Answer], fields: type[bodies.Body], request: Request
    ) -> Response:
        try:
            content = await asyncio.wait_for(self._content(request), _BODY_SECONDS)
        except TimeoutError:
            raise Refusal(408, f"The body took over {_BODY_SECONDS} seconds to come.") from None
        body = await run_in_threadpool(bodies.parse, fields, content)
        self._check_model(body.model)
        answer = kind(self.engine, self.name, body)
        self._driver.check_room(answer.count)
        await run_in_threadpool(answer.prepare)
        ticket = self._driver.submit(answer.requests)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request, ticket)))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            events = _events(
                answer, ticket, bool(body.stream_options and body.stream_options.include_usage)
            )
            return StreamingResponse(
                events, 200, {"cache-control": "no-cache"}, "text/event-stream"
            )
        choices = {piece.choice: answer.choice(piece) async for piece in ticket}
        return _json(answer.response([choices[n] for n in sorted(choices)], with_usage=True))

    async def _content(self, request: Request) -> bytes:
        content, stated = bytearray(), int(request.headers.get("content-length", 0))
        if stated <= self.max_body_bytes:
            async for chunk in request.stream():
                content += chunk
                if len(content) > self.max_body_bytes:
                    break
        if max(stated, len(content)) > self.max_body_bytes:
            raise Refusal(413, f"The body is past the limit of {self.max_body_bytes} bytes.")
        return bytes(content)

    async def _watch(self, request: Request, ticket: Ticket) -> None:
        """A disconnection comes when the client leaves, and when the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._driver.abandon(ticket)


async def _events(answer: Answer, ticket: Ticket, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for piece in ticket:
            if choice := answer.choice(piece):
                yield f"data: {json.dumps(answer.response([choice], with_usage=False))}\n\n"
        if with_usage:
            yield f"data: {json.dumps(answer.response([], with_usage=True))}\n\n"
    except Exception as error:
        yield f"data: {json.dumps(report(error)[1])}\n\n"
    yield "data: [DONE]\n\n"


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


def _failure(error: Exception, headers: Any = None) -> Response:
    status, content = report(error)
    usual = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return _json(content, status, headers or usual.get(status))


def _is_local(url: str) -> bool:
    try:
        host = urlsplit(url).hostname
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
