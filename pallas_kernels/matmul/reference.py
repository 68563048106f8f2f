"""`linear` in plain `jax.numpy`: the specification, and what runs without the CPU kernels."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.common.numerics import activate, einsum, rms_norm
from pallas_kernels.common.records import Norm
from pallas_kernels.matmul.narrow import Narrow

# XLA copies a slice of a weight, which pays only for more rows than decoding and prefill have.
_MANY_ROWS_ON_CPU, _MANY_ROWS = 128, 512


def linear(
    x: Float[Array, "batch nodes inputs"],
    weight: Float[Array, "rows inputs"] | Narrow,
    norm: Norm | None = None,
    bias: Float[Array, " kept"] | None = None,
    gated: bool = False,
    residual: Float[Array, "batch nodes outputs"] | None = None,
    skipped: int = 0,
    gelu: bool = False,
) -> Float[Array, "batch nodes outputs"]:
    if norm is not None:
        x = rms_norm(x, norm)
    if isinstance(weight, Narrow):
        # Tied to the inputs, the widening cannot be moved out of a loop and kept.
        x, narrow = lax.optimization_barrier((x, weight))
        wide = narrow.widen()
    else:
        wide = weight
    y = _without_first_rows(x.astype(wide.dtype), wide, skipped)
    return finish(y, bias, gated, residual, gelu)


def finish(
    y: Float[Array, "batch nodes kept"],
    bias: Float[Array, " kept"] | None,
    gated: bool,
    residual: Float[Array, "batch nodes outputs"] | None,
    gelu: bool,
) -> Float[Array, "batch nodes outputs"]:
    if bias is not None:
        y += bias
    if gated:
        gate, up = jnp.split(y, 2, axis=-1)
        y = activate(gate, gelu) * up
    return y if residual is None else residual + y


def _without_first_rows(x: Array, weight: Array, skipped: int) -> Array:
    def product(many: int) -> Array:
        if x.shape[0] * x.shape[1] >= many:
            return _product(x, weight[skipped:])
        return _product(x, weight)[..., skipped:]

    if not skipped:
        return _product(x, weight)
    return lax.platform_dependent(
        cpu=lambda: product(_MANY_ROWS_ON_CPU), default=lambda: product(_MANY_ROWS)
    )


def _product(x: Array, weight: Array) -> Array:
    def direct(x: Array, weight: Array) -> Array:
        return einsum("bni,oi->bno", x, weight)

    def doubled(x: Array, weight: Array) -> Array:
        return direct(jnp.pad(x, ((0, 0), (0, 1), (0, 0))), weight)[:, :1]

    if x.shape[:2] == (1, 1) and x.dtype == jnp.bfloat16:
        # XLA's CPU product of exactly one bfloat16 row is several times slower than that of two.
        return lax.platform_dependent(x, weight, cpu=doubled, default=direct)
    return direct(x, weight)
