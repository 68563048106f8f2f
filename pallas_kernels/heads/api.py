"""The contracts of the operations that make heads, and the choice of an implementation."""

import functools

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.common.backend import Implementation, is_pallas, uses_cpu_kernels
from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.heads import cpu, reference
from pallas_kernels.heads.records import HeadLayout, HeadNorms, Heads
from pallas_kernels.matmul.api import in_stored_order, linear
from pallas_kernels.matmul.matrix import Matrix


def project_heads(
    x: Float[Array, "batch nodes inputs"],
    matrix: Matrix,
    size: Int[Array, " batch"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    layout: HeadLayout,
    *,
    norm: Norm | None = None,
    bias: Float[Array, " rows"] | None = None,
    head_norms: HeadNorms = (None, None, None),
) -> Heads:
    """`linear` and then `rotary_heads`, which a GPU does in one launch.

    The matrix's first part holds the queries. It is left out if the layout has no query heads.
    """
    kernels, first_part = matrix.implementation, int(not layout.heads)
    if is_pallas(kernels) and not isinstance(matrix.data, tuple):
        from pallas_kernels.heads.gpu import heads
        from pallas_kernels.matmul.gpu import Product

        x, norm = in_stored_order(x, matrix, norm)
        product = Product(x, matrix.data, norm and norm.weight, bias)
        weights = tuple(one and one.weight for one in head_norms)
        eps = tuple(one.eps if one else 0.0 for one in (norm, *head_norms))
        return heads(kernels, product, cos, sin, weights, layout=layout, eps=eps)
    projected = linear(x, matrix, size, norm=norm, bias=bias, first_part=first_part)
    rotary = functools.partial(rotary_heads, dtype=matrix.dtype, implementation=kernels)
    return reference.split_heads(projected, cos, sin, layout, head_norms, rotary)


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
    return reference.rotary_heads(*arguments)
