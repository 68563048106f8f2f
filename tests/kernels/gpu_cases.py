"""Inputs that the kernels' tests share."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import KeyValues, Quantized, Visibility
from pallas_kernels.matmul.narrow import Narrow


def ancestry(parents):
    """The mask and the depths of a tree in which parents come first."""
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents[1:], start=1):
        mask[node] |= mask[parent]
    return mask, mask.sum(axis=1) - 1


def attention_inputs(
    lengths,
    nodes,
    *,
    shape="tree",
    sizes=None,
    kv_heads=2,
    group=2,
    head_size=16,
    capacity=100,
    dtype=jnp.float32,
    seed=0,
):
    """Random `(queries, new, cache, visibility)`. `shape` is "tree", "chain" or "block"."""
    random = np.random.default_rng(seed)
    batch = len(lengths)
    sizes = np.array([nodes] * batch if sizes is None else sizes)

    def normal(*axes):
        return jnp.asarray(random.standard_normal((batch, *axes, head_size)).astype(dtype))

    def parents():
        return (
            random.integers(0, np.arange(nodes).clip(1))
            if shape == "tree"
            else range(-1, nodes - 1)
        )

    masks, depths = map(np.stack, zip(*(ancestry(parents()) for _ in lengths), strict=True))
    if shape == "block":
        masks |= np.arange(nodes) < sizes[:, None, None]
    counts = (jnp.asarray(np.array(x, np.int32)) for x in (depths, sizes, lengths))
    return (
        normal(nodes, kv_heads * group),
        KeyValues(normal(kv_heads, nodes), normal(kv_heads, nodes)),
        KeyValues(normal(kv_heads, capacity), normal(kv_heads, capacity)),
        Visibility(jnp.asarray(masks), *counts),
    )


def quantized_zeros(coding, *shape):
    """For `jax.eval_shape`."""
    group_of = np.arange(shape[-1]) // coding.group
    scales = jnp.zeros((*shape[:-1], group_of[-1] + 1))
    return Quantized(jnp.zeros(shape, "u1"), scales, scales.astype("u1"), group_of, coding)


def narrow_shape(coding, *shape):
    return jax.eval_shape(lambda: Narrow.of(quantized_zeros(coding, *shape), jnp.dtype("bfloat16")))


def equations(jaxpr):
    """Every equation, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from equations(inner)
