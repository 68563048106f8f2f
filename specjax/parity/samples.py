"""Sampled replies against the probabilities that a baseline gives each of their tokens.

The options are applied here in NumPy, apart from `specjax.core.sampling`, so that its faults show.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from specjax.core.sampling import Sampler, gumbel_noise
from specjax.parity import passes
from specjax.parity.evidence import FALSE_ALARM_RATE, Evidence
from specjax.parity.result import Check, Difference
from specjax.parity.tolerance import Tolerance
from specjax.parity.trace import fed_text, log_softmax
from specjax.serving.options import Options
from specjax.serving.programs import Programs
from specjax.serving.reply import Reply

_noise = jax.jit(gumbel_noise, static_argnums=2)


class Sample(NamedTuple):
    """A reply to the prompt of this number."""

    number: int
    prompt: list[int]
    options: Options
    reply: Reply


def check_samples(
    samples: Iterable[Sample],
    baseline: Programs,
    nodes: int,
    tolerance: Tolerance,
    against: str,
    spell: Callable[[int], str],
    random: np.random.Generator,
) -> list[Check]:
    """Whether each token is the one that its seed calls for, and whether all are likely together.

    The first finds the smallest fault but trusts the noise, which the second does not.
    """
    evidence, differences, count = Evidence(random), [], 0
    for number, prompt, options, reply in samples:
        seed = Sampler.create([reply.seed]).seed
        text = fed_text(np.array(prompt), np.array(reply.tokens))
        rows = itertools.islice(passes.walk(baseline, nodes, text), len(prompt) - 1, None)
        for index, (token, (_, logits)) in enumerate(zip(reply.tokens, rows, strict=True)):
            is_repeat = np.zeros(len(logits), bool)
            is_repeat[reply.tokens[:index]] = True
            # The check of the layers says where a logit stopped being a number.
            scores = scaled_scores(np.nan_to_num(logits), prompt, is_repeat, options)
            is_kept = scores >= cutoff(scores, options)
            if is_kept[token]:  # Whether rounding explains any other is decided below.
                evidence.add(scores[is_kept], is_repeat[is_kept], int(is_kept[:token].sum()))
            position = np.array([[len(prompt) + index]], np.int32)
            noisy = scores + np.asarray(_noise(seed, position, len(logits)))[0, 0]
            due = int(np.where(is_kept, noisy, -np.inf).argmax())
            if token != due:
                penalty = max(options.repetition_penalty, 1 / options.repetition_penalty)
                margin = _margin(scores, noisy, token, options) * options.temperature / penalty
                kind = "tie" if margin <= tolerance.margin else "fault"
                found = number, index, token, due, spell(token), spell(due), margin, kind
                differences.append(Difference(*found, seed=reply.seed))
        count += len(reply.tokens)

    if sum(difference.kind == "fault" for difference in differences) <= tolerance.rerouted(count):
        differences = [d._replace(kind="routing") if d.kind == "fault" else d for d in differences]
    p_value = evidence.p_value
    return [
        Check.of_tokens("seeded samples", against, count, differences, tolerance.margin),
        Check(
            "sampled distribution",
            against,
            p_value > FALSE_ALARM_RATE,
            f"p = {p_value:.2g} on {count} tokens, false-alarm rate {FALSE_ALARM_RATE:g}",
            {"tokens": count, "p_value": p_value, "false_alarm_rate": FALSE_ALARM_RATE},
        ),
    ]


def scaled_scores(
    logits: Float[np.ndarray, " vocabulary"],
    prompt: Sequence[int],
    is_repeat: Bool[np.ndarray, " vocabulary"],
    options: Options,
) -> Float[np.ndarray, " vocabulary"]:
    """After the penalties and the temperature. `is_repeat` marks the reply's tokens so far."""
    scores, is_seen = logits.astype(np.float64), is_repeat.copy()
    penalty = options.repetition_penalty
    is_seen[prompt] = True
    scores[is_seen] *= np.where(scores[is_seen] > 0, 1 / penalty, penalty)
    scores[is_repeat] -= options.presence_penalty
    return scores / options.temperature


def cutoff(scores: Float[np.ndarray, " vocabulary"], options: Options, slack: float = 0.0) -> float:
    """The least score that the filters keep.

    With `slack`, the least that they may keep if gaps between scores are off by that much; with a
    negative one, the least that they keep all the same.
    """
    least = scores.max() + np.log(options.min_p) if options.min_p else -np.inf
    if options.top_k or options.top_p < 1:
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[: options.top_k or None][-1]]
        if options.top_p < 1:
            reached = np.cumsum(np.exp(log_softmax(ranked)))
            odds = options.top_p / (1 - options.top_p) * np.exp(slack)
            ranked = ranked[: np.searchsorted(reached, odds / (1 + odds)) + 1]
        least = max(least, ranked[-1])
    return float(least - slack)


def _margin(scores: np.ndarray, noisy: np.ndarray, token: int, options: Options) -> float:
    """The least error in the gaps between scores that could make `token` win, to within 10%."""

    def could_win(slack: float) -> bool:
        rivals = noisy[scores >= cutoff(scores, options, -slack)]
        is_possible = scores[token] >= cutoff(scores, options, slack)
        return is_possible and noisy[token] + slack >= rivals.max(initial=-np.inf)

    low, high = 1e-9, 500.0
    if not could_win(high):
        return np.inf
    while high > 1.1 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if could_win(middle) else (middle, high)
    return low
