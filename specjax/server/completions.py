"""`/v1/completions`, which continues text as it stands."""

import codecs
import collections
from typing import Any

from specjax.server.answer import LEAST_LOGPROB, Answer
from specjax.server.bodies import CompletionBody
from specjax.server.driver import Piece
from specjax.server.errors import Refusal

_DEFAULT_TOKENS = 16  # OpenAI's


class Completion(Answer):
    prefix, objects = "cmpl", ("text_completion", "text_completion")
    _body: CompletionBody

    @property
    def count(self) -> int:
        return len(self._prompts) * self._body.n

    @property
    def _prompts(self) -> list[Any]:
        given = self._body.prompt
        return (
            given
            if isinstance(given, list) and given and not isinstance(given[0], int)
            else [given]
        )

    def prepare(self) -> None:
        body, scores = self._body, self._body.logprobs is not None
        self._discards, self._offsets = body.max_tokens == 0, collections.Counter[int]()
        self._decoders = collections.defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        if self._discards and not body.echo:
            raise Refusal(400, "With a max_tokens of 0, only echo gives any text.", "max_tokens")
        options = self._options | {"raw": True, "logprobs": scores, "top_logprobs": body.logprobs}
        options["max_new_tokens"] = 1 if self._discards else body.max_tokens or _DEFAULT_TOKENS
        self._ask(self._prompts, options | {"prompt_logprobs": scores and body.echo})

    def _choice(self, piece: Piece) -> dict[str, Any] | None:
        body, update, text = self._body, piece.update, "" if self._discards else piece.text
        scored: list[tuple[int, float | None, dict[int, float]]] = []
        if body.echo and not piece.span.start:
            given, prompt = self._prompts[piece.choice // body.n], update.request.prompt
            text = (given if isinstance(given, str) else self._tokenizer.spell(given)) + text
            ranks = zip(prompt[1:], update.prompt_ranks, strict=False)
            scored = [
                (prompt[0], None, {}),
                *((token, rank.logprob, rank.top) for token, rank in ranks),
            ]
        if not (text or piece.reply or body.logprobs is not None):
            return None
        for index in () if self._discards else piece.span:
            logprob, top = update.ranks[index] if body.logprobs else (update.logprobs[index], {})
            scored.append((update.tokens[index], logprob, top))
        return {
            "text": text,
            "logprobs": None if body.logprobs is None else self._logprobs(piece.choice, scored),
            "finish_reason": piece.reply
            and ("length" if self._discards else piece.reply.finish_reason),
        }

    def _echoes(self, choice: int, first: str) -> bool:
        """Whether the prompt's first token is in the text, as an added BOS is not."""
        given = self._prompts[choice // self._body.n]
        return first != self._tokenizer.bos or not isinstance(given, str) or given.startswith(first)

    def _logprobs(
        self, choice: int, scored: list[tuple[int, float | None, dict[int, float]]]
    ) -> dict[str, list[Any]]:
        """The likeliest tokens always include the one in the text."""
        found = {name: [] for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}
        for token, logprob, top in scored:
            text, named = self._tokenizer.piece(token), None
            if logprob is not None:
                logprob, named = max(logprob, LEAST_LOGPROB), {}
                for other, value in (top | {token: logprob}).items():
                    named.setdefault(self._tokenizer.piece(other), max(value, LEAST_LOGPROB))
            row = text, logprob, named, self._offsets[choice]
            for column, value in zip(found.values(), row, strict=True):
                column.append(value)
            if logprob is not None or self._echoes(choice, text):
                spelled = self._decoders[choice].decode(self._tokenizer.bytes_of(token))
                self._offsets[choice] += len(spelled)
        return found
