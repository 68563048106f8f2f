"""The contracts of attention and of cache writes, and the choice of an implementation."""

from jaxtyping import Array, Float, Int

from pallas_kernels.attention import cpu, reference, xla
from pallas_kernels.common.backend import (
    Implementation,
    branches_are_cheap,
    is_pallas,
    uses_cpu_kernels,
)
from pallas_kernels.common.records import KeyValues, Visibility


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

    The queries belong to the first `asked` nodes, which may be all of them.

    With a `window`, a key is visible only if it stands fewer than `window` positions before the
    query, and the cache is a ring: position `p` is in row `p % rows`, until a later one takes its
    place. The cache is read, never written. Its rows past the length must be finite.
    """
    arguments = (queries, new, cache, visibility, scale, window)
    if uses_cpu_kernels(implementation, queries.shape[-1:]):
        return cpu.tree_attention(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.attention.gpu import attention

        return attention.tree_attention(*arguments, interpret=implementation == "interpret")
    if cache.keys.shape[2] > xla.LEAST_ROWS and window is None and branches_are_cheap("xla"):
        return xla.tree_attention(queries, new, cache, visibility, scale)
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

    Nothing else changes. Rows that would land past the cache's end are dropped. In a `ring` they
    wrap around to its start, and a later row overwrites an earlier one.
    """
    arguments = (cache, new, start, rows, count, ring)
    if uses_cpu_kernels(implementation):
        return cpu.append_rows(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.attention.gpu import append

        return append.append_rows(*arguments, interpret=implementation == "interpret")
    return reference.append_rows(*arguments)
