"""TreeWY against a state for every node, on the default device. Nothing is downloaded.

    python eval/treewy.py               # errors, times and memory at real layer shapes
    python eval/treewy.py errors times  # only these tables
    python eval/treewy.py --tiny        # toy shapes; the figures mean nothing

Exits with 1 if a kernel disagrees with the recurrence.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels import (
    DeltaRule,
    DeltaState,
    DeltaWeights,
    Implementation,
    Visibility,
    default_implementation,
    delta_commit,
    delta_verify,
)
from pallas_kernels.cpu.build import VARIANTS
from pallas_kernels.delta import snapshots

TOLERANCES = {"bfloat16": 1e-2, "float32": 2e-5}
"""For outputs, which may be rounded to the type. States are held to `STATE_TOLERANCES`."""
STATE_TOLERANCES = {"bfloat16": 2e-4, "float32": 2e-5}
CARD_BYTES = 80 * 10**9
TIMED_BYTES = 2 << 30
"""Times are taken over as many of a model's layers as have room for their snapshots in this."""


class Model(NamedTuple):
    """A model's linear layers, and in bfloat16 its weights and a request's keys and values."""

    name: str
    rule: DeltaRule
    layers: int
    weight_bytes: int = 0
    cache_bytes: int = 0


QWEN = Model(
    "Qwen3.5-4B",
    DeltaRule(16, 32, 128, 128),
    layers=24,
    weight_bytes=2 * 4_205_751_296,
    cache_bytes=2 * 4096 * 8 * 2 * 4 * 256,  # 4,096 tokens in 8 layers of 4 heads of 256.
)
LING = Model(
    "Ling-3.0-flash",
    DeltaRule(32, 32, 128, 128, per_channel=True, decay_floor=-5.0, gate="sigmoid"),
    layers=35,
)
TINY = Model("tiny", DeltaRule(1, 2, 16, 16), layers=2)
NODES = (1, 4, 16, 64, 256)


class Method(NamedTuple):
    verify: Callable[..., tuple[Array, Any]]
    commit: Callable[..., DeltaState]


class Round(NamedTuple):
    """One layer's inputs for a round: a tree, and the path to its deepest node."""

    projected: Array
    weights: DeltaWeights
    state: DeltaState
    visibility: Visibility
    path: Array
    count: Array  # type: ignore[assignment]


class ErrorRow(NamedTuple):
    """The largest errors against the recurrence, as shares of the largest value."""

    model: str
    case: str
    outputs: float
    state: float
    passed: bool

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "MISMATCH"
        return f"{verdict:9}{self.model:16}{self.case:42}{self.outputs:9.1e}{self.state:9.1e}"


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


class MemoryRow(NamedTuple):
    """A request's working bytes in all linear layers, and how many requests then fit a card."""

    nodes: int
    treewy: int
    snapshots: int
    treewy_requests: int
    snapshot_requests: int

    def __str__(self) -> str:
        sizes = f"{self.treewy / 2**20:11.1f}{self.snapshots / 2**20:11.1f}"
        requests = f"{self.treewy_requests:11}{self.snapshot_requests:11}"
        return f"{self.nodes:6}{sizes}{self.snapshots / self.treewy:7.1f}{requests}"


def treewy_method(rule: DeltaRule, kernels: Implementation, dtype: str = "bfloat16") -> Method:
    return Method(
        functools.partial(delta_verify, rule=rule, dtype=dtype, implementation=kernels),
        functools.partial(delta_commit, implementation=kernels),
    )


def snapshot_method(rule: DeltaRule, kernels: Implementation) -> Method:
    return Method(
        functools.partial(snapshots.verify, rule=rule, implementation=kernels),
        functools.partial(snapshots.commit, implementation=kernels),
    )


def random_round(rule: DeltaRule, nodes: int, shape: str = "tree") -> Round:
    """`shape` is "tree", "chain", or "similar": a chain of nearly equal keys with little decay."""
    random = np.random.default_rng(nodes)

    def normal(*axes: int) -> np.ndarray:
        return random.standard_normal(axes, np.float32)

    mask = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        mask[node] |= mask[random.integers(node) if shape == "tree" else node - 1]
    depths = mask.sum(axis=1, dtype=np.int32) - 1
    path = np.argsort(~mask[depths.argmax()], kind="stable").astype(np.int32)
    projected = normal(1, nodes, sum(rule.parts))
    if shape == "similar":
        keys = slice(rule.parts[0], sum(rule.parts[:2]))
        projected[..., keys] = projected[:, :1, keys] + 0.01 * projected[..., keys]
        projected[..., -sum(rule.parts[4:]) : -rule.heads] = -6
        projected[..., -rule.heads :] = 6
    weights = DeltaWeights(
        normal(rule.taps, rule.channels) / 2,  # type: ignore[arg-type]
        jnp.ones(rule.heads),
        normal(rule.heads, rule.decays) - 3,  # type: ignore[arg-type]
        jnp.ones(rule.value_size),
    )
    state = [normal(*x.shape) for x in jax.eval_shape(lambda: rule.empty_state(1))]
    size = np.array([nodes], np.int32)
    tree = mask[None], depths[None], size, 0 * size
    projected, weights, state, tree, path, count = jax.device_put(
        (projected, weights, state, tree, path[None], depths.max(keepdims=True) + 1)
    )
    return Round(projected, weights, DeltaState(*state), Visibility(*tree), path, count)


