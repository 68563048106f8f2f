"""Chimeras: draft nodes that splice one future onto another.

A node is one if the target, at temperature 1, finds its token unlikely after its parent and
plausible after another node of the parent's depth. The idea is that of Multi-Future Drafting; the
thresholds and the rule of equal depth are our reading of it.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.core.interfaces import Cache
from specjax.core.tree import Path, Tree, pick
from specjax.engine import Engine
from specjax.evaluation.recording import Recording, capacity_for, record
from specjax.evaluation.replay import Replayer
from specjax.serving.programs import empty_cache
from specjax.serving.state import FlatModules

UNLIKELY, PLAUSIBLE = 0.01, 0.1
_SMALLEST_PASS = 64


class Count(NamedTuple):
    """The numbers of chimeras and of draft nodes. The anchor is not counted."""

    chimeras: int = 0
    nodes: int = 0

    @staticmethod
    def pooled(counts: Iterable["Count"]) -> "Count":
        return Count(*map(sum, zip(*counts, strict=True)))

    @property
    def rate(self) -> float | None:
        return self.chimeras / self.nodes if self.nodes else None


def detect(
    tree: Tree, logits: Float[Array, "batch nodes vocabulary"]
) -> Bool[Array, "batch nodes"]:
    """Which nodes are chimeras, given the logits of the tree's verification."""
    live, depths = tree.live(), tree.depths()
    # Entry [j, i] is the chance of node i's token after node j.
    scores = jnp.take_along_axis(logits, tree.tokens[:, None], axis=-1, mode="clip")
    chance = jnp.exp(scores - jax.nn.logsumexp(logits, axis=-1, keepdims=True))
    own = jnp.diagonal(pick(chance, tree.parents), axis1=1, axis2=2)
    could_be_parent = live[:, :, None] & (depths[:, :, None] == depths[:, None] - 1)
    fits_elsewhere = jnp.any(could_be_parent & (chance >= PLAUSIBLE), axis=1)
    return live & (depths >= 2) & (own < UNLIKELY) & fits_elsewhere


def in_answer(
    engine: Engine, prompt: Sequence[int], answer: Sequence[int], seed: int, **options: Any
) -> Count:
    """Count chimeras over all rounds of an answer that this seed and these options gave."""
    recording = record(engine, [prompt], engine.drafter.taps, seed, answers=[answer], **options)
    verifier = _Verifier(engine, engine.nodes, [*prompt, *answer])
    drafts = Replayer(engine, recording).drafts(0)
    return Count.pooled(verifier.count(draft.anchor, draft.tree) for draft in drafts)


def at_anchors(
    engines: Sequence[Engine], recording: Recording, anchors: Sequence[tuple[int, int]]
) -> list[list[Count]]:
    """Count chimeras in each engine's tree at each anchor, a pair of text and position.

    The engines share the target's cache of each text, and one compiled verification.
    """
    replayers = [Replayer(engine, recording) for engine in engines]
    nodes, found = max(engine.nodes for engine in engines), [[] for _ in engines]
    for index in sorted({index for index, _ in anchors}):
        verifier = _Verifier(engines[0], nodes, recording.tokens[recording.span(index)].tolist())
        for anchor in sorted(position for text, position in anchors if text == index):
            for arm, replayer in enumerate(replayers):
                found[arm].append(verifier.count(anchor, replayer.tree_at(index, anchor)))
    return found


def sample_anchors(recording: Recording, count: int) -> list[tuple[int, int]]:
    """A fixed, uniform sample of the texts and positions at which a round could begin."""
    bounds = zip(recording.prompt_lengths.tolist(), recording.lengths.tolist(), strict=True)
    places = [
        (text, at) for text, (first, end) in enumerate(bounds) for at in range(first, end - 1)
    ]
    return sorted(places[i] for i in np.random.default_rng(0).permutation(len(places))[:count])


class _Verifier:
    """Verifies trees of up to `nodes` draft nodes along a text, at anchors in rising order."""

    def __init__(self, engine: Engine, nodes: int, text: Sequence[int]) -> None:
        self._target, self._text = FlatModules.of((engine.target,)), text
        self._rows, self._cached = max(nodes + 1, _SMALLEST_PASS), 0
        self._cache = empty_cache(self._target, capacity_for(len(text)))

    def count(self, anchor: int, tree: Tree) -> Count:
        while self._cached < anchor:
            piece = np.array([self._text[self._cached : anchor][: self._rows]], np.int32)
            size = piece.shape[1]
            chain = self._widened(piece, np.arange(size, dtype=np.int32)[None] - 1, size)
            _, self._cache = _pass(self._target, self._cache, chain, chain.size)
            self._cached += size
        tokens, parents, size = jax.device_get(tree)
        tree = self._widened(tokens, parents, int(size[0]))
        hidden, self._cache = _pass(self._target, self._cache, tree, np.zeros(1, np.int32))
        return Count(int(_chimeras(self._target, tree, hidden)), int(size[0]) - 1)

    def _widened(
        self, tokens: Int[np.ndarray, "1 nodes"], parents: Int[np.ndarray, "1 nodes"], size: int
    ) -> Tree:
        padding = ((0, 0), (0, self._rows - tokens.shape[1]))
        parts = np.pad(tokens, padding), np.pad(parents, padding), np.array([size], np.int32)
        return Tree(*jax.device_put(parts))


@functools.partial(jax.jit, donate_argnames="cache")
def _pass(
    flat: FlatModules, cache: Cache, tree: Tree, keep: Int[Array, " 1"]
) -> tuple[Float[Array, "1 nodes hidden"], Cache]:
    """Verify a tree, and commit its first `keep` nodes, which must form a chain."""
    (target,) = flat.modules()
    features, pending = target(tree, cache)
    return features.hidden, target.commit(cache, pending, Path(tree.parents + 1, keep))


@jax.jit
def _chimeras(
    flat: FlatModules, tree: Tree, hidden: Float[Array, "1 nodes hidden"]
) -> Int[Array, ""]:
    return detect(tree, flat.modules()[0].logits(hidden, tree.size)).sum()
