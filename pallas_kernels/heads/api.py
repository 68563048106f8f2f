"""The contract of `rotary_heads`, and the choice of an implementation."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.backend import Implementation, is_pallas, uses_cpu_kernels
from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.heads import cpu, reference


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

    Channel `j < pairs` is rotated with channel `j + pairs`; later channels stay as they are. There
    may be no query heads, or only query heads.
    """
    arguments = (projected, cos, sin, query_norm, key_norm, value_norm, kv_heads, head_size, dtype)
    if uses_cpu_kernels(implementation):
        return cpu.rotary_heads(*arguments, implementation)
    if is_pallas(implementation):
        from pallas_kernels.heads import gpu

        return gpu.rotary_heads(*arguments, interpret=implementation == "interpret")
    return reference.rotary_heads(*arguments)
