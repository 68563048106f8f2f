"""From the scheduler's reports to text and replies. Stop strings are found here."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence

from specjax.errors import NotFiniteError
from specjax.serving.options import Options
from specjax.serving.reply import Reply
from specjax.serving.scheduler import Reports, Request, Scheduler, Update, in_order
from specjax.text import TextStream, Tokenizer


def text_stream(tokenizer: Tokenizer, options: Options) -> TextStream:
    decode = functools.partial(tokenizer.decode, skip_special=options.skip_special_tokens)
    return TextStream(decode, options.stop)


def replies(
    reports: Reports, tokenizer: Tokenizer
) -> Generator[Reply | NotFiniteError, None, None]:
    """In the order of the jobs."""

    def as_they_end() -> Iterator[tuple[int, Reply | NotFiniteError]]:
        readers: dict[int, _Reader] = {}
        for report in reports:
            if report.number not in readers:
                readers[report.number] = _Reader(report.job, tokenizer)
            if reply := readers[report.number].read(report):
                del readers[report.number]
                yield report.number, reply

    with contextlib.closing(reports):
        yield from in_order(as_they_end())


def raising(found: Generator[Reply | NotFiniteError, None, None]) -> Iterator[Reply]:
    with contextlib.closing(found):
        for reply in found:
            if isinstance(reply, NotFiniteError):
                raise reply
            yield reply


def pieces(
    scheduler: Scheduler, job: Request, tokenizer: Tokenizer
) -> Generator[str, None, Reply | None]:
    """One job's text as the rounds produce it, and then its reply."""
    job.streamed, reader, reply = True, _Reader(job, tokenizer), None
    with contextlib.closing(scheduler.run([job])) as reports:
        for report in reports:
            if reply := reader.read(report):
                break
            if piece := reader.text.take():
                yield piece
    if isinstance(reply, NotFiniteError):
        raise reply
    if reader.rest:
        yield reader.rest
    return reply


class _Reader:
    """Follows one job. `rest` is the text that had not been taken when it ended."""

    def __init__(self, job: Request, tokenizer: Tokenizer) -> None:
        self.text, self.rest = text_stream(tokenizer, job.options), ""
        self._lengths: list[int] = []  # of the text, after each token

    def read(self, report: Update) -> Reply | NotFiniteError | None:
        """Take in the new tokens. Returns the reply if they end it."""
        while len(self._lengths) < len(report.tokens) and not self.text.stopped:
            self.text.push(report.tokens[len(self._lengths)])
            self._lengths.append(len(self.text.text))
        if not (self.text.stopped or report.done):
            return None
        report.job.cancelled = True
        self.rest = self.text.finish()

        options, seconds = report.job.options, report.seconds
        tokens, rounds = report.tokens[: len(self._lengths)], report.rounds
        if surplus := len(report.tokens) - len(tokens):  # A stop string ended in the last round.
            rounds = [*rounds[:-1], rounds[-1] - surplus]
        has_stopped = self.text.stopped or tokens[-1] in options.eos_token_id
        reply = Reply(
            tokens=tokens,
            text=self.text.text,
            finish_reason="stop" if has_stopped else "length",
            logprobs=report.logprobs[: len(tokens)] if options.logprobs else None,
            rounds=rounds,
            tokens_per_round=sum(rounds) / len(rounds) if rounds else 0.0,
            tokens_per_second=sum(rounds) / seconds["decode"] if rounds else 0.0,
            prompt_length=len(report.job.prompt),
            seed=options.seed,
            compile_seconds=seconds["compile"],
            prefill_seconds=seconds["prefill"],
            decode_seconds=seconds["decode"],
            text_by_round=self._split(rounds),
        )
        return NotFiniteError(reply) if math.isnan(report.logprobs[len(tokens) - 1]) else reply

    def _split(self, rounds: Sequence[int]) -> list[str]:
        *counts, _ = itertools.accumulate(rounds, initial=1)
        cuts = [0, *(self._lengths[count - 1] for count in counts), None]
        return [self.text.text[start:end] for start, end in itertools.pairwise(cuts)]
