"""Check the GPU kernels against their references, and time them. Nothing is downloaded.

    python eval/gpu.py          # real models' shapes with random weights; an estimated 40 GB
    python eval/gpu.py --tiny   # toy shapes, interpreted on any device; the times mean nothing

Exits with 1 if a kernel disagrees with its reference, and with 2 if there is no usable GPU.
"""

import argparse
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import experts
import gpu_rounds
import jax
import jax.numpy as jnp
import numpy as np
import treewy
from jaxtyping import Array, Float
from timing import device_bandwidth, seconds_per_call

from pallas_kernels import (
    Implementation,
    KeyValues,
    Visibility,
    default_implementation,
    score_cutoff,
    tree_attention,
)
from specjax.interfaces import Cache
from specjax.runner import Flat
from specjax.targets import Decoder
from specjax.tree import Tree

TOLERANCES = {"bfloat16": 3e-2, "float32": 5e-5}  # TF32 would miss the second by far.
FILTERS = [(0, 1), (1, 1), (20, 1), (5000, 1), (0, 0.5), (0, 0.95), (50, 0.9), (0, 0)]


class Case(NamedTuple):
    """A call of attention, with a batch row for each length."""

    nodes: int
    lengths: tuple[int, ...]
    head_size: int = 128
    group: int = 4
    dtype: str = "bfloat16"
    window: int | None = None
    shape: str = "tree"


class Plan(NamedTuple):
    """`scripts` are the other benchmarks to run, with their arguments."""

    targets: dict[str, dict[str, Any]]
    drafters: tuple[str, ...]
    cases: list[Case]
    nodes: tuple[int, ...]
    contexts: tuple[int, ...]
    bandwidth_bytes: int
    sample_seconds: float
    rounds: int
    scripts: list[tuple[Any, list[str]]]

    @property
    def model(self) -> dict[str, Any]:
        """The first target, whose shapes attention and the drafters have."""
        return next(iter(self.targets.values()))


class Timing(NamedTuple):
    """Programs to compile, and what then times them and returns the lines to print."""

    lowered: list[jax.stages.Lowered]
    run: Callable[[list[Any]], str]


QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_5 = QWEN3 | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
TOY = {
    "model_type": "qwen3",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
REAL = Plan(
    targets={"Qwen3-4B": QWEN3, "Qwen3.5-4B": QWEN3_5},
    drafters=gpu_rounds.DRAFTERS,
    cases=[
        Case(1, (0, 1, 65, 4096)),
        Case(64, (4001,)),
        Case(63, (0, 1, 65, 777), dtype="float32"),
        Case(16, (3000,), shape="block"),
        Case(512, (1500,), shape="chain"),
        Case(1025, (333,), head_size=64, group=3),
        Case(40, (5, 999), head_size=80, group=5, window=128),
        Case(33, (2000,), head_size=256, group=2, window=512),
    ],
    nodes=(1, 64, 16, 256),
    contexts=(1024, 8192),
    bandwidth_bytes=2 << 30,
    sample_seconds=0.05,
    rounds=32,
    scripts=[(treewy, ["errors", "times"]), (experts, [])],
)
TINY = Plan(
    targets={"toy": TOY},
    drafters=gpu_rounds.DRAFTERS[:2],
    cases=[Case(5, (0, 70), head_size=24, group=3, dtype="float32", window=20)],
    nodes=(4,),
    contexts=(64,),
    bandwidth_bytes=1 << 20,
    sample_seconds=0.0,
    rounds=1,
    scripts=[],
)


def random_tree(batch: int, nodes: int, shape: str = "tree") -> Tree:
    random = np.random.default_rng(nodes)
    tree = Tree.chain(jnp.asarray(random.integers(0, 256, (batch, nodes), np.int32)))
    if shape != "tree":
        return tree
    parents = random.integers(0, np.arange(nodes).clip(1), (batch, nodes), np.int32)
    parents[:, 0] = -1
    return tree._replace(parents=jnp.asarray(parents))


def random_rows(seed: int, shape: tuple[int, ...], dtype: str = "bfloat16") -> KeyValues:
    return KeyValues(*jax.random.normal(jax.random.key(seed), (2, *shape), dtype))


def attention_inputs(case: Case, kv_heads: int) -> tuple[Array, KeyValues, Visibility]:
    """The queries, the nodes' keys and values, and what each node sees."""
    batch, nodes = len(case.lengths), case.nodes
    tree = random_tree(batch, nodes, case.shape)
    mask, depths = jax.jit(lambda tree: (tree.ancestors(), tree.depths()))(tree)
    visibility = Visibility(
        mask | (case.shape == "block"), depths, tree.size, jnp.array(case.lengths)
    )
    queries, _ = random_rows(0, (batch, nodes, kv_heads * case.group, case.head_size), case.dtype)
    return queries, random_rows(1, (batch, kv_heads, nodes, case.head_size), case.dtype), visibility


def attention_error(case: Case, kv_heads: int, kernels: Implementation) -> float:
    """The largest difference from the reference. The kernel gets NaN beyond each length."""
    queries, new, visibility = attention_inputs(case, kv_heads)
    capacity = max(case.lengths)
    cache = random_rows(2, (len(case.lengths), kv_heads, capacity, case.head_size), case.dtype)

    @jax.jit
    def difference(queries: Array, new: KeyValues, cache: KeyValues, seen: Visibility) -> Array:
        attend = functools.partial(tree_attention, scale=case.head_size**-0.5, window=case.window)
        unused = (jnp.arange(capacity) >= seen.length[:, None])[:, None, :, None]
        poisoned = KeyValues(*(jnp.where(unused, jnp.nan, rows) for rows in cache))
        actual = attend(queries, new, poisoned, seen, implementation=kernels)
        return actual - attend(queries, new, cache, seen, implementation="xla")

    return float(np.abs(np.asarray(difference(queries, new, cache, visibility))).max())


def wrong_cutoffs(vocabulary: int, kernels: Implementation) -> int:
    """How many rows miss the reference by more than a change of 1e-4 in top-p explains."""
    scores = 3 * jax.random.normal(jax.random.key(3), (2 * len(FILTERS), vocabulary))
    scores = scores.at[len(FILTERS) :].set(jnp.round(scores[len(FILTERS) :], 1))  # Many ties.
    top_k, top_p = map(jnp.array, zip(*FILTERS * 2, strict=True))
    cutoff = jax.jit(score_cutoff, static_argnames="implementation")
    actual = cutoff(scores, top_k, top_p, implementation=kernels)
    highest, lowest = (
        cutoff(scores, top_k, jnp.where(top_p < 1, top_p + shift, 1), implementation="xla")
        for shift in (-1e-4, 1e-4)
    )
    return int(jnp.sum(~((lowest <= actual) & (actual <= highest))))


def verdict(name: str, error: float, limit: float) -> bool:
    passed = error <= limit
    print(f"{'ok' if passed else 'MISMATCH':8} {error:8.2g} (limit {limit:g})  {name}", flush=True)
    return passed


def check_kernels(plan: Plan, kernels: Implementation) -> bool:
    kv_heads = plan.model["num_key_value_heads"]
    passed = [
        verdict(
            f"attention {case}", attention_error(case, kv_heads, kernels), TOLERANCES[case.dtype]
        )
        for case in plan.cases
    ]
    wrong = wrong_cutoffs(plan.model["vocab_size"], kernels)
    return verdict("cutoff, wrong rows", wrong, 0) and all(passed)


def size_in_bytes(arrays: Any) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(arrays))


def random_caches(plan: Plan, context: int, layers: int) -> tuple[KeyValues, ...]:
    """A full cache for each layer: XLA's attention pays for the capacity, used or not."""
    shape = (1, plan.model["num_key_value_heads"], context, plan.model["head_dim"])
    return tuple(random_rows(layer, shape) for layer in range(layers))


