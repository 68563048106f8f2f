"""Compiles the loop for bucketed shapes and drives it from the host, one request at a time."""

import contextlib
import functools
import logging
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import branches_are_cheap
from specjax import loop
from specjax.interfaces import Cache, Drafter, Target
from specjax.sampling import Sampler, Stop
from specjax.tree import Path, Tree

logger = logging.getLogger(__name__)

FIRST_BUCKET = 1024
# A request starts with room for this many new tokens, and the cache grows if it needs more.
_FIRST_ROOM = 256
# When nobody waits for text, the loop returns to Python only this often, so that Ctrl-C is heard.
ROUNDS_PER_CALL = 32


class Progress(NamedTuple):
    """A request so far."""

    tokens: list[int]
    logprobs: list[float]
    rounds: list[int]
    done: bool
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float


@jax.tree_util.register_pytree_node_class
class Flat:
    """Modules, flattened once. Doing it on every call would take milliseconds."""

    def __init__(self, structure: Any, leaves: Sequence[Any]) -> None:
        self.structure, self.leaves = structure, leaves

    @staticmethod
    def of(modules: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(modules)
        return Flat(structure, leaves)

    def modules(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Sequence[Any]) -> "Flat":
        return cls(structure, leaves)


def prefill_chunk(target: Target) -> int:
    """A GPU needs many rows to be busy; a CPU wants them to stay in its caches."""
    return 64 if branches_are_cheap(target.precision.implementation) else 256


@jax.jit
def prefill_program(
    models: Flat,
    sampler: Sampler,
    stop: Stop,
    prompts: Int[Array, "batch capacity"],
    lengths: Int[Array, " batch"],
) -> loop.State:
    """`models` is the target and the drafter. The prompts' padded width is the capacity."""
    target, drafter = models.modules()
    state = loop.start(target, drafter, prompts, lengths, prompts.shape[1])
    return loop.prefill(target, drafter, sampler, stop, state, prefill_chunk(target))


@functools.partial(jax.jit, donate_argnames="state")
def decode_program(
    models: Flat, sampler: Sampler, stop: Stop, state: loop.State, max_rounds: Int[Array, ""]
) -> loop.State:
    target, drafter = models.modules()
    return loop.generate(target, drafter, sampler, stop, state, max_rounds)


@functools.partial(jax.jit, static_argnames="capacity")
def _grow_program(models: Flat, state: loop.State, capacity: int) -> loop.State:
    def pad(old: Array, new: Array) -> Array:
        return jnp.pad(old, [(0, b - a) for a, b in zip(old.shape, new.shape, strict=True)])

    target, drafter = models.modules()
    larger = loop.start(target, drafter, state.tokens, state.prompt_length, capacity)
    return jax.tree.map(pad, state, larger)


@functools.partial(jax.jit, static_argnames="capacity")
def _empty_cache(models: Flat, capacity: int) -> Cache:
    return models.modules()[0].init_cache(1, capacity)


@functools.partial(jax.jit, donate_argnames="cache")
def _logits_program(
    models: Flat, cache: Cache, tokens: Int[Array, "1 chunk"], size: Int[Array, " 1"]
) -> tuple[Float[Array, "1 chunk vocabulary"], Cache]:
    target, _ = models.modules()
    tree = Tree.chain(tokens, size)
    features, pending = target(tree, cache)
    cache = target.commit(cache, pending, Path(tree.parents + 1, size))
    return target.logits(features.hidden, size), cache


class Runner:
    """The cache holds `limit` tokens if `fixed`, and otherwise doubles up to that.

    The drafter proposes at most `nodes` nodes.
    """

    def __init__(
        self, target: Target, drafter: Drafter, nodes: int, limit: int, *, fixed: bool
    ) -> None:
        self._models = Flat.of((target, drafter))
        self._chunk = prefill_chunk(target)
        self._longest_round = nodes + 1
        self._limit = limit
        self._smallest = limit if fixed else min(FIRST_BUCKET, limit)
        self._compiled: dict[tuple[str, int], Any] = {}

    def run(
        self, prompt: Sequence[int], sampler: Sampler, stop: Stop, rounds_per_call: int
    ) -> Generator[Progress, None, None]:
        """Report after prefill and then every few rounds, until the request ends.

        The request must fit the limit. Each has its own state, so one can be abandoned at any time.
        """
        most = min(len(prompt) + int(_row(stop.max_new_tokens)), self._limit)
        capacity = self._capacity(min(len(prompt) + _FIRST_ROOM + self._longest_round, most))
        seconds = {"compile": 0.0, "prefill": 0.0, "decode": 0.0}

        @contextlib.contextmanager
        def timed(phase: str) -> Iterator[None]:
            began = time.perf_counter()
            yield
            seconds[phase] += time.perf_counter() - began

        def call(phase: str, program: Any, *operands: Any) -> loop.State:
            arguments = (self._models, sampler, stop, *operands)
            if (phase, capacity) not in self._compiled:
                if all(size != capacity for _, size in self._compiled):
                    logger.info("Compiling prefill and decoding for up to %d tokens", capacity)
                with timed("compile"):
                    self._compiled[phase, capacity] = program.lower(*arguments).compile()
            with timed(phase):
                state = self._compiled[phase, capacity](*arguments)
                state.done.block_until_ready()
            return state

        state = call("prefill", prefill_program, *_padded(prompt, capacity))
        while True:
            end = int(_row(state.cache.length)) + 1
            done = bool(_row(state.done)) or end == most
            yield Progress(
                _row(state.tokens)[len(prompt) : end].tolist(),
                _row(state.logprobs)[len(prompt) : end].tolist(),
                _row(state.rounds)[: _row(state.round_count)].tolist(),
                done,
                *seconds.values(),
            )
            if done:
                return
            # The cache grows before a round could fill it, so that rounds do not depend on buckets.
            if (needed := min(end + self._longest_round, most)) > capacity:
                capacity = self._capacity(needed)
                with timed("compile"):
                    state = jax.block_until_ready(_grow_program(self._models, state, capacity))
            safe = rounds_per_call if most <= capacity else (capacity - end) // self._longest_round
            rounds = jax.device_put(np.int32(min(rounds_per_call, safe)))
            state = call("decode", decode_program, state, rounds)

    def logits(self, tokens: Sequence[int]) -> Float[np.ndarray, "length vocabulary"]:
        cache, pieces = _empty_cache(self._models, self._capacity(len(tokens))), []
        for start in range(0, len(tokens), self._chunk):
            piece = tokens[start : start + self._chunk]
            logits, cache = _logits_program(self._models, cache, *_padded(piece, self._chunk))
            pieces.append(np.asarray(logits)[0, : len(piece)])
        return np.concatenate(pieces)

    def _capacity(self, tokens: int) -> int:
        """The smallest compiled capacity that holds this many tokens, or else their bucket."""
        bucket = min(max(self._smallest, 1 << (tokens - 1).bit_length()), self._limit)
        ready = [size for phase, size in self._compiled if phase == "prefill" and size >= tokens]
        return min(ready, default=bucket)


def _row(array: Array) -> Any:
    """A copy on the host. A view would keep the next call from reusing the buffer."""
    return np.array(array)[0]


def _padded(tokens: Sequence[int], width: int) -> tuple[Int[Array, "1 width"], Int[Array, " 1"]]:
    return jax.device_put(padded([tokens], 1, width))


def padded(
    rows: Sequence[Sequence[int] | Int[np.ndarray, " _"]], batch: int, capacity: int
) -> tuple[Int[np.ndarray, "batch capacity"], Int[np.ndarray, " batch"]]:
    tokens, lengths = np.zeros((batch, capacity), np.int32), np.zeros(batch, np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], lengths[index] = row, len(row)
    return tokens, lengths
