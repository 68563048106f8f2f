"""A drafter's output head: the target's own, on the tokens that the drafter may propose."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Backend, Norm, Quantized, linear, prepare_matrix
from specjax.layers.basic import RMSNorm, soft_cap


class DraftHead(nnx.Module):
    """A copy of the head's `rows` for `tokens`, which are in rising order. It is never trained.

    `cap` is the target's soft cap.
    """

    def __init__(
        self,
        tokens: Int[Array, " draft"],
        rows: Float[Array, "draft hidden"] | Quantized,
        target_norm: RMSNorm,
        precision: Backend,
        cap: float | None = None,
    ) -> None:
        self.size, self.cap = len(tokens), cap
        self.tokens = nnx.Variable(tokens)
        matrix = prepare_matrix([rows], precision.dtype, precision.implementation)
        self.weight = nnx.Variable(matrix)
        self.target_norm = target_norm

    def __call__(
        self,
        hidden: Float[Array, "batch nodes hidden"],
        norm: Norm | None = None,
        size: Int[Array, " batch"] | None = None,
        *,
        capped: bool = True,
    ) -> Float[Array, "batch nodes draft"]:
        """The logits after the drafter's final `norm`, or else after the target's."""
        norm = norm or self.target_norm.operand
        logits = linear(hidden, self.weight.get_value(), size, norm=norm)
        return soft_cap(logits, self.cap if capped else None)

    def token(self, column: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        return self.tokens.get_value()[column]

    def column(self, token: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Each token's column, or -1 for a token outside the draft vocabulary."""
        tokens = self.tokens.get_value()
        column = jnp.searchsorted(tokens, token, method="scan_unrolled").astype(jnp.int32)
        return jnp.where(tokens.at[column].get(mode="clip") == token, column, -1)
