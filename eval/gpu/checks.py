"""The kernels of attention and of sampling against their references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from eval.common.report import verdict
from eval.gpu.plans import Case, Plan
from pallas_kernels import (
    Implementation,
    KeyValues,
    Norm,
    Visibility,
    append_rows,
    rotary_heads,
    score_cutoff,
    tree_attention,
)
from specjax.core.tree import Tree

TOLERANCES = {"bfloat16": 3e-2, "float32": 5e-5}  # TF32 would miss the second by far.
FILTERS = [(0, 1), (1, 1), (20, 1), (5000, 1), (0, 0.5), (0, 0.95), (50, 0.9), (0, 0)]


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
    capacity = case.ring or max(case.lengths)
    cache = random_rows(2, (len(case.lengths), kv_heads, capacity, case.head_size), case.dtype)

    @jax.jit
    def difference(queries: Array, new: KeyValues, cache: KeyValues, seen: Visibility) -> Array:
        attend = functools.partial(tree_attention, scale=case.head_size**-0.5, window=case.window)
        unused = (jnp.arange(capacity) >= seen.length[:, None])[:, None, :, None]
        poisoned = KeyValues(*(jnp.where(unused, jnp.nan, rows) for rows in cache))
        actual = attend(queries, new, poisoned, seen, implementation=kernels)
        return actual - attend(queries, new, cache, seen, implementation="xla")

    return float(np.abs(np.asarray(difference(queries, new, cache, visibility))).max())


def rows_error(case: Case, kv_heads: int, kernels: Implementation) -> float:
    """The largest difference in the queries, and in a cache that has taken half of the nodes."""
    batch, size = len(case.lengths), case.head_size
    tokens = batch, case.nodes
    projected, _ = random_rows(3, (*tokens, kv_heads * (case.group + 2) * size), "float32")
    angles, _ = random_rows(4, (*tokens, size // 2 - 4 * bool(case.window)), "float32")
    capacity = case.ring or max(case.lengths) + case.nodes
    cache = random_rows(2, (batch, kv_heads, capacity, size), case.dtype)
    rows = jnp.broadcast_to(jnp.arange(case.nodes)[::-1], tokens)
    path = jnp.array(case.lengths), rows, jnp.full(batch, (case.nodes + 1) // 2)

    @functools.partial(jax.jit, static_argnames="implementation")
    def run(projected: Array, cache: KeyValues, implementation: Implementation) -> list[Array]:
        norm = Norm(jnp.linspace(0.1, 0.5, size), 1e-6)
        queries, new = rotary_heads(
            *(projected, jnp.cos(angles), jnp.sin(angles)),
            query_norm=norm,
            key_norm=norm,
            kv_heads=kv_heads,
            head_size=size,
            dtype=case.dtype,
            implementation=implementation,
        )
        cache = append_rows(cache, new, *path, ring=bool(case.ring), implementation=implementation)
        return [array.astype(jnp.float32) for array in (queries, *cache)]

    both = zip(run(projected, cache, kernels), run(projected, cache, "xla"), strict=True)
    return float(np.max([np.abs(np.asarray(ours - theirs)).max() for ours, theirs in both]))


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


def check_kernels(plan: Plan, kernels: Implementation) -> bool:
    kv_heads = plan.model["num_key_value_heads"]
    passed = [
        verdict(f"{name} {case}", error(case, kv_heads, kernels), TOLERANCES[case.dtype])
        for name, error in (("attention", attention_error), ("heads and cache", rows_error))
        for case in plan.cases
    ]
    wrong = wrong_cutoffs(plan.model["vocab_size"], kernels)
    return verdict("cutoff, wrong rows", wrong, 0) and all(passed)
