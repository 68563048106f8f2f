"""The gated activation between an expert's two products."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.experts.records import Mixture


class Activation(NamedTuple):
    """`limits` holds the clamp of the first `routed` experts, and that of the shared ones."""

    routed: int
    limits: tuple[float, float]
    gelu: bool

    @staticmethod
    def of(mixture: Mixture) -> "Activation":
        return Activation(mixture.routing.experts, mixture.limits, mixture.gelu)

    def __call__(
        self, expert: Int[Array, ""], gate: Float[Array, "*tile"], up: Float[Array, "*tile"]
    ) -> Float[Array, "*tile"]:
        # GELU's tanh form, too, multiplies its argument by a sigmoid.
        slope = math.sqrt(8 / math.pi) * (1 + 0.044715 * gate * gate) if self.gelu else 1
        gate *= jax.nn.sigmoid(gate * slope)
        if min(self.limits) < math.inf:
            limit = jnp.where(expert < self.routed, *map(jnp.float32, self.limits))
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        return gate * up
