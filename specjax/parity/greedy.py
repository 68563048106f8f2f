"""Greedy replies against a baseline's, token by token."""

from collections.abc import Callable, Sequence

import numpy as np

from specjax.parity.result import Check, Difference
from specjax.parity.tolerance import Tolerance
from specjax.parity.trace import Trace
from specjax.serving.reply import Reply

# Each costs a prefill and the rest of a reply.
_MOST_RESTARTS = 8


def check_greedy(
    answer: Callable[[Sequence[int], int], Reply],
    traces: Sequence[Trace],
    limits: Sequence[int],
    tolerance: Tolerance,
    against: str,
    spell: Callable[[int], str],
) -> list[Check]:
    """The tokens and their log-probabilities. `answer` takes a prompt and a limit on new tokens.

    After a tie, the engine goes on from the baseline's token, so the rest is compared too.
    """
    differences, errors, compared = [], [], 0
    allowed = tolerance.rerouted(sum(len(trace.reply) for trace in traces))
    for number, (trace, limit) in enumerate(zip(traces, limits, strict=True)):
        expected, index = trace.reply.tolist(), 0
        for _ in range(1 + _MOST_RESTARTS):
            reply = answer([*trace.prompt.tolist(), *expected[:index]], limit - index)
            # The end of a reply counts as a token.
            pairs = zip([*reply.tokens, None], [*expected[index:], None], strict=False)
            parting = next(((i, *pair) for i, pair in enumerate(pairs) if len({*pair}) > 1), None)
            same = parting[0] if parting else len(reply.tokens)
            errors.append(np.abs((reply.logprobs or [])[:same] - trace.logprobs[index:][:same]))
            index += same
            if parting is None:
                break
            _, ours, theirs = parting
            margin = np.inf if ours is None or theirs is None else trace.margin(index, ours)
            kind = "tie" if margin <= tolerance.margin else "fault"
            if kind == "fault" and allowed and np.isfinite(margin):
                kind, allowed = "routing", allowed - 1
            text, due = (None if token is None else spell(token) for token in (ours, theirs))
            differences.append(Difference(number, index, ours, theirs, text, due, margin, kind))
            index = min(index + 1, len(expected))
            if kind == "fault" or index == len(expected):
                break
        compared += index
    return [
        Check.of_tokens("greedy tokens", against, compared, differences, tolerance.margin),
        _check_logprobs(np.concatenate(errors), tolerance, against),
    ]


def _check_logprobs(errors: np.ndarray, tolerance: Tolerance, against: str) -> Check:
    """These come from the drafter's own trees, and show a fault that tips no token."""
    past = int(np.sum(~(errors <= tolerance.logprob)))
    largest = float(errors.max(initial=0.0))
    summary = f"largest error {largest:.2g} in {len(errors)} tokens, limit {tolerance.logprob:.2g}"
    return Check(
        "log-probabilities",
        against,
        past <= tolerance.rerouted(len(errors)),
        summary + f"; {past} past it" * bool(past),
        {"tokens": len(errors), "largest_error": largest, "limit": tolerance.logprob},
    )
