"""What chats and completions share: their requests, their envelope and their usage."""

import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from specjax.engine import Engine
from specjax.server.bodies import Body
from specjax.server.driver import Piece
from specjax.serving.reply import Reply
from specjax.serving.request import Request

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Answer:
    """One HTTP request. A subclass makes its `requests`, and a choice from each piece."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a whole response, and of a streamed one

    def __init__(self, engine: Engine, model: str, body: Body) -> None:
        self._engine, self._body, self._tokenizer = engine, body, engine.model.tokenizer
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.objects[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._options = body.options(engine.model.defaults.options)
        self._replies: dict[int, Reply] = {}
        self._discards = False  # whether the replies count for nothing
        self.requests: list[Request] = []

    @property
    def count(self) -> int:
        """The number of choices."""
        return self._body.n

    def prepare(self) -> None:
        """Make and check the requests, which may take a while."""
        raise NotImplementedError

    def choice(self, piece: Piece) -> dict[str, Any] | None:
        """None if there is nothing to say."""
        if piece.reply:
            self._replies[piece.choice] = piece.reply
        return (found := self._choice(piece)) and {"index": piece.choice, **found}

    def response(self, choices: Sequence[Any], *, with_usage: bool) -> dict[str, Any]:
        usage = {"usage": self._usage()} if with_usage else {}
        return {**self._head, "choices": choices, **usage}

    def _choice(self, piece: Piece) -> dict[str, Any] | None:
        raise NotImplementedError

    def _ask(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Each prompt has `n` choices, of which number `i` has `seed + i`."""
        resolved = self._engine.resolve(options)
        for prompt in prompts:
            first = self._engine.request(prompt, options, resolved)
            for number in range(self._body.n):
                own = dataclasses.replace(first.options, seed=(resolved.seed + number) % 2**64)
                request = dataclasses.replace(first, options=own, streamed=self._body.stream)
                self.requests.append(request)

    def _usage(self) -> dict[str, Any]:
        firsts = [reply for number, reply in self._replies.items() if not number % self._body.n]
        prompt = sum(reply.prompt_length for reply in firsts)
        new = 0 if self._discards else sum(len(reply.tokens) for reply in self._replies.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }
