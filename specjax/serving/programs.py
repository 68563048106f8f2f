"""The compiled programs of a target and a drafter, for bucketed shapes."""

import collections
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from pallas_kernels import branches_are_cheap, compile_loop
from specjax.core import loop
from specjax.core.budget import Budget, RoundStats
from specjax.core.interfaces import Cache, Target
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Path, Tree
from specjax.layers.placement import place_rows
from specjax.sharding.mesh import to_host
from specjax.targets import Decoder

logger = logging.getLogger(__name__)

FIRST_BUCKET = 1024
TRIAL_ROUNDS = 8

Seconds = collections.defaultdict[str, float]
"""Where time went: "compile", "prefill" and "decode"."""


class BatchState(NamedTuple):
    """Requests on the device. Every array has the batch first."""

    sampler: Sampler
    stop: Stop
    state: loop.State


@jax.tree_util.register_pytree_node_class
class FlatModules:
    """Modules, flattened once. Doing it on every call would take milliseconds."""

    def __init__(self, structure: Any, leaves: Sequence[Any]) -> None:
        self.structure, self.leaves = structure, leaves

    @staticmethod
    def of(modules: Any) -> "FlatModules":
        leaves, structure = jax.tree.flatten(modules)
        return FlatModules(structure, leaves)

    def modules(self) -> Any:
        return jax.tree.unflatten(self.structure, self.leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], Any]:
        return self.leaves, self.structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Sequence[Any]) -> "FlatModules":
        return cls(structure, leaves)


def prefill_chunk(target: Target) -> int:
    """A GPU needs many rows to be busy; a CPU wants them to stay in its caches."""
    return 64 if branches_are_cheap(target.precision.implementation) else 256


@functools.partial(jax.jit, static_argnames="chunk")
def prefill_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    prompts: Int[Array, "batch capacity"],
    lengths: Int[Array, " batch"],
    chunk: int | None = None,
) -> loop.State:
    """`models` is the target and the drafter. The prompts' padded width is the capacity."""
    target, drafter = models.modules()
    state = loop.start(target, drafter, prompts, lengths, prompts.shape[1])
    state = loop.prefill(target, drafter, sampler, stop, state, chunk or prefill_chunk(target))
    return place_rows(state, target.precision.mesh)


@functools.partial(jax.jit, donate_argnames="state")
def decode_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    max_rounds: Int[Array, ""],
    min_active: int | Int[Array, ""] = 1,
) -> loop.State:
    target, drafter = models.modules()
    state, _ = loop.run_rounds(target, drafter, sampler, stop, state, max_rounds, min_active)
    return place_rows(state, target.precision.mesh)


@functools.partial(jax.jit, donate_argnames="state", static_argnames="max_nodes")
def budget_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    max_rounds: Int[Array, ""],
    min_active: Int[Array, ""],
    budget: Budget,
    max_nodes: int,
) -> tuple[loop.State, RoundStats]:
    """`decode_program` within a budget. The drafter ranks its best `max_nodes` drafts."""
    target, drafter = models.modules()
    request = target, drafter.narrowed(max_nodes), sampler, stop
    found = loop.run_rounds(*request, state, max_rounds, min_active, budget)
    return place_rows(found, target.precision.mesh)


@functools.partial(jax.jit, static_argnames="capacity")
def _grow_program(models: FlatModules, state: loop.State, capacity: int) -> loop.State:
    target, drafter = models.modules()
    larger = loop.start(target, drafter, state.tokens, state.prompt_length, capacity)
    state = jax.tree.map(lambda old, new: _pad(old, new.shape), state, larger)
    return place_rows(state, target.precision.mesh)


