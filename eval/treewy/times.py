"""The time that each method takes to verify and commit in a layer."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from eval.treewy.rounds import (
    Method,
    Model,
    Round,
    compile_all,
    random_round,
    snapshot_method,
    treewy_method,
)

from pallas_kernels import Implementation

NODES = (1, 4, 16, 64, 256)
TIMED_BYTES = 2 << 30
"""Times are taken over as many of a model's layers as have room for their snapshots in this."""


class TimeRow(NamedTuple):
    """Seconds for one layer's verify and commit."""

    model: str
    shape: str
    nodes: int
    treewy: float
    snapshots: float

    def __str__(self) -> str:
        times = f"{self.treewy * 1e6:11.1f}{self.snapshots * 1e6:11.1f}"
        ratio = self.snapshots / self.treewy
        return f"{self.model:16}{self.shape:6}{self.nodes:6}{times}{ratio:7.2f}"


def many_rounds(method: Method) -> Any:
    """A program that verifies in every layer and then commits in every layer, `rounds` times.

    Its results take over the buffers of the last call's, so no time goes into fresh memory.
    """

    def run(rounds: Array, given: Round, layers: Any) -> Any:
        def one_round(_: Array, layers: Any) -> Any:
            results = [method.verify(*given._replace(state=state)[:4]) for state, _, _ in layers]
            results = [(mixed.astype(jnp.bfloat16), pending) for mixed, pending in results]
            # As in decoding, the path is known only when all layers have verified.
            count = given.count - jnp.isnan(sum(mixed[:, 0, 0] for mixed, _ in results))
            return [
                (method.commit(state, pending, given.path, count), mixed, pending)
                for (state, _, _), (mixed, pending) in zip(layers, results, strict=True)
            ]

        return lax.fori_loop(0, rounds, one_round, layers)

    return jax.jit(run, donate_argnums=2)


def layer_shapes(model: Model, method: Method, given: Round) -> Any:
    """The state, the output and the pending record of each layer that is timed."""
    mixed, pending = jax.eval_shape(method.verify, *given[:4])
    count = TIMED_BYTES // (given.path.size * given.state.recurrent.nbytes)
    layer = given.state, jax.ShapeDtypeStruct(mixed.shape, jnp.bfloat16), pending
    return [layer] * min(model.layers, max(1, count))


def stopwatch(program: jax.stages.Compiled, given: Round, shapes: Any) -> Callable[[int], float]:
    """A function that runs some rounds and returns the seconds that they took."""
    layers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def run(rounds: int) -> float:
        nonlocal layers
        began = time.perf_counter()
        layers = jax.block_until_ready(program(np.int32(rounds), given, layers))
        return time.perf_counter() - began

    run(1)
    return run


def time_rows(
    model: Model, kernels: Implementation, nodes: Sequence[int] = NODES, seconds: float = 0.1
) -> Iterator[TimeRow]:
    """Random trees of each size, and the largest again as the chain of a prefill.

    A time is the median of five samples of about `seconds`, taken by the two methods in turn.
    """
    methods = treewy_method(model.rule, kernels), snapshot_method(model.rule, kernels)
    programs = compile_all(
        many_rounds(method).lower(np.int32(1), given, layer_shapes(model, method, given))
        for given in (random_round(model.rule, count) for count in nodes)
        for method in methods
    )

    def row(count: int, shape: str) -> TimeRow:
        given = random_round(model.rule, count, shape)
        shapes = [layer_shapes(model, method, given) for method in methods]
        watches = list(map(stopwatch, programs[2 * nodes.index(count) :], [given] * 2, shapes))
        rounds = [1 + int(2 * seconds / watch(2)) for watch in watches]
        samples = [[run(n) / n for run, n in zip(watches, rounds, strict=True)] for _ in range(5)]
        times = (statistics.median(x) / len(shapes[0]) for x in zip(*samples, strict=True))
        return TimeRow(model.name, shape, count, *times)

    yield from (row(count, "tree") for count in nodes)
    yield row(max(nodes), "chain")
