"""The operations' contracts, and the dispatch to an implementation.

Activations are float32 between operations. Whatever an operation returns for a padding node (one
from `size` on) is finite and otherwise unspecified, which lets a kernel skip it.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import chunked, reference
from pallas_kernels.cpu import calls, packing
from pallas_kernels.cuts import by_rows
from pallas_kernels.implementations import (
    Implementation,
    branches_are_cheap,
    is_pallas,
    uses_cpu_kernels,
)
from pallas_kernels.matrix import Matrix
from pallas_kernels.records import KeyValues, Norm, Visibility


def linear(
    x: Float[Array, "batch nodes inputs"],
    matrix: Matrix,
    size: Int[Array, " batch"] | None = None,
    *,
    norm: Norm | None = None,
    bias: Float[Array, " rows"] | None = None,
    gated: bool = False,
    residual: Float[Array, "batch nodes outputs"] | None = None,
    first_part: int = 0,
    gelu: bool = False,
) -> Float[Array, "batch nodes outputs"]:
    """`residual + activation(norm(x) @ matrix.T + bias)`, by the matrix's own implementation.

    When `gated`, the matrix has two parts and the activation is `silu(first) * second`, or with
    `gelu` the same with GELU's tanh form. Parts before `first_part` are left out, with their share
    of the bias. A matrix with a `cut` takes only a bias and a residual.
    """
    skipped = sum(matrix.parts[:first_part])
    bias = None if bias is None else bias[skipped:]
    if matrix.cut:
        y = matrix.cut.total(reference.linear(x, matrix.data, None, None, False, None))
        return sum((term for term in (bias, residual) if term is not None), y)
    if uses_cpu_kernels(matrix.implementation):
        return calls.linear(x, matrix, size, norm, bias, gated, residual, first_part, gelu)
    return reference.linear(x, matrix.data, norm, bias, gated, residual, skipped, gelu)


def take_rows(matrix: Matrix, ids: Int[Array, "*ids"]) -> Float[Array, "*ids columns"]:
    """Rows of a one-part matrix, in float32, so that a tied embedding is stored once."""
    if uses_cpu_kernels(matrix.implementation):
        return packing.take_rows(matrix.data, ids, matrix.columns)
    return matrix.data.at[ids].get(mode="clip").astype(jnp.float32)


def rotary_heads(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    *,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    value_norm: Norm | None = None,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[Float[Array, "batch nodes heads head_size"], KeyValues]:
    """Split `[queries; keys; values]` into heads of `dtype`; norm them; rotate queries and keys.

    Channel `j < pairs` turns with channel `j + pairs`; later channels stay as they are. There may
    be no query heads, or only query heads.
    """
    arguments = (projected, cos, sin, query_norm, key_norm, value_norm, kv_heads, head_size, dtype)
    if uses_cpu_kernels(implementation):
        return calls.rotary_heads(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.gpu import heads  # Importing Pallas takes time a CPU can save.

        return heads.rotary_heads(*arguments, interpret=implementation == "interpret")
    return reference.rotary_heads(*arguments)


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    *,
    scale: float,
    window: int | None = None,
    implementation: Implementation,
) -> Float[Array, "batch asked heads head_size"]:
    """Grouped-query attention over the cache and the visible nodes, returned in float32.

    The queries are those of the first nodes, or of all.

    With a `window`, a key is visible only if it stands fewer than `window` positions before the
    query, and the cache is a ring: position `p` is in row `p % rows`, until a later one takes its
    place. The cache is read, never written. Its rows past the length must be finite.
    """
    arguments = (queries, new, cache, visibility, scale, window)
    if uses_cpu_kernels(implementation, queries.shape[-1:]):
        return calls.tree_attention(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.gpu import attention

        return attention.tree_attention(*arguments, interpret=implementation == "interpret")
    if cache.keys.shape[2] > chunked.LEAST_ROWS and window is None and branches_are_cheap("xla"):
        return chunked.tree_attention(queries, new, cache, visibility, scale)
    return reference.tree_attention(*arguments)


def append_rows(
    cache: KeyValues,
    new: KeyValues,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    *,
    ring: bool = False,
    implementation: Implementation,
) -> KeyValues:
    """Write `new`'s rows `rows[:count]` to the cache from slot `start` on, in place if donated.

    Nothing else changes. Rows that would land past the cache's end are dropped; in a `ring` they go
    on from its start, and of two for one slot the later stays.
    """
    arguments = (cache, new, start, rows, count, ring)
    if uses_cpu_kernels(implementation):
        return calls.append_rows(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.gpu import append

        return append.append_rows(*arguments, interpret=implementation == "interpret")
    return reference.append_rows(*arguments)


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    *,
    implementation: Implementation,
) -> Float[Array, " rows"]:
    """The lowest score that survives top-k and then top-p; minus infinity when both are off.

    Scores are finite or minus infinity. Top-k (0 is off) keeps the `k` best. Top-p (1 is off)
    keeps a score if the better ones hold less than `p` of what top-k left. Equal scores stay or
    go together, and the best always stays. With both filters off this costs next to nothing.
    """
    if uses_cpu_kernels(implementation):
        return calls.score_cutoff(scores, top_k, top_p, implementation)
    if is_pallas(implementation):
        from pallas_kernels.gpu import cutoff

        kernel = functools.partial(cutoff.score_cutoff, interpret=implementation == "interpret")
        return by_rows(kernel, scores, top_k, top_p)
    return lax.cond(
        jnp.any((top_k > 0) | (top_p < 1)),
        lambda: reference.score_cutoff(scores, top_k, top_p),
        lambda: jnp.full(len(scores), -jnp.inf, jnp.float32),
    )
