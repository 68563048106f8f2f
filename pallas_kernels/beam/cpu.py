"""Beam search as calls into the C++ kernels. In XLA each is a loop of many small operations.

The references are in `specjax.drafters`. Both functions return the arrays of its `Candidates`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.cpu.ffi import floats, handler, integers


def paired_beam(
    ranking: Float[Array, "batch depth columns"],
    singles: Float[Array, "batch depth columns"],
    context: Float[Array, "batch depth rank"],
    first: Float[Array, "batch rank"],
    predecessors: Float[Array, "columns rank"],
    successors: Float[Array, "columns rank"],
    *,
    count: int,
    width: int,
    bonus: float,
    variant: str,
) -> list[Array]:
    """The `width` likeliest prefixes of each depth, from its `count` best columns by `ranking`.

    Column `c` after `a` scores `singles[c] + sum(predecessors[a] * context * successors[c])`, with
    `first` for the predecessor of depth 1. A step is the log-softmax of that, plus `bonus`.
    """
    call = handler("paired_beam", variant, _prefixes((*ranking.shape[:2], width)))
    operands = map(floats, (ranking, singles, context, first, predecessors, successors))
    return call(*operands, count=count, bonus=np.float32(bonus))


def pool_prefixes(
    tokens: Int[Array, "batch depth entries"],
    prefixes: Int[Array, "batch depth entries"],
    scores: Float[Array, "batch depth entries"],
    width: int,
    variant: str,
) -> list[Array]:
    """The `width` best distinct prefixes of each depth, each step with its best copy's score."""
    call = handler("pool_prefixes", variant, _prefixes((*tokens.shape[:2], width)))
    return call(integers(tokens), integers(prefixes), floats(scores))


def _prefixes(shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, jnp.int32, jnp.float32)]
