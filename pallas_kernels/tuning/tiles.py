"""The contest between an operation's tiles and its twin in XLA.

A timed program is a loop on the card, whose body is like a piece of a round: it first reads enough
to empty the L2, and then makes several calls in a row, each with operands of its own.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.gpu.cards import Card, current_device
from pallas_kernels.tuning.contest import Clock, require_memory, timed, working_bytes
from pallas_kernels.tuning.tuner import current_tuner, gather_for
from pallas_kernels.tuning.verdicts import XLA, Verdict

SWEPT_BYTES = 256 << 20  # Twice the largest L2.
MOST_CALLS = 6  # XLA makes a CUDA graph of five launches or more.
_SAMPLE_SECONDS, _MOST_TURNS = 0.005, 16


def choose_tiles(
    operation: Any, card: Card, choices: Sequence[Any], arguments: Any, settings: dict[str, Any]
) -> Any:
    """One of an `Operation`'s choices, or `XLA` for its twin. They are checked on a local card."""
    if (tuner := current_tuner()) is None:
        return XLA
    device = tuner.device
    if card.interpret or not device or device.device_kind != current_device().device_kind:
        return choices[0]
    given = jax.tree.map(jax.typeof, arguments)
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in jax.tree.leaves(given))]
    shapes = operation.checked_at(
        *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), given)
    )
    types, structure = jax.tree.flatten(shapes)
    tiles = {repr(choice): choice for choice in choices}
    functions = {name: operation.compiled(card, x, **settings) for name, x in tiles.items()}
    functions[XLA] = jax.jit(functools.partial(operation.twin, **settings))
    verdict = tuner.decide(
        Verdict(operation.name, _described(types)),
        repr([structure, [(x.shape, x.dtype.name) for x in types], sorted(settings.items())]),
        list(tiles),
        _Tiles(operation, functions, shapes, settings, device),
        gather_for(meshes),
    )
    return tiles.get(verdict.choice, XLA)


def repeated(function: Callable[..., Any], updates: int | None, hands_on: Any = None) -> Any:
    """A jitted loop that takes its turns, the array to sweep, and the arguments of each call."""

    def program(turns: Array, swept: Array, calls: list[tuple[Any, ...]]) -> Any:
        def turn(_: Any, carry: tuple[Array, list[Any]]) -> tuple[Array, list[Any]]:
            # The barriers keep the calls apart, in order, and inside the loop.
            read, (token, results) = lax.optimization_barrier((swept, carry))
            token = jnp.maximum(token, read.max())
            for index, arguments in enumerate(calls):
                given = [None if at == updates else x for at, x in enumerate(arguments)]
                given, token, results = lax.optimization_barrier((given, token, results))
                if updates is not None:
                    given[updates] = results[index]
                results[index] = function(
                    *(hands_on(results[index], *given) if hands_on else given)
                )
            return token, results

        def first(arguments: tuple[Any, ...]) -> Any:
            if updates is not None:
                return arguments[updates]
            if hands_on:
                return function(*arguments)
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))

        return lax.fori_loop(0, turns, turn, (jnp.int32(0), list(map(first, calls))))

    return jax.jit(program)


class _Tiles:
    def __init__(
        self,
        operation: Any,
        functions: dict[str, Any],
        shapes: Any,
        settings: dict[str, Any],
        device: Any,
    ) -> None:
        self._operation, self._functions, self._settings = operation, functions, settings
        self._shapes, self._device = shapes, device
        self._bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        self._count = min(SWEPT_BYTES // max(self._bytes, 1) + 1, MOST_CALLS)
        self._swept = jax.ShapeDtypeStruct((SWEPT_BYTES // 4096, 1024), jnp.int32)
        self._tracing = threading.Lock()  # Only XLA's part of a compilation runs in parallel.

    def prepare(self) -> None:
        require_memory(self._device, SWEPT_BYTES + (self._count + 1) * self._bytes)
        example = jax.jit(lambda key: self._operation.example(key, *self._shapes, **self._settings))
        self._calls = [tuple(example(jax.random.key(index))) for index in range(self._count)]
        self._zeros = jnp.zeros(self._swept.shape, self._swept.dtype)
        self._idle = _idle_program(self._swept, self._device)

    def compile(self, name: str) -> Any:
        program = repeated(self._functions[name], self._operation.updates, self._operation.hands_on)
        with self._tracing:
            lowered = program.lower(np.int32(0), self._swept, [self._shapes] * self._count)
        return lowered.compile()

    def run(self, program: Any) -> Any:
        """Each call's result. A launch that starts early has had one before it, but the first."""
        require_memory(self._device, working_bytes(program))
        return jax.block_until_ready(program(np.int32(1), self._zeros, self._calls))[1]

    def compare(self, actual: Any, wanted: Any) -> tuple[float, float]:
        ours, theirs = (jax.tree.map(jnp.shape, results) for results in (actual, wanted))
        limit = self._operation.tolerance(*self._calls[-1], **self._settings)
        if ours != theirs:
            return math.inf, limit
        calls = zip(actual, wanted, self._calls, strict=True)
        errors = [self._operation.error(a, b, *given, **self._settings) for a, b, given in calls]
        return float(np.max(errors)), limit

    def seconds(self, program: Any, clock: Clock) -> float:
        """Of one call, without the sweep, and without what starting and ending a program takes."""

        def total(program: Any, calls: list[Any], turns: int) -> float:
            return timed(clock, program, np.int32(turns), self._zeros, calls)

        once = total(program, self._calls, 1)
        turns = min(1 + int(_SAMPLE_SECONDS / max(once, 1e-9)), _MOST_TURNS)
        busy, idle = (
            total(*which, turns) - total(*which, 0)
            for which in ((program, self._calls), (self._idle, []))
        )
        return max(busy - idle, 0) / (turns * self._count)


@functools.cache
def _idle_program(swept: jax.ShapeDtypeStruct, device: Any) -> Any:
    with jax.default_device(device):
        return repeated(lambda: None, None).lower(np.int32(0), swept, []).compile()


def _described(types: Sequence[Any]) -> str:
    """The shapes of the operands that have two axes or more, each once."""
    shapes = [f"{x.dtype.name}{list(x.shape)}".replace(" ", "") for x in types if x.ndim > 1]
    counts = collections.Counter(shapes).items()
    return " ".join(shape if count == 1 else f"{count}*{shape}" for shape, count in counts)
