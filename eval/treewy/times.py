"""The time that each method takes to verify and commit in a layer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from eval.common.report import Row
from eval.common.timing import compile_all, take_turns, timed
from eval.treewy.rounds import Method, Model, Round, random_round, snapshot_method, treewy_method
from pallas_kernels import Implementation

SAMPLE_SECONDS = 0.1
TIMED_BYTES = 2 << 30
"""Times are taken over as many of a model's layers as have room for their snapshots in this."""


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
                (method.commit(state, pending, given.path, count), mixed, kept and pending)
                for (state, _, kept), (mixed, pending) in zip(layers, results, strict=True)
            ]

        return lax.fori_loop(0, rounds, one_round, layers)

    return jax.jit(run, donate_argnums=2)


def layer_shapes(model: Model, method: Method, given: Round) -> Any:
    """The state, the output and the pending record of each layer that is timed.

    Fresh memory costs time only on a CPU. A GPU's record shares buffers with the state and the
    inputs, which keeping it would copy.
    """
    given = given._replace(state=method.prepare(given.state))
    mixed, pending = jax.eval_shape(method.verify, *given[:4])
    pending = pending if jax.default_backend() == "cpu" else None
    count = TIMED_BYTES // (given.path.size * given.state.recurrent.nbytes)
    layer = given.state, jax.ShapeDtypeStruct(mixed.shape, jnp.bfloat16), pending
    return [layer] * min(model.layers, max(1, count))


def stopwatch(program: jax.stages.Compiled, given: Round, shapes: Any) -> Callable[[], float]:
    """A function that runs rounds for about `SAMPLE_SECONDS`, and returns a layer's seconds."""
    layers = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

    def seconds_per_round(rounds: int) -> float:
        nonlocal layers
        seconds, layers = timed(program, np.int32(rounds), given, layers)
        return seconds / rounds

    seconds_per_round(1)
    rounds = 1 + int(SAMPLE_SECONDS / seconds_per_round(2))
    return lambda: seconds_per_round(rounds) / len(shapes)


def time_rows(model: Model, kernels: Implementation, nodes: Sequence[int]) -> Iterator[Row]:
    """Random trees of each size, and the largest again as the chain of a prefill.

    A time is the median of five samples that the two methods take in turn.
    """
    methods = treewy_method(model.rule, kernels), snapshot_method(model.rule, kernels)
    programs = compile_all(
        many_rounds(method).lower(np.int32(1), given, layer_shapes(model, method, given))
        for given in (random_round(model.rule, count) for count in nodes)
        for method in methods
    )
    for count, shape in [*((count, "tree") for count in nodes), (max(nodes), "chain")]:
        given = random_round(model.rule, count, shape)
        shapes = [layer_shapes(model, method, given) for method in methods]
        watches = list(map(stopwatch, programs[2 * nodes.index(count) :], [given] * 2, shapes))
        treewy, snapshots = np.median(take_turns(lambda watch: watch(), watches, 5), axis=1)
        yield {
            "shape": shape,
            "nodes": count,
            "TreeWY us": f"{treewy * 1e6:.1f}",
            "snapshots us": f"{snapshots * 1e6:.1f}",
            "ratio": f"{snapshots / treewy:.2f}",
        }
