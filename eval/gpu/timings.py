"""The timings of `eval.gpu`: kernels, passes of a target, and whole rounds."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eval.common.decoding import DecodeCall
from eval.common.random_models import random_drafter, random_target
from eval.common.timing import seconds_per_call, timed_on_copy
from eval.gpu.checks import attention_inputs, random_rows, random_tree
from eval.gpu.plans import Case, Plan
from pallas_kernels import Implementation, KeyValues, Visibility, score_cutoff, tree_attention
from specjax import core
from specjax.core.interfaces import Cache
from specjax.core.tree import Tree
from specjax.serving.programs import FlatModules, decode_program
from specjax.targets import Decoder


class Timing(NamedTuple):
    """Programs to compile, and a function that times them and returns the lines to print."""

    lowered: list[jax.stages.Lowered]
    run: Callable[[list[Any]], str]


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
def verify(model: FlatModules, tree: Tree, cache: Cache) -> Float[Array, "batch nodes vocabulary"]:
    target = model.modules()
    return target.logits(target(tree, cache)[0].hidden, tree.size)


def pass_timing(
    plan: Plan, targets: list[FlatModules], bandwidth: float, nodes: int, errors: list[float]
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


def decode_call(target: Decoder, drafter: Any, context: int, rounds: int) -> DecodeCall:
    """A call with `context` tokens cached, and room for as many again."""
    vocabulary = target.config.vocab_size
    prompt = jnp.asarray(np.random.default_rng(0).integers(0, vocabulary, (1, context), np.int32))
    state = core.start(target, drafter, prompt, jnp.array([context]), 2 * context)
    state = state._replace(cache=state.cache._replace(length=state.prompt_length))
    request = core.Sampler.create(), core.Stop.create(vocabulary, context)
    return DecodeCall(FlatModules.of((target, drafter)), *request, state, np.int32(rounds))


def seconds_per_round(program: Any, call: DecodeCall) -> float:
    """The median of five calls, after one that warms up."""
    samples = (timed_on_copy(program, *call) for _ in range(6))
    return float(np.median([seconds / int(end.round_count[0]) for seconds, end in samples][1:]))


def round_timing(plan: Plan, name: str, target: Decoder) -> Timing:
    """A random drafter is never right, so this shows what a round costs and not what it yields.

    A stepwise drafter takes as many passes as its nearly flat logits make worthwhile.
    """
    settings, drafters = plan.targets[name]
    built = (random_drafter(drafter, target, settings, plan.model) for drafter in drafters)
    calls = [decode_call(target, each, plan.contexts[0], plan.rounds) for each in built]

    def run(programs: list[Any]) -> str:
        times = list(map(seconds_per_round, programs, calls))
        return "\n".join(
            f"round     {name}, {drafter}: {seconds * 1e6:.0f} us, {seconds / times[0]:.2f} steps"
            for drafter, seconds in zip(drafters, times, strict=True)
        )

    return Timing([decode_program.lower(*call) for call in calls], run)


def timings(
    plan: Plan, kernels: Implementation, bandwidth: float, errors: list[float]
) -> Iterator[tuple[str, Callable[[], Timing]]]:
    """Each timing's name and a function that prepares it. The most useful come first."""
    target = functools.cache(lambda name: random_target(plan.targets[name][0], kernels))
    dense = next(iter(plan.targets))
    for name in plan.targets:
        yield f"rounds of {name}", lambda n=name: round_timing(plan, n, target(n))

    def on_both() -> list[FlatModules]:
        """One set of weights, as a model on the kernels and as a model on XLA."""
        ours = FlatModules.of(target(dense))
        xla = jax.eval_shape(lambda: FlatModules.of(random_target(plan.model, "xla")))
        return [ours, FlatModules(xla.structure, ours.leaves)]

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