def compile_all(lowered: Iterable[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Compile side by side, and have it over with before anything is timed."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda program: program.compile(), lowered))


def one_layer(method: Method, given: Round) -> tuple[Array, DeltaState]:
    mixed, pending = method.verify(*given[:4])
    return mixed, method.commit(given.state, pending, given.path, given.count)


def largest_error(actual: Any, wanted: Any) -> float:
    pairs = zip(*(map(np.asarray, jax.tree.leaves(x)) for x in (actual, wanted)), strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(y).max() for x, y in pairs]))


def error_rows(
    model: Model, kernels: Implementation, nodes: Sequence[int] = (1, 13, 65)
) -> list[ErrorRow]:
    """Each kernel against the recurrence in XLA. On a GPU, `dtype` sets the products' precision."""
    rule, rows = model.rule, []
    methods = {f"TreeWY, {dtype}": treewy_method(rule, kernels, dtype) for dtype in TOLERANCES}
    methods["snapshots, float32"] = snapshot_method(rule, kernels)
    twin = snapshot_method(rule, "xla")
    programs = iter(
        compile_all(
            jax.jit(functools.partial(one_layer, method)).lower(random_round(rule, count))
            for count in nodes
            for method in (twin, *methods.values())
        )
    )
    for count in nodes:
        recurrence, *others = (next(programs) for _ in range(len(methods) + 1))
        for shape in ("tree", "similar") if count == max(nodes) else ("tree",):
            given = random_round(rule, count, shape)
            wanted = recurrence(given)
            for name, program in zip(methods, others, strict=True):
                outputs, state = map(largest_error, program(given), wanted)
                dtype = name.split()[-1]
                passed = outputs <= TOLERANCES[dtype] and state <= STATE_TOLERANCES[dtype]
                case = f"{name}, {shape}, {count} nodes"
                rows.append(ErrorRow(model.name, case, outputs, state, passed))
    return rows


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


def whole_pass(method: Method) -> Any:
    """A round in which each layer's input depends on the layer before, as in a model."""

    def run(given: Round, states: list[DeltaState]) -> list[DeltaState]:
        projected, pending = given.projected, []
        for state in states:
            mixed, new = method.verify(projected, given.weights, state, given.visibility)
            projected = jnp.tile(mixed, -(-projected.shape[2] // mixed.shape[2]))
            projected = projected[..., : given.projected.shape[2]]
            pending.append(new)
        count = given.count - jnp.isnan(projected.sum())
        pairs = zip(states, pending, strict=True)
        return [method.commit(state, new, given.path, count) for state, new in pairs]

    return jax.jit(run, donate_argnums=1)


def memory_rows(
    model: Model, kernels: Implementation, nodes: Sequence[int] = (4, 16, 64, 256)
) -> list[MemoryRow]:
    """From the compiler's analysis; nothing is run. A request also holds a state and a cache."""
    rounds = [random_round(model.rule, count) for count in nodes]
    programs = compile_all(
        whole_pass(method(model.rule, kernels)).lower(given, [given.state] * model.layers)
        for given in rounds
        for method in (treewy_method, snapshot_method)
    )
    analyses: list[Any] = [program.memory_analysis() for program in programs]
    working = [analysis.temp_size_in_bytes for analysis in analyses]
    held = model.cache_bytes + model.layers * sum(x.nbytes for x in rounds[0].state)
    requests = [(CARD_BYTES - model.weight_bytes) // (held + size) for size in working]
    columns = nodes, working[::2], working[1::2], requests[::2], requests[1::2]
    return list(map(MemoryRow, *columns))


def main(arguments: Sequence[str] | None = None) -> int:
    tables = ["errors", "times", "memory"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="|".join(tables))
    parser.add_argument("--tiny", action="store_true", help="toy shapes")
    options = parser.parse_args(arguments)
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no table is called {', '.join(unknown)}; choose from {', '.join(tables)}")
    tables, kernels = options.tables or tables, default_implementation()
    models = [TINY] if options.tiny else [QWEN, LING]
    sizes: dict[str, Any] = {"nodes": (4,)} if options.tiny else {}
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, both methods on {kernels}")
    if kernels in VARIANTS:
        print("These kernels keep TreeWY's record, and find it by a walk in place of the solve.")

    errors = []
    if "errors" in tables:
        print(f"\nError against the recurrence{'outputs':>48}{'state':>9}")
        errors = [row for model in models for row in error_rows(model, kernels, **sizes)]
        print(*errors, sep="\n", flush=True)
    if "times" in tables:
        print(f"\nMicroseconds a layer{'nodes':>8}{'TreeWY':>11}{'snapshots':>11}{'ratio':>7}")
        for row in (row for model in models for row in time_rows(model, kernels, **sizes)):
            print(row, flush=True)
    if "memory" in tables:
        print(f"\n{models[0].name}: working MiB, and requests of 4,096 tokens in 80 GB")
        print(f" nodes{'TreeWY':>11}{'snapshots':>11}{'ratio':>7}{'TreeWY':>11}{'snapshots':>11}")
        print(*memory_rows(models[0], kernels, **sizes), sep="\n")
    return 0 if all(row.passed for row in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
