"""What lies between an expert's two products."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Activation(NamedTuple):
    """`limits` are those of the first `routed` experts, and of the rest."""

    routed: int
    limits: tuple[float, float]

    def __call__(
        self, expert: Int[Array, ""], gate: Float[Array, "*tile"], up: Float[Array, "*tile"]
    ) -> Float[Array, "*tile"]:
        gate *= jax.nn.sigmoid(gate)
        if min(self.limits) < math.inf:
            limit = jnp.where(expert < self.routed, *map(jnp.float32, self.limits))
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
        return gate * up
