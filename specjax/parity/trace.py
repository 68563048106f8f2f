"""What one implementation computed on one text, and how far two of them are apart."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# Whole streams and logits take megabytes for each position, so only some positions keep them.
PROBES = 48
CANDIDATES = 16


class Trace(NamedTuple):
    """A prompt and its reply.

    At the probed positions, `streams` holds the embedding and then what leaves each layer. For each
    token of the reply, `candidates` are the likeliest tokens in its place, best first, `scores`
    their log-probabilities, and `logprobs` the token's own.
    """

    prompt: Int[np.ndarray, " prompt"]
    reply: Int[np.ndarray, " reply"]
    streams: Float[np.ndarray, "probes depth hidden"]
    logits: Float[np.ndarray, "probes vocabulary"]
    candidates: Int[np.ndarray, "reply candidates"]
    scores: Float[np.ndarray, "reply candidates"]
    logprobs: Float[np.ndarray, " reply"]

    def margin(self, index: int, token: int) -> float:
        """How far `token` is from the reply's own, in logits. Of an unlikely token, the least."""
        place = np.flatnonzero(self.candidates[index] == token)
        return abs(float(self.logprobs[index] - self.scores[index, place[0] if len(place) else -1]))


def fed_text(prompt: np.ndarray, reply: np.ndarray) -> Int[np.ndarray, " length"]:
    """What a model processes in writing the reply, which is all but the last token."""
    return np.concatenate([prompt, reply[:-1]])


def probes(length: int) -> Int[np.ndarray, " probes"]:
    """Evenly spread, with the first position and the last."""
    return np.linspace(0, length - 1, min(length, PROBES)).round().astype(int)


def make_trace(
    prompt: np.ndarray,
    reply: np.ndarray,
    streams: Float[np.ndarray, "probes depth hidden"],
    logits: dict[int, Float[np.ndarray, " vocabulary"]],
) -> Trace:
    """`logits` holds, by position, at least those of `wanted_logits`."""
    length, ranked = len(prompt) + len(reply) - 1, []
    for position, token in enumerate(reply, len(prompt) - 1):
        scores = log_softmax(logits[position])
        count = min(CANDIDATES, len(scores))
        best = np.argpartition(-scores, count - 1)[:count]
        best = best[np.argsort(-scores[best])]
        ranked.append((best, scores[best], scores[token]))
    probed = np.stack([logits[position] for position in probes(length)])
    return Trace(prompt, reply, streams, probed, *map(np.array, zip(*ranked, strict=True)))


def wanted_logits(prompt: np.ndarray, reply: np.ndarray) -> Int[np.ndarray, " wanted"]:
    length = len(prompt) + len(reply) - 1
    return np.union1d(probes(length), np.arange(len(prompt) - 1, length))


def log_softmax(logits: Float[np.ndarray, "*rows some"]) -> Float[np.ndarray, "*rows some"]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def stage_names(layers: int) -> list[str]:
    return ["embedding", *(f"layer {index}" for index in range(layers)), "head", "distribution"]


def errors(found: Trace, expected: Trace) -> Float[np.ndarray, "probes stages"]:
    """At each stage of `stage_names`. Whatever is not a number is infinitely wrong.

    A stream's error is relative to its length, the head's is the largest of any logit, and the
    distribution's is the total variation distance at temperature 1.
    """
    lengths = np.maximum(np.linalg.norm(expected.streams, axis=-1), 1e-20)
    streams = np.linalg.norm(found.streams - expected.streams, axis=-1) / lengths
    head = np.abs(found.logits - expected.logits).max(axis=-1)
    ours, theirs = (np.exp(log_softmax(trace.logits)) for trace in (found, expected))
    stacked = np.column_stack([streams, head, np.abs(ours - theirs).sum(axis=-1) / 2])
    return np.where(np.isnan(stacked), np.inf, stacked)
