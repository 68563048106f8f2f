"""The compiled programs of a target and a drafter, for bucketed shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import branches_are_cheap, compile_loop, uses_cpu_kernels
from specjax.core import loop
from specjax.core.budget import Budget, RoundStats
from specjax.core.interfaces import Cache, Target
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Path, Tree
from specjax.layers.placement import place_rows
from specjax.serving.compilation.compiler import Call, Compiler, Seconds
from specjax.serving.compilation.store import keeping_programs
from specjax.serving.state import (
    BatchState,
    FlatModules,
    copy_program,
    empty_program,
    place_program,
    widen_program,
    without_end,
)
from specjax.sharding.mesh import to_host
from specjax.targets import Decoder

FIRST_BUCKET = 1024
TRIAL_ROUNDS = 8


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


@functools.partial(jax.jit, donate_argnames="state", static_argnames="chunk")
def feed_program(
    models: FlatModules,
    sampler: Sampler,
    stop: Stop,
    state: loop.State,
    until: Int[Array, " batch"],
    chunk: int,
) -> tuple[loop.State, Float[Array, "batch chunk hidden"]]:
    target, drafter = models.modules()
    found = loop.feed(target, drafter, sampler, stop, state, until, chunk)
    return place_rows(found, target.precision.mesh)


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


class Programs(Compiler):
    """It keeps no request's state, so one that is abandoned or interrupted leaves nothing behind.

    A cache holds `limit` tokens if `fixed`, and otherwise doubles up to that.
    """

    def __init__(self, target: Decoder, drafter: Any, limit: int, *, fixed: bool) -> None:
        self.target, self.drafter, self.limit = target, drafter, limit
        self.nodes, self.vocab_size = drafter.nodes, target.config.vocab_size
        self.mesh, self.chunk = target.precision.mesh, prefill_chunk(target)
        self.models = FlatModules.of((target, drafter))
        self.smallest = limit if fixed else min(FIRST_BUCKET, limit)
        self._rows: dict[int, loop.State] = {}
        super().__init__(self.models, tunes=target.precision.implementation == "pallas")

    def put(self, arrays: Any) -> Any:
        """Inputs, from the host."""
        return place_rows(arrays, self.mesh) if self.mesh else jax.device_put(arrays)

    def pass_on(self, arrays: Any) -> Any:
        """Inputs of one call. On one device, it takes host arrays faster than `put` does."""
        return self.put(arrays) if self.mesh else arrays

    def get(self, array: Array) -> np.ndarray:
        """A copy on the host. A view would keep the next call from reusing the buffer."""
        return to_host(array)

    def bucket(self, tokens: int) -> int:
        return min(max(self.smallest, 1 << (tokens - 1).bit_length()), self.limit)

    def capacity(self, tokens: int) -> int:
        """For one row: the smallest compiled capacity that holds this many, or their bucket."""
        shapes = (shape[:2] for shape, _ in self.compiled(feed_program))
        ready = [size for rows, size in shapes if rows == 1 and size >= tokens]
        return min(ready, default=self.bucket(tokens))

    def row_shapes(self, capacity: int) -> loop.State:
        if capacity not in self._rows:
            nothing = np.zeros((1, 1), np.int32)
            start = functools.partial(loop.start, self.target, self.drafter, capacity=capacity)
            self._rows[capacity] = jax.eval_shape(start, nothing, nothing[0])
        return self._rows[capacity]

    def empty(self, seconds: Seconds, batch: int, capacity: int) -> loop.State:
        return self.run(seconds, "prefill", self._empty(batch, capacity))

    def prompted(
        self, state: loop.State, prompts: Sequence[Sequence[int]], cached: Sequence[int]
    ) -> loop.State:
        """The state before prefill, of rows whose caches hold the first tokens of their prompts."""
        batch, capacity = state.tokens.shape
        tokens, lengths = padded(prompts, batch, capacity)
        held = np.pad(np.array(cached, np.int32), (0, batch - len(cached)))
        fresh = tokens, np.zeros(tokens.shape, "f4"), lengths, 0 * tokens, 0 * lengths, lengths < 0
        *fields, held = self.put((*fresh, held))
        return loop.State._make([*fields, state.cache._replace(length=held), state.draft])

    def feed(
        self, seconds: Seconds, rows: BatchState, until: Int[np.ndarray, " batch"]
    ) -> tuple[BatchState, Float[Array, "batch chunk hidden"]]:
        """One pass over the rows' prompts, and its last hidden states."""
        state, hidden = self.run(seconds, "prefill", self._feed(rows, until))
        return rows._replace(state=state), hidden

    def chunk_for(self, batch: int) -> int:
        """Rows share a pass, except under the CPU kernels, where padding costs nothing."""
        is_free = uses_cpu_kernels(self.target.precision.implementation)
        return self.chunk if is_free else max(self.chunk // batch, 1)

    def prefill(
        self, seconds: Seconds, prompt: Sequence[int], sampler: Sampler, stop: Stop, capacity: int
    ) -> BatchState:
        """One prompt, from its start to its end."""
        state = self.prompted(self.empty(seconds, 1, capacity), [prompt], [0])
        rows = BatchState(self.put(sampler), self.put(stop), state)
        for _ in range(0, len(prompt), self.chunk):
            rows, _ = self.feed(seconds, rows, np.array([len(prompt)], np.int32))
        return rows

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
        call = self._decode(rows, max_rounds, min_active, budget, max_nodes)
        result = self.run(seconds, "decode", call)
        state, stats = result if budget else (result, None)
        if stats:
            rounds = int(self.get(stats.rounds))
            stats = RoundStats(rounds, *jax.tree.map(lambda x: self.get(x)[:, :rounds], stats[1:]))
        return rows._replace(state=state), stats

    def take(self, seconds: Seconds, state: loop.State, row: int, capacity: int) -> loop.State:
        """A copy of one row or of its parts, at any capacity that holds its tokens."""
        return self.run(seconds, "prefill", self.copying(state, row, 1, capacity))

    def grow(self, seconds: Seconds, rows: BatchState, capacity: int) -> BatchState:
        call = self.copying(rows.state, 0, len(rows.state.done), capacity)
        return rows._replace(state=self.run(seconds, "decode", call))

    def widen(self, seconds: Seconds, rows: BatchState, batch: int) -> BatchState:
        if len(rows.state.done) == batch:
            return rows
        call = Call(widen_program, (rows,), {"batch": batch, "mesh": self.mesh})
        return self.run(seconds, "prefill", call)

    def place(self, seconds: Seconds, rows: BatchState, row: BatchState, slot: int) -> BatchState:
        return self.run(seconds, "prefill", self.placing(rows, row, slot))

    def copying(self, state: loop.State, first: int, rows: int, capacity: int) -> Call:
        def is_missing(part: Any) -> bool:
            return part is None

        parts, structure = jax.tree.flatten(state, is_missing)
        pairs = zip(parts, structure.flatten_up_to(self.row_shapes(capacity)), strict=True)
        shapes = tuple(None if part is None else whole.shape[1:] for part, whole in pairs)
        static = {"rows": rows, "shapes": shapes, "mesh": self.mesh}
        return Call(copy_program, (state, self.pass_on(np.int32(first))), static)

    def calls_for(
        self, batch: int, capacity: int, budgets: Sequence[Budget | None], max_nodes: int
    ) -> list[Call]:
        """What a batch runs at this capacity, with shapes in place of arrays."""

        def shapes(rows: int, capacity: int = capacity) -> BatchState:
            one = BatchState(sampler, stop, self.row_shapes(capacity))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), one)

        sampler, stop = jax.eval_shape(lambda: (Sampler.create(), Stop.create(self.vocab_size, 1)))
        rows, row = shapes(batch), shapes(1)
        calls = [self._decode(rows, 0, 1, budget, max_nodes) for budget in reversed(budgets)]
        calls += [self._feed(row, np.zeros(1, np.int32))]
        calls += [self._empty(1, capacity)]
        if (before := self.bucket((capacity + 1) // 2)) < capacity:
            calls.append(self.copying(shapes(batch, before).state, 0, batch, capacity))
        return calls + [self.placing(rows, row, 0)] * (batch > 1)

    def _empty(self, batch: int, capacity: int) -> Call:
        return Call(empty_program, (self.models,), {"batch": batch, "capacity": capacity})

    def placing(self, rows: BatchState, row: BatchState, slot: int) -> Call:
        return Call(place_program, (rows, row, self.pass_on(np.int32(slot))), {"mesh": self.mesh})

    def _feed(self, rows: BatchState, until: Int[np.ndarray, " batch"]) -> Call:
        arguments, chunk = (self.models, *rows, self.pass_on(until)), self.chunk_for(len(until))
        return Call(feed_program, arguments, {"chunk": chunk}, title_of("prefill", rows))

    def _decode(
        self, rows: BatchState, most: int, min_active: int, budget: Budget | None, max_nodes: int
    ) -> Call:
        limits = self.pass_on((np.int32(most), np.int32(min_active), *[budget] * bool(budget)))
        kind = "drafted rounds" if (budget.room if budget else self.nodes) else "plain steps"

        def trial() -> tuple[Any, ...]:
            endless = without_end(rows, rows.state.tokens.shape[1] // 4)
            return self.models, *endless, np.int32(TRIAL_ROUNDS), np.int32(1), *limits[2:]

        def outcome(result: Any) -> tuple[Array, ...]:
            state = result[0] if budget else result
            return state.tokens, state.rounds, state.cache.length

        def finish(lowered: Any) -> Any:
            # A mesh's collectives stay outside a graph, and "xla" means XLA as it comes.
            if self.mesh or self.target.precision.implementation != "pallas":
                return lowered.compile()
            members = [type(m).__name__ for m in getattr(self.drafter, "members", [self.drafter])]
            facts = repr((bool(budget), members, self.target.config))
            return compile_loop(lowered, kind, facts, trial, outcome)

        program = budget_program if budget else decode_program
        static = {"max_nodes": max_nodes} if budget else {}
        return Call(program, (self.models, *rows, *limits), static, title_of(kind, rows), finish)

    def with_done(self, rows: BatchState, done: np.ndarray) -> BatchState:
        return rows._replace(state=rows.state._replace(done=self.put(done)))

    def logits(self, tokens: Sequence[int]) -> Float[np.ndarray, "length vocabulary"]:
        chunk, pieces = self.chunk, []
        with self.lock, keeping_programs():
            cache = empty_cache(self.models, self.capacity(len(tokens)))
            for start in range(0, len(tokens), chunk):
                piece = tokens[start : start + chunk]
                text = self.put(padded([piece], 1, chunk))
                logits, cache = _logits_program(self.models, cache, *text)
                pieces.append(self.get(logits)[0, : len(piece)])
        return np.concatenate(pieces)


def title_of(work: str, rows: BatchState) -> str:
    batch, capacity = rows.state.tokens.shape
    return f"{work} for {f'{batch} requests of ' * (batch > 1)}up to {capacity} tokens"


def padded(
    rows: Sequence[Sequence[int] | Int[np.ndarray, " _"]], batch: int, capacity: int
) -> tuple[Int[np.ndarray, "batch capacity"], Int[np.ndarray, " batch"]]:
    tokens, lengths = np.zeros((batch, capacity), np.int32), np.zeros(batch, np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row)], lengths[index] = row, len(row)
    return tokens, lengths
