"""The contracts of attention and of cache writes, and the choice of an implementation."""

from typing import TypeVar

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import cpu, packed, reference, xla
from pallas_kernels.common.backend import (
    Implementation,
    branches_are_cheap,
    is_pallas,
    uses_cpu_kernels,
)
from pallas_kernels.common.records import KeyValues, Packed, Visibility

_Caches = TypeVar("_Caches", KeyValues, list[KeyValues])


def cache_rows(tokens: int, implementation: Implementation) -> int:
    """The rows of a cache for so many tokens. The GPU kernel copies rows in eights."""
    return tokens + -tokens % 8 if is_pallas(implementation) else tokens


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues | Packed,
    visibility: Visibility,
    *,
    scale: float,
    window: int | None = None,
    implementation: Implementation,
) -> Float[Array, "batch asked heads head_size"]:
    """Grouped-query attention over the cache and the visible nodes, returned in float32.

    The queries belong to the first `asked` nodes, which may be all of them.

    With a `window`, a key is visible only if it stands fewer than `window` positions before the
    query, and the cache is a ring: position `p` is in row `p % rows`, until a later one takes its
    place. The cache is read, never written. Its rows past the length must be finite.

    A `Packed` cache is no ring, and the batch is then its blocks, row by row.
    """
    if isinstance(cache, Packed):
        return packed.tree_attention(queries, new, cache, visibility, scale, window)
    if is_pallas(implementation):
        from pallas_kernels.attention.gpu.attention import attention

        return attention(
            implementation, queries, new, cache, visibility, scale=scale, window=window
        )
    arguments = (queries, new.with_values(), cache.with_values(), visibility, scale)
    if uses_cpu_kernels(implementation, queries.shape[-1:]):
        return cpu.tree_attention(*arguments, window, implementation)
    if cache.keys.shape[2] > xla.LEAST_ROWS and window is None and branches_are_cheap("xla"):
        return xla.tree_attention(*arguments)
    return reference.tree_attention(*arguments, window)


def append_rows(
    caches: _Caches,
    new: _Caches,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    *,
    ring: bool = False,
    implementation: Implementation,
) -> _Caches:
    """Write `new`'s rows `rows[:count]` to the caches from slot `start` on, in place if donated.

    Nothing else changes. Rows that would land past a cache's end are dropped. In a `ring` they
    wrap around to its start, and a later row overwrites an earlier one. A GPU writes a list of
    caches in one launch.
    """
    if is_pallas(implementation):
        from pallas_kernels.attention.gpu.append import append

        return append(implementation, caches, new, start, rows, count, ring=ring)
    if not uses_cpu_kernels(implementation):
        return reference.append_rows(caches, new, start, rows, count, ring)

    def write(cache: KeyValues, fresh: KeyValues) -> KeyValues:
        return cpu.append_rows(cache, fresh, start, rows, count, ring, implementation)

    return jax.tree.map(write, caches, new, is_leaf=lambda node: isinstance(node, KeyValues))
