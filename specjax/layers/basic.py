"""Projections, norms, the gated MLP and the soft cap."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Norm, linear, rms_norm, take_rows
from specjax.checkpoints.weights import Weights


class RMSNorm(nnx.Module):
    """An RMS norm's weight. The next kernel usually applies it, as an `operand`.

    With `from_one`, the checkpoint stores the weight's difference from 1.
    """

    def __init__(self, weights: Weights, width: int, eps: float, *, from_one: bool = False) -> None:
        weight = weights.tensor("weight", (width,)).astype(np.float32)
        self.weight = nnx.Param(jax.device_put(1 + weight if from_one else weight))
        self.eps = eps

    @property
    def operand(self) -> Norm:
        return Norm(self.weight.get_value(), self.eps)

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        """Apply the norm alone, where no kernel follows that could fuse it."""
        return rms_norm(x, self.operand)


class Linear(nnx.Module):
    """Projections of one input, given by name with their widths, computed as one product."""

    def __init__(
        self, weights: Weights, parts: Mapping[str, int], inputs: int, *, bias: bool = False
    ) -> None:
        matrices = {f"{name}.weight": rows for name, rows in parts.items()}
        self.weight = nnx.Param(weights.matrix(matrices, inputs))
        biases = [weights.vector(f"{name}.bias", rows) for name, rows in parts.items() if bias]
        self.bias = nnx.Param(jnp.concatenate(biases)) if bias else None

    def __call__(
        self,
        x: Float[Array, "batch nodes inputs"],
        size: Int[Array, " batch"] | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Float[Array, "batch nodes outputs"] | None = None,
        first_part: int = 0,
        gelu: bool = False,
    ) -> Float[Array, "batch nodes outputs"]:
        """See `pallas_kernels.linear`."""
        return linear(
            x,
            self.weight.get_value(),
            size,
            norm=norm,
            bias=None if self.bias is None else self.bias.get_value(),
            gated=gated,
            residual=residual,
            first_part=first_part,
            gelu=gelu,
        )

    def rows(self, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        """The matrix as an embedding table."""
        return take_rows(self.weight.get_value(), ids)


@dataclasses.dataclass(frozen=True)
class MLPConfig:
    width: int
    bias: bool = False
    gelu: bool = False  # or else SiLU


class MLP(nnx.Module):
    def __init__(self, weights: Weights, hidden: int, config: MLPConfig) -> None:
        width, bias, self.gelu = config.width, config.bias, config.gelu
        self.gate_up_proj = Linear(
            weights, {"gate_proj": width, "up_proj": width}, hidden, bias=bias
        )
        self.down_proj = Linear(weights, {"down_proj": hidden}, width, bias=bias)

    def __call__(
        self, x: Float[Array, "batch nodes hidden"], norm: Norm, size: Int[Array, " batch"]
    ) -> Float[Array, "batch nodes hidden"]:
        """`x + mlp(norm(x))`."""
        return self.branch(x, norm, size, residual=x)

    def branch(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm | None,
        size: Int[Array, " batch"],
        residual: Float[Array, "batch nodes hidden"] | None = None,
    ) -> Float[Array, "batch nodes hidden"]:
        """`residual + mlp(norm(x))`."""
        inner = self.gate_up_proj(x, size, norm=norm, gated=True, gelu=self.gelu)
        return self.down_proj(inner, size, residual=residual)


def soft_cap(logits: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return cap * jnp.tanh(logits / cap) if cap else logits
