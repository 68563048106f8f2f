"""Times engines in turn on the same prompts, so that a drifting machine is fair to all."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from specjax.engine import Engine
from specjax.evaluation.recording import Recording
from specjax.serving.reply import Reply

# A timing decodes only the beginnings of answers, so that a few seconds hold several prompts.
_TIMED_TOKENS, _PLAIN_TOKENS = 48, 24

_Result = TypeVar("_Result")


class Timing(NamedTuple):
    """Real decoding of a few prompts, and on how many of them it agreed with a replay."""

    round_seconds: float | None
    plain_token_seconds: float | None
    prompts: int
    same_text: int
    same_rounds: int

    def speedup(self, tokens_per_round: float | None) -> float | None:
        return _ratio(tokens_per_round, _ratio(self.round_seconds, self.plain_token_seconds))


def in_turn(
    engines: Sequence[Engine], turn: int, work: Callable[[Engine], _Result]
) -> list[_Result]:
    """Run `work` on each engine. The order rotates with `turn`, to cancel drift in speed."""
    order = np.roll(range(len(engines)), -turn).tolist()
    results = {index: work(engines[index]) for index in order}
    return [results[index] for index in range(len(engines))]


def time_rounds(
    engine: Engine,
    plain: Engine,
    recording: Recording,
    replayed: Sequence[Sequence[int]],
    seconds: float,
    seed: int,
    options: dict[str, Any],
) -> Timing:
    """Both engines decode recorded prompts in turn, until the drafter's rounds fill `seconds`."""

    def decode(arm: Engine, index: int) -> Reply:
        limit = min(_PLAIN_TOKENS if arm is plain else _TIMED_TOKENS, len(recording.answer(index)))
        request = options | {"seed": (seed + index) % 2**64, "max_new_tokens": limit}
        return arm.generate(recording.prompt(index), **request)

    for arm in (engine, plain):  # A program's first run is slow.
        arm.generate([0], max_new_tokens=3, eos_token_id=[])
    drafted, undrafted, same_text, same_rounds = [], [], 0, 0
    for turn, index in enumerate(np.random.default_rng(0).permutation(len(replayed)).tolist()):
        reply, plain_reply = in_turn((engine, plain), turn, functools.partial(decode, index=index))
        drafted.append(reply)
        undrafted.append(plain_reply)
        answer = recording.answer(index)[:_TIMED_TOKENS]
        ends = np.unique(np.minimum(np.cumsum([0, *replayed[index]]), len(answer) - 1))
        same_text += reply.tokens == answer
        same_rounds += reply.rounds == np.diff(ends).tolist()
        if sum(reply.decode_seconds for reply in drafted) >= seconds:
            break
    paces = _seconds_per_round(drafted), _seconds_per_round(undrafted)
    return Timing(*paces, len(drafted), same_text, same_rounds)


def _seconds_per_round(replies: Sequence[Reply]) -> float | None:
    return _ratio(sum(r.decode_seconds for r in replies), sum(len(r.rounds) for r in replies))


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