@functools.partial(jax.jit, static_argnames=("batch", "mesh"))
def _widen_program(rows: BatchState, batch: int, mesh: Mesh | None) -> BatchState:
    """The rows keep their slots. The new slots hold copies that are done."""
    size = len(rows.state.done)
    rows = jax.tree.map(lambda x: jnp.tile(x, (-(-batch // size), *[1] * (x.ndim - 1))), rows)
    rows = jax.tree.map(lambda x: x[:batch], rows)
    done = rows.state.done | (jnp.arange(batch) >= size)
    return place_rows(rows._replace(state=rows.state._replace(done=done)), mesh)


@functools.partial(jax.jit, donate_argnames="rows", static_argnames="mesh")
def _place_program(
    rows: BatchState, row: BatchState, slot: Int[Array, ""], mesh: Mesh | None
) -> BatchState:
    """Nothing of the slot's last request is left. The row's capacity may be the smaller."""

    def place(array: Array, new: Array) -> Array:
        if array.dtype == jnp.bfloat16:  # XLA on a CPU would convert every slot, to and fro.
            bits = place(*(lax.bitcast_convert_type(x, jnp.uint16) for x in (array, new)))
            return lax.bitcast_convert_type(bits, array.dtype)
        whole = _pad(new, (1, *array.shape[1:]))
        return lax.dynamic_update_slice_in_dim(array, whole, slot, axis=0)

    return place_rows(jax.tree.map(place, rows, row), mesh)


def _pad(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(array, [(0, b - a) for a, b in zip(array.shape, shape, strict=True)])


@functools.partial(jax.jit, static_argnames="capacity")
def empty_cache(models: FlatModules, capacity: int) -> Cache:
    return models.modules()[0].init_cache(1, capacity)


@functools.partial(jax.jit, donate_argnames="cache")
def _logits_program(
    models: FlatModules, cache: Cache, tokens: Int[Array, "1 chunk"], size: Int[Array, " 1"]
) -> tuple[Float[Array, "1 chunk vocabulary"], Cache]:
    target, _ = models.modules()
    tree = Tree.chain(tokens, size)
    features, pending = target(tree, cache)
    cache = target.commit(cache, pending, Path(tree.parents + 1, size))
    return target.logits(features.hidden, size), cache


class Programs:
    """Compiles a program once for each shape, and runs one at a time, whatever the thread.

    It keeps no request's state, so a request that is abandoned or interrupted leaves nothing
    behind. A cache holds `limit` tokens if `fixed`, and otherwise doubles up to that.
    """

    def __init__(self, target: Decoder, drafter: Any, limit: int, *, fixed: bool) -> None:
        self.target, self.drafter, self.limit = target, drafter, limit
        self.nodes, self.vocab_size = drafter.nodes, target.config.vocab_size
        self.mesh = target.precision.mesh
        self.models = FlatModules.of((target, drafter))
        self.smallest = limit if fixed else min(FIRST_BUCKET, limit)
        self.lock = threading.RLock()
        self.executables: dict[tuple[Any, ...], Any] = {}

    def put(self, arrays: Any) -> Any:
        """Inputs, from the host."""
        return place_rows(arrays, self.mesh) if self.mesh else jax.device_put(arrays)

    def get(self, array: Array) -> np.ndarray:
        """A copy on the host. A view would keep the next call from reusing the buffer."""
        return to_host(array)

    def compile(
        self, seconds: Seconds, program: Any, shape: tuple[int, ...], *arguments: Any, **static: Any
    ) -> Any:
        """A jitted `program`, compiled once for each `shape`, which tells its arguments apart.

        Checking and tuning a GPU's kernels is part of that, and counts as compilation.
        """
        with self.lock:
            if (key := (program, shape, *static.values())) not in self.executables:
                with _timed(seconds, "compile"):
                    lowered = program.lower(*arguments, **static)
                    # A mesh's collectives stay outside a graph, and "xla" means XLA as it comes.
                    is_tuned = self.target.precision.implementation == "pallas" and not self.mesh
                    if is_tuned and program in (decode_program, budget_program):
                        self.executables[key] = self._compile_loop(lowered, *arguments)
                    else:
                        self.executables[key] = lowered.compile()
            return self.executables[key]

    def _compile_loop(self, lowered: Any, models: FlatModules, *arguments: Any) -> Any:
        rows, budget = BatchState(*arguments[:3]), arguments[5:]

        def trial() -> tuple[Any, ...]:
            endless = without_end(rows, rows.state.tokens.shape[1] // 4)
            return models, *endless, np.int32(TRIAL_ROUNDS), np.int32(1), *budget

        def outcome(result: Any) -> tuple[Array, ...]:
            state = result[0] if budget else result
            return state.tokens, state.rounds, state.cache.length

        members = getattr(self.drafter, "members", [self.drafter])
        drafts = budget[0].room if budget else self.nodes
        kind = "drafted rounds" if drafts else "plain steps"
        facts = bool(budget), [type(member).__name__ for member in members], self.target.config
        return compile_loop(lowered, kind, repr(facts), trial, outcome)

    def call(
        self,
        seconds: Seconds,
        phase: str,
        program: Any,
        shape: tuple[int, ...],
        *arguments: Any,
        **static: Any,
    ) -> Any:
        """Compile a program if need be, and run it to its end."""
        executable = self.compile(seconds, program, shape, *arguments, **static)
        with self.lock, _timed(seconds, phase):
            result = executable(*arguments)
            jax.tree.leaves(result)[0].block_until_ready()
        return result

    def compiled(self, program: Any) -> list[tuple[Any, ...]]:
        """The shape and then the static arguments of each of a program's compilations."""
        with self.lock:
            return [key[1:] for key in self.executables if key[0] is program]

    def bucket(self, tokens: int) -> int:
        return min(max(self.smallest, 1 << (tokens - 1).bit_length()), self.limit)

    def capacity(self, tokens: int) -> int:
        """For one row: the smallest compiled capacity that holds this many, or their bucket."""
        ready = [size for ((_, size),) in self.compiled(prefill_program) if size >= tokens]
        return min(ready, default=self.bucket(tokens))

    def prefill(
        self, seconds: Seconds, prompt: Sequence[int], sampler: Sampler, stop: Stop, capacity: int
    ) -> BatchState:
        if ((1, capacity),) not in self.compiled(prefill_program):
            logger.info("Compiling prefill and decoding for up to %d tokens", capacity)
        sampler, stop, *text = self.put((sampler, stop, *padded([prompt], 1, capacity)))
        arguments = self.models, sampler, stop, *text
        state = self.call(seconds, "prefill", prefill_program, (1, capacity), *arguments)
        return BatchState(sampler, stop, state)

    def decode(
        self,
        seconds: Seconds,
        rows: BatchState,
        max_rounds: int,
        min_active: int,
        budget: Budget | None = None,
        max_nodes: int = 0,
    ) -> tuple[BatchState, RoundStats | None]:
        """Some rounds. Within a budget they also have their statistics, on the host."""
        program, shape, static = decode_program, rows.state.tokens.shape, {}
        limits: tuple[Any, ...] = np.int32(max_rounds), np.int32(min_active)
        if budget:
            program, shape, limits = budget_program, (*shape, budget.room), (*limits, budget)
            static = {"max_nodes": max_nodes}
        # On one device, a call takes host arrays faster than `put` does.
        arguments = self.models, *rows, *(self.put(limits) if self.mesh else limits)
        executable = self.compile(seconds, program, shape, *arguments, **static)
        with self.lock, _timed(seconds, "decode"):
            result = executable(*arguments)
            state, stats = result if budget else (result, None)
            state.tokens.block_until_ready()
            if stats:
                rounds = int(self.get(stats.rounds))
                stats = RoundStats(
                    rounds, *jax.tree.map(lambda x: self.get(x)[:, :rounds], stats[1:])
                )
        return rows._replace(state=state), stats

    def grow(self, seconds: Seconds, rows: BatchState, capacity: int) -> BatchState:
        shape, arguments = rows.state.tokens.shape, (self.models, rows.state)
        state = self.call(seconds, "decode", _grow_program, shape, *arguments, capacity=capacity)
        return rows._replace(state=state)

    def widen(self, seconds: Seconds, rows: BatchState, batch: int) -> BatchState:
        if (shape := rows.state.tokens.shape)[0] == batch:
            return rows
        return self.call(
            seconds, "prefill", _widen_program, shape, rows, batch=batch, mesh=self.mesh
        )

    def place(self, seconds: Seconds, rows: BatchState, row: BatchState, slot: int) -> BatchState:
        shape, index = rows.state.tokens.shape + row.state.tokens.shape, self.put(np.int32(slot))
        arguments = rows, row, index
        return self.call(seconds, "prefill", _place_program, shape, *arguments, mesh=self.mesh)

    def with_done(self, rows: BatchState, done: np.ndarray) -> BatchState:
        return rows._replace(state=rows.state._replace(done=self.put(done)))

    def logits(self, tokens: Sequence[int]) -> Float[np.ndarray, "length vocabulary"]:
        chunk, pieces = prefill_chunk(self.target), []
        with self.lock:
            cache = empty_cache(self.models, self.capacity(len(tokens)))
            for start in range(0, len(tokens), chunk):
                piece = tokens[start : start + chunk]
                text = self.put(padded([piece], 1, chunk))
                logits, cache = _logits_program(self.models, cache, *text)
                pieces.append(self.get(logits)[0, : len(piece)])
        return np.concatenate(pieces)


def without_end(rows: BatchState, context: int) -> BatchState:
    """A copy to time rounds on. Each row has `context` tokens cached, and runs until it fills."""
    stop, state = rows.stop, jax.tree.map(jnp.copy, rows.state)
    stop = stop._replace(
        ends=jnp.zeros_like(stop.ends), max_new_tokens=jnp.full_like(stop.max_new_tokens, 2**30)
    )
    state = state._replace(
        done=jnp.zeros_like(state.done),
        round_count=jnp.zeros_like(state.round_count),
        prompt_length=jnp.minimum(state.prompt_length, context),
        cache=state.cache._replace(length=jnp.full_like(state.cache.length, context)),
    )
    return BatchState(rows.sampler, stop, state)


@contextlib.contextmanager
def _timed(seconds: Seconds, phase: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - began


def padded(
    rows: Sequence[Sequence[int] | Int[np.ndarray, " _"]], batch: int, capacity: int
) -> tuple[Int[np.ndarray, "batch capacity"], Int[np.ndarray, " batch"]]:
    tokens, lengths = np.zeros((batch, capacity), np.int32), np.zeros(batch, np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], lengths[index] = row, len(row)
    return tokens, lengths
