"""From the scheduler's updates to text and replies. Stop strings are found here."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence

from specjax.errors import NotFiniteError, SpecjaxError
from specjax.serving.options import Options
from specjax.serving.reply import Reply
from specjax.serving.request import Request, Update, in_order
from specjax.serving.scheduler import Scheduler
from specjax.sharding.hosts import check_same
from specjax.text import TextStream, Tokenizer


def text_stream(tokenizer: Tokenizer, options: Options) -> TextStream:
    decode = functools.partial(tokenizer.decode, skip_special=options.skip_special_tokens)
    return TextStream(decode, options.stop)


def replies(
    scheduler: Scheduler,
    requests: Sequence[Request],
    tokenizer: Tokenizer,
    batch_size: int | None = None,
    *,
    return_errors: bool = False,
) -> Iterator[Reply | SpecjaxError]:
    """In the order of the requests. A `batch_size` that does not fit is refused at once."""
    check_same([batch_size, *requests], "requests", scheduler.programs.mesh)
    batches = scheduler.footprint.plan(requests, batch_size)

    def as_they_end() -> Generator[tuple[Request, Reply | SpecjaxError], None, None]:
        for size, group in batches:
            unread, readers = set(group), {}
            with contextlib.closing(scheduler.run(group, size)) as updates:
                for update in updates:
                    if (request := update.request) in unread:
                        unread.remove(request)
                        readers[request] = Detokenizer(request, tokenizer)
                    if request in readers and (reply := readers[request].read(update)):
                        scheduler.cancel(update.id)
                        del readers[request]
                        yield request, reply

    def ordered() -> Iterator[Reply | SpecjaxError]:
        with contextlib.closing(as_they_end()) as found:
            for reply in in_order(requests, found):
                yield reply if return_errors else answered(reply)

    return ordered()


def pieces(
    scheduler: Scheduler, request: Request, tokenizer: Tokenizer
) -> Generator[str, None, Reply | None]:
    """One request's text as the rounds produce it, and then its reply."""
    request.streamed, reader, reply = True, Detokenizer(request, tokenizer), None
    with contextlib.closing(scheduler.run([request])) as updates:
        for update in updates:
            if reply := reader.read(update):
                break
            if piece := reader.text.take():
                yield piece
    reply = reply and answered(reply)
    if reader.rest:
        yield reader.rest
    return reply


def answered(reply: Reply | SpecjaxError) -> Reply:
    if isinstance(reply, SpecjaxError):
        raise reply
    return reply


class Detokenizer:
    """Follows one request. `rest` is the text that had not been taken when it ended."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.text, self.rest = text_stream(tokenizer, request.options), ""
        self._tokens: list[int] = []
        self._lengths: list[int] = []  # of the text, after each token

    def read(self, update: Update) -> Reply | SpecjaxError | None:
        """Take in the new tokens. Returns the reply if they end it."""
        tokens = self._tokens
        if update.error:
            return update.error
        if update.tokens[: len(tokens)] != tokens[: len(update.tokens)]:
            raise SpecjaxError(
                "This request started over when its batch was interrupted, and a near-tie then "
                "changed its text. Ask again."
            )
        while len(tokens) < len(update.tokens) and not self.text.stopped:
            tokens.append(update.tokens[len(tokens)])
            self.text.push(tokens[-1])
            self._lengths.append(len(self.text.text))
        if not (self.text.stopped or update.done):
            return None
        self.rest = self.text.finish()

        options, seconds = update.request.options, update.seconds
        # The tokens after each pass. A stop string may have ended the text before the last.
        totals = list(itertools.accumulate(update.rounds, initial=1))
        totals = [*totals[: bisect.bisect_left(totals, len(tokens))], len(tokens)]
        rounds = [after - before for before, after in itertools.pairwise(totals)]
        cuts = [0, *(self._lengths[total - 1] for total in totals[:-1]), None]
        has_stopped = self.text.stopped or tokens[-1] in options.eos_token_id
        has_top, prompt = options.top_logprobs, update.prompt_ranks
        prompt = prompt if options.prompt_logprobs else None
        reply = Reply(
            tokens=tokens,
            text=self.text.text,
            finish_reason="stop" if has_stopped else "length",
            logprobs=update.logprobs[: len(tokens)] if options.logprobs else None,
            rounds=rounds,
            tokens_per_round=sum(rounds) / len(rounds) if rounds else 0.0,
            tokens_per_second=sum(rounds) / seconds["decode"] if rounds else 0.0,
            prompt_length=len(update.request.prompt),
            seed=options.seed,
            compile_seconds=seconds["compile"],
            prefill_seconds=seconds["prefill"],
            decode_seconds=seconds["decode"],
            text_by_round=[self.text.text[start:end] for start, end in itertools.pairwise(cuts)],
            cached_tokens=update.cached,
            top_logprobs=[each.top for each in update.ranks[: len(tokens)]] if has_top else None,
            prompt_logprobs=None if prompt is None else [each.logprob for each in prompt],
            prompt_top_logprobs=[e.top for e in prompt] if has_top and prompt is not None else None,
        )
        return NotFiniteError(reply) if math.isnan(update.logprobs[len(tokens) - 1]) else reply