def timing_row(what: str, nodes: int, context: int, ours: float, xla: float, floor: float) -> str:
    times = "".join(f"{seconds * 1e6:11.1f}" for seconds in (ours, xla, floor))
    return f"{what:10}{nodes:6}{context:8}{times}{xla / ours:10.2f}{floor / ours:10.0%}"


@functools.partial(jax.jit, static_argnames="implementation")
def attend_in_every_layer(
    queries: Array,
    new: KeyValues,
    visibility: Visibility,
    caches: tuple[KeyValues, ...],
    implementation: Implementation,
) -> Array:
    """Each layer waits for the one before and reads its own cache, as in a real pass."""
    scale = queries.shape[-1] ** -0.5
    for cache in caches:
        mixed = tree_attention(
            queries, new, cache, visibility, scale=scale, implementation=implementation
        )
        queries = mixed.astype(queries.dtype)
    return queries


def attention_timing(
    plan: Plan, kernels: Implementation, bandwidth: float, nodes: int, context: int
) -> Timing:
    kv_heads = plan.model["num_key_value_heads"]
    case = Case(
        nodes, (context,), plan.model["head_dim"], plan.model["num_attention_heads"] // kv_heads
    )
    layers = min(plan.model["num_hidden_layers"], 16)  # Their caches outgrow the L2.
    inputs = *attention_inputs(case, kv_heads), random_caches(plan, context, layers)

    def run(programs: list[Any]) -> str:
        ours, xla = (
            seconds_per_call(plan.sample_seconds, program, *inputs) / layers for program in programs
        )
        floor = size_in_bytes(inputs[-1][0]) / bandwidth
        return timing_row("attention", nodes, context, ours, xla, floor)

    return Timing([attend_in_every_layer.lower(*inputs, name) for name in (kernels, "xla")], run)


@jax.jit
def verify(model: Flat, tree: Tree, cache: Cache) -> Float[Array, "batch nodes vocabulary"]:
    target = model.modules()
    return target.logits(target(tree, cache)[0].hidden, tree.size)


def pass_timing(
    plan: Plan, targets: list[Flat], bandwidth: float, nodes: int, errors: list[float]
) -> Timing:
    """Adds to `errors` the relative difference between the two models' logits."""
    context = plan.contexts[0]
    caches = random_caches(plan, context, plan.model["num_hidden_layers"])
    tree, cache = random_tree(1, nodes), Cache(caches, jnp.array([context]))

    def run(programs: list[Any]) -> str:
        calls = [
            functools.partial(*pair, tree, cache) for pair in zip(programs, targets, strict=True)
        ]
        ours, xla = (seconds_per_call(plan.sample_seconds, call) for call in calls)
        actual, expected = (np.asarray(call()) for call in calls)
        errors.append(float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)))
        floor = size_in_bytes((targets[0], cache)) / bandwidth
        return timing_row("pass", nodes, context, ours, xla, floor)

    return Timing([verify.lower(target, tree, cache) for target in targets], run)


def round_timing(plan: Plan, name: str, target: Decoder, drafters: Sequence[str]) -> Timing:
    built = (gpu_rounds.random_drafter(drafter, target, plan.model) for drafter in drafters)
    arguments = [gpu_rounds.round_arguments(target, each, plan.contexts[0]) for each in built]

    def run(programs: list[Any]) -> str:
        pairs = zip(programs, arguments, strict=True)
        times = [gpu_rounds.seconds_per_round(*pair, plan.rounds) for pair in pairs]
        return "\n".join(
            f"round     {name}, {drafter}: {seconds * 1e6:.0f} us, {seconds / times[0]:.2f} steps"
            for drafter, seconds in zip(drafters, times, strict=True)
        )

    return Timing([gpu_rounds.lower_rounds(each) for each in arguments], run)


