"""A drafter's rounds on recorded text, exactly as decoding has them, without verifying a tree.

The target's choice at a node on the text is the text's next token, and other choices do not
matter. The target runs only for a drafter that reads its cache.
"""

import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt

from specjax.core import loop
from specjax.core.interfaces import Accepted, Cache, Features
from specjax.core.sampling import Sampler
from specjax.core.tree import Path, Tree, accept, pick, select_tree
from specjax.drafters.stepwise.base import Stepwise
from specjax.drafters.stepwise.descent import passes_of
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation.recording import Recording, capacity_for, feature_type, identity, record
from specjax.serving.state import FlatModules

__all__ = ["Recording", "ReplayedRound", "Replayer", "record", "replay"]

_OBSERVED = 16  # tokens per call of `observe`


class ReplayedRound(NamedTuple):
    """A round: the position of its anchor in the text, its tree, and the tokens that it emits."""

    anchor: int
    tree: Tree
    emitted: int


def replay(engine: Engine, recording: Recording) -> list[list[int]]:
    """`Reply.rounds` of each recorded prompt with this engine's drafter."""
    replayer = Replayer(engine, recording)
    return [replayer.rounds(index) for index in range(len(recording.lengths))]


class Replayer:
    """Replays one engine's drafter on a recording, with one compiled program for all texts."""

    def __init__(self, engine: Engine, recording: Recording) -> None:
        recorded, taps = recording.taps.tolist(), engine.drafter.taps
        if str(recording.target) != identity(engine):
            raise SpecjaxError("The recording is of another target or dtype. Record with this one.")
        if missing := sorted(set(taps) - set(recorded)):
            raise SpecjaxError(
                f"The drafter reads layers {missing}, and the recording has only {recorded}. "
                "Record again with those taps too."
            )
        self._recording, self._dtype = recording, feature_type(engine)
        self._models = FlatModules.of((engine.target, engine.drafter))
        self._drafter = engine.drafter
        self._capacity = capacity_for(int(recording.lengths.max()))
        self._hidden = engine.target.config.hidden_size
        self._columns = [*map(recorded.index, taps), len(recorded)]

    def rounds(self, index: int) -> list[int]:
        return self._run(index)[0].tolist()

    def rounds_and_passes(self, index: int) -> tuple[list[int], list[int]]:
        """Also return each round's drafter passes, which are 1 unless the drafter is stepwise."""
        rounds, (*_, passes) = self._run(index)
        return rounds.tolist(), passes[:, 0].tolist()

    def drafts(self, index: int) -> list[ReplayedRound]:
        """Every round of a text."""
        rounds, (*trees, _) = self._run(index)
        anchors = self._recording.prompt_lengths[index] + np.cumsum(rounds) - rounds
        return [
            ReplayedRound(
                int(anchor), Tree(*(jax.device_put(part[i]) for part in trees)), int(rounds[i])
            )
            for i, anchor in enumerate(anchors)
        ]

    def tree_at(self, index: int, anchor: int) -> Tree:
        """The tree that a round would have if it began at this position, before the last."""
        _, (*trees, _) = self._run(index, (anchor, anchor + 1))
        return Tree(*(jax.device_put(part[0]) for part in trees))

    def digest(self) -> str:
        """Changes with the texts and their sampling, and with the drafter's weights or program."""
        recording = self._recording
        program = _program.lower(*self._arguments(0), self._dtype).as_text()
        total = hashlib.sha256(f"{recording.target} {program}".encode())
        texts = recording.tokens, recording.lengths, recording.prompt_lengths, recording.samplers
        for array in (*texts, *jax.tree.leaves(self._drafter), self._drafter.taps):
            total.update(np.asarray(array).tobytes())
        return total.hexdigest()

    def _run(
        self, index: int, between: tuple[int, int] | None = None
    ) -> tuple[Int[np.ndarray, " rounds"], list[np.ndarray]]:
        found = _program(*self._arguments(index, between), self._dtype)
        count, rounds, trees = jax.device_get(found)
        return rounds[:count], [part[:count].copy() for part in trees]

    def _arguments(self, index: int, between: tuple[int, int] | None = None) -> tuple[Any, ...]:
        recording, span = self._recording, self._recording.span(index)
        length, prompt_length = recording.lengths[index], recording.prompt_lengths[index]
        tokens = np.zeros((1, self._capacity), np.int32)
        tokens[0, :length] = recording.tokens[span]
        shape = (1, self._capacity, len(self._columns), self._hidden)
        bits = np.zeros(shape, recording.features.dtype)
        if len(recording.taps):
            vectors = recording.features[span].reshape(length, -1, self._hidden)
            bits[0, :length] = vectors[:, self._columns]
        bounds = np.array([prompt_length, *(between or (prompt_length, length - 1))], np.int32)
        return self._models, recording.sampler(index), tokens, bits, bounds


