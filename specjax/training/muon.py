"""Muon as optax defines it, with about a third fewer operations on a CPU.

Every product of Newton-Schulz but the last is symmetric, so the blocks below its diagonal are
copies. And a wide matrix is iterated on through its Gram matrix, which is smaller.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

STEPS, BETA = 4, 0.9
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_HALVED = 256  # rows
_LEAST_WIDENING = 1.5  # columns to a row, from which the Gram matrix saves operations


def muon(rate: float, vector_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Its state is that of `optax.contrib.muon`. Rows are outputs, and vectors are left to Adam."""
    momentum = optax.contrib.scale_by_muon(
        ns_steps=0, beta=BETA, preconditioning="aol", weight_dimension_numbers=_axes
    )

    def by_shape(x: Any, _: Any) -> Array:
        return x * max(1, x.shape[-2] / x.shape[-1]) ** 0.5

    def direction(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        moved, state = momentum.update(updates, state, params)
        return jax.tree.map(jnp.vectorize(orthogonal, signature="(m,n)->(m,n)"), moved), state

    matrices = optax.chain(
        optax.GradientTransformation(momentum.init, direction),
        optax.stateless_with_tree_map(by_shape),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
    vectors = optax.adamw(vector_rate, b2=0.95, weight_decay=0.0, nesterov=True)
    return optax.partition(
        {"muon": matrices, "adam": vectors},
        lambda tensors: jax.tree.map(lambda x: "muon" if x.ndim > 1 else "adam", tensors),
    )


def orthogonal(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Newton-Schulz, after the scaling of an almost orthogonal layer (arXiv 2512.04632)."""
    if len(x) > x.shape[1]:
        return _orthogonal(x.T).T
    return _orthogonal(x)


@jax.jit  # Equal shapes are then traced once.
def _orthogonal(x: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    gram = _symmetric(x, x)
    scale = lax.rsqrt(jnp.maximum(jnp.abs(gram).sum(axis=1, keepdims=True), 1e-8))
    x, gram = x * scale, gram * scale * scale.T
    if x.shape[1] < _LEAST_WIDENING * len(x):
        return _directly(x, gram)
    # The Gram matrix squares the condition number, which a GPU's TF32 products cannot bear.
    return lax.platform_dependent(x, gram, cpu=_through_gram, default=_directly)


def _directly(x: Array, gram: Array) -> Array:
    for step in range(STEPS):
        x = _factor(_symmetric(x, x) if step else gram) @ x
    return x


def _through_gram(x: Array, gram: Array) -> Array:
    """The factors are polynomials of one matrix, so their products are symmetric."""
    total = factor = _factor(gram)
    for _ in range(STEPS - 1):
        gram = _symmetric(_symmetric(factor, gram), factor)
        factor = _factor(gram)
        total = _symmetric(factor, total)
    return total @ x


def _factor(gram: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    return _LINEAR * jnp.eye(len(gram)) + _CUBIC * gram + _QUINTIC * _symmetric(gram, gram)


def _symmetric(
    left: Float[Array, "rows inner"], right: Float[Array, "rows inner"]
) -> Float[Array, "rows rows"]:
    """`left @ right.T`, which must be symmetric."""
    if len(left) < _LEAST_HALVED:
        return left @ right.T
    half = len(left) // 2
    top, corner = left[:half] @ right.T, left[half:] @ right[half:].T
    return jnp.concatenate([top, jnp.concatenate([top[:, half:].T, corner], axis=1)])


def _axes(tensors: Any) -> Any:
    """Stacked experts are separate matrices."""
    return jax.tree.map(
        lambda x: optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2), tensors
    )