def timings(
    plan: Plan, kernels: Implementation, bandwidth: float, errors: list[float]
) -> Iterator[tuple[str, Callable[[], Timing]]]:
    """Each timing's name and what prepares it, the most telling first, in case time runs out."""
    target = functools.cache(lambda name: gpu_rounds.random_target(plan.targets[name], kernels))
    dense = next(iter(plan.targets))
    for name in plan.targets:
        drafters = plan.drafters[: None if name == dense else 2]
        yield f"rounds of {name}", lambda n=name, d=drafters: round_timing(plan, n, target(n), d)

    def on_both() -> list[Flat]:
        """One set of weights, as a model on the kernels and as a model on XLA."""
        ours = Flat.of(target(dense))
        xla = jax.eval_shape(lambda: Flat.of(gpu_rounds.random_target(plan.targets[dense], "xla")))
        return [ours, Flat(xla.structure, ours.leaves)]

    for nodes in plan.nodes:
        yield f"pass of {nodes}", lambda n=nodes: pass_timing(plan, on_both(), bandwidth, n, errors)
    for nodes, context in itertools.product(plan.nodes, plan.contexts):
        prepare = functools.partial(attention_timing, plan, kernels, bandwidth, nodes, context)
        yield f"attention of {nodes} on {context}", prepare


def time_cutoff(plan: Plan, kernels: Implementation) -> Iterator[str]:
    rows = max(plan.nodes) // 4
    scores = 3 * jax.random.normal(jax.random.key(5), (rows, plan.model["vocab_size"]))
    cutoff = jax.jit(functools.partial(score_cutoff, implementation=kernels))
    for top_k, top_p in [(0, 1.0), (20, 0.95), (0, 0.95)]:
        filters = jnp.full(rows, top_k), jnp.full(rows, top_p)
        seconds = seconds_per_call(plan.sample_seconds, cutoff, scores, *filters)
        yield f"cutoff of {rows} rows, top-k {top_k}, top-p {top_p}: {seconds * 1e6:.1f} us a call"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="toy shapes, in interpret mode")
    parser.add_argument(
        "--seconds", type=float, default=300, help="begin nothing after this long (default 300)"
    )
    options = parser.parse_args(argv)
    began, device = time.perf_counter(), jax.devices()[0]
    if not options.tiny and (device.platform != "gpu" or default_implementation() != "pallas"):
        parser.error(
            f"the GPU kernels are not in use on {device.device_kind}. They need an NVIDIA card "
            "from Ampere on, `pip install '.[cuda]'` and SPECJAX_KERNELS unset. Or pass --tiny."
        )
    plan = TINY if options.tiny else REAL
    kernels: Implementation = "interpret" if options.tiny else "pallas"
    print(f"{device.device_kind}, jax {jax.__version__}, {kernels} kernels")
    if not check_kernels(plan, kernels):
        return 1

    bandwidth = device_bandwidth(plan.bandwidth_bytes, plan.sample_seconds)
    print(
        f"\nmeasured bandwidth: {bandwidth / 1e9:.0f} GB/s", *time_cutoff(plan, kernels), sep="\n"
    )
    errors, skipped = [], []

    def in_time(name: str) -> bool:
        if time.perf_counter() - began > options.seconds:
            skipped.append(name)
        return name not in skipped

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # All compile before any is timed.
        wanted = timings(plan, kernels, bandwidth, errors)
        prepared = (prepare() for name, prepare in wanted if in_time(name))
        queue = [(run, [pool.submit(x.compile) for x in lowered]) for lowered, run in prepared]
    print("\nThe floor is the time to read the cache, and for a pass the weights too, once.")
    print("           nodes  cached  kernel us     XLA us   floor us  speed-up  of floor")
    while queue:
        run, programs = queue.pop(0)
        print(run([program.result() for program in programs]), flush=True)

    passed = not errors or verdict("logits of whole passes, relative", float(np.max(errors)), 0.1)
    for script, arguments in plan.scripts:
        if in_time(f"{script.__name__}.py"):
            print()
            passed &= script.main(arguments) == 0
    if skipped:
        print(f"Out of time, so not run: {', '.join(skipped)}. Raise --seconds.")
    print(f"{time.perf_counter() - began:.0f} s in all")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