@functools.partial(jax.jit, static_argnames="dtype")
def _program(
    models: FlatModules,
    sampler: Sampler,
    tokens: Int[Array, "1 capacity"],
    bits: UInt[Array, "1 capacity layers hidden"],
    bounds: Int[Array, " 3"],
    dtype: str,
) -> tuple[Int[Array, ""], Int[Array, " capacity"], tuple[Array, ...]]:
    """The number of rounds, what each emits, and the parts of their trees, and then passes.

    `bounds` is the prompt's length, the first anchor's position, and that of the last token.
    """
    target, drafter = models.modules()
    prompt_length, first, last = bounds[:, None]
    capacity = tokens.shape[1]
    start = loop.start(target, drafter, tokens, prompt_length, capacity)

    reads_cache = getattr(drafter, "reads_cache", False)

    def observe(cache: Cache, draft: Any, anchor: Array) -> tuple[Cache, Any]:
        seen = cache.length
        slots = seen[:, None] + jnp.arange(_OBSERVED, dtype=jnp.int32)
        vectors = lax.bitcast_convert_type(pick(bits, slots), dtype)
        features = Features(vectors[:, :, -1], vectors[:, :, :-1].reshape(1, _OBSERVED, -1))
        count = jnp.minimum(anchor - seen, _OBSERVED)
        accepted = Accepted(pick(tokens, slots), pick(tokens, slots + 1), features, seen, count)
        if reads_cache:
            chain = Tree.chain(accepted.tokens, count)
            seen_now, pending = target(chain, cache)
            cache = target.commit(cache, pending, Path(chain.parents + 1, count))
            accepted = accepted._replace(features=features._replace(hidden=seen_now.hidden))
        return cache._replace(length=seen + count), drafter.observe(draft, target, accepted)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def propose(draft: Any, cache: Cache) -> tuple[Tree, Array]:
        if isinstance(drafter, Stepwise):
            anchor = pick(tokens, cache.length[:, None])[:, 0]
            found = drafter.candidates(draft, target, cache, anchor)
            return select_tree(anchor, found, drafter.nodes, drafter.floor)[0], passes_of(found)
        state = start._replace(cache=cache, draft=draft)
        tree, _ = loop.draft_tree(target, drafter, sampler, state)
        return tree, jnp.ones_like(tree.size)

    def one_round(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        anchor, cache, draft, count, rounds, trees = carry
        cache, draft = lax.while_loop(
            lambda so_far: (so_far[0].length < anchor)[0],
            lambda so_far: observe(*so_far, anchor),
            (cache, draft),
        )
        tree, passes = propose(draft, cache)
        path = accept(tree, pick(tokens, anchor[:, None] + tree.depths() + 1))
        emitted = jnp.clip(path.length, 1, last - anchor)
        parts = zip(trees, (*tree, passes), strict=True)
        trees = tuple(kept.at[count].set(part) for kept, part in parts)
        return anchor + emitted, cache, draft, count + 1, rounds.at[count].set(emitted[0]), trees

    cache = start.cache if reads_cache else start.cache._replace(layers=())
    shapes = jax.tree.leaves(jax.eval_shape(propose, start.draft, cache))
    trees = tuple(jnp.zeros((capacity, *part.shape), part.dtype) for part in shapes)
    carry = (first, cache, start.draft, jnp.int32(0), start.rounds[0], trees)
    return lax.while_loop(lambda carry: (carry[0] < last)[0], one_round, carry)[3:]
