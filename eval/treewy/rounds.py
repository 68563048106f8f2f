"""The layers, rounds and two methods that `eval.treewy` compares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels import (
    DeltaRule,
    DeltaState,
    DeltaWeights,
    Implementation,
    Visibility,
    delta_commit,
    delta_verify,
)
from pallas_kernels.delta import snapshots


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


class Method(NamedTuple):
    """`prepare` turns a settled state into one of the kind that the method decodes with."""

    verify: Callable[..., tuple[Array, Any]]
    commit: Callable[..., DeltaState]
    prepare: Callable[[DeltaState], DeltaState] = DeltaState.settled


class Round(NamedTuple):
    """One layer's inputs for a round: a tree, and the path to its deepest node."""

    projected: Array
    weights: DeltaWeights
    state: DeltaState
    visibility: Visibility
    path: Array
    count: Array  # type: ignore[assignment]


def treewy_method(rule: DeltaRule, kernels: Implementation, dtype: str = "bfloat16") -> Method:
    def prepare(state: DeltaState) -> DeltaState:
        return state._replace(deferred=rule.empty_state(len(state.recent), kernels).deferred)

    return Method(
        functools.partial(delta_verify, rule=rule, dtype=dtype, implementation=kernels),
        functools.partial(delta_commit, implementation=kernels),
        prepare,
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
    state = jax.tree.map(lambda x: normal(*x.shape), jax.eval_shape(lambda: rule.empty_state(1)))
    size = np.array([nodes], np.int32)
    tree = mask[None], depths[None], size, 0 * size
    projected, weights, state, tree, path, count = jax.device_put(
        (projected, weights, state, tree, path[None], depths.max(keepdims=True) + 1)
    )
    return Round(projected, weights, state, Visibility(*tree), path, count)
