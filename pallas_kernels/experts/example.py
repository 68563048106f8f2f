"""Random experts and picks, on which to check and to time the products."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.experts.records import Picks, Rules
from pallas_kernels.matmul.gpu_example import random_weight
from pallas_kernels.matmul.narrow import Narrow


def random_stack(key: Array, shape: tuple[int, int, int], dtype: Any) -> Float[Array, "_ _ _"]:
    """One random matrix under random signs, which is much quicker than a random stack."""
    (count, rows, columns), keys = shape, jax.random.split(key, 3)
    matrix = (jax.random.normal(keys[0], (rows, columns)) * columns**-0.5).astype(dtype)
    flipped = jax.random.bernoulli(keys[1], shape=(count, rows, 1))
    flipped ^= jax.random.bernoulli(keys[2], shape=(count, 1, columns))
    return jnp.where(flipped, -matrix, matrix)


def arguments(
    key: Array, x: Any, norm_weight: Any, picks: Picks, *stacks: Any, rules: Rules
) -> tuple[Any, ...]:
    """Those of `xla.run_picks`. Rows pick among all experts, and this device holds the first."""
    keys, routing, (rows, _) = jax.random.split(key, 6), rules.routing, picks.experts.shape
    merit = jax.random.uniform(keys[0], (rows, routing.experts))
    routed = jax.lax.top_k(merit.at[0, 0].set(1), routing.active)[1]  # At least one pick is here.
    shared = jnp.tile(jnp.arange(rules.held, rules.absent), (rows, 1))
    experts = jnp.concatenate([jnp.where(routed < rules.held, routed, rules.absent), shared], 1)
    return (
        jax.random.normal(keys[1], x.shape) / 10,  # A larger residual would hide errors.
        jax.random.uniform(keys[2], norm_weight.shape, minval=0.5, maxval=1.5),
        Picks(experts, jax.random.uniform(keys[3], experts.shape, minval=0.5)),
        *(
            random_weight(key, x) if isinstance(x, Narrow) else random_stack(key, x.shape, x.dtype)
            for key, x in zip(keys[4:], stacks, strict=True)
        ),
    )
