"""Trees built with the sampler's own noise.

A sample is the best token after adding noise that depends only on the seed and the position. A
drafter that adds the same noise ranks tokens by what the target will pick, not by what it might.
The text cannot change, because the target's choice never depends on the tree.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import Implementation, branches_are_cheap
from specjax.core.sampling import Sampler, gumbel_noise_for

# The drafter's logits are inexact, so the noise is damped. At temperature T and depth d, a token
# scores `(logit + WEIGHT * DECAY**(d - 1) * T * noise) / (1 + FLATTEN * T)`. These gave the longest
# rounds at T = 1 on training prompts that SmolLM2-135M-Instruct's drafters had not seen.
WEIGHT, DECAY, FLATTEN = 0.85, 0.9, 0.25
# The odds of a token that lookup copies grow by `exp(T * COPY_WEIGHT * (noise - COPY_OFFSET))`.
COPY_WEIGHT, COPY_OFFSET = 0.7, 1.5


class Noise(NamedTuple):
    """A token's score becomes `gain * score + bonus`."""

    gain: Float[Array, "batch 1 1"]
    bonus: Float[Array, "batch depth columns"]


def read_noise(
    sampler: Sampler,
    length: Int[Array, " batch"],
    depth: int,
    tokens: Int[Array, " columns"],
    implementation: Implementation,
) -> Noise:
    """The noise of these tokens at each depth after position `length`. Greedy rows get none."""
    steps = jnp.arange(depth, dtype=jnp.int32)
    temperature = sampler.temperature[:, None, None]
    gain = 1 / (1 + FLATTEN * temperature)

    def bonus() -> Array:
        noise = gumbel_noise_for(sampler.seed, length[:, None] + 1 + steps, tokens)
        return gain * temperature * WEIGHT * DECAY ** steps[:, None] * noise

    if not branches_are_cheap(implementation):
        return Noise(gain, bonus())
    nothing = jnp.zeros((len(length), depth, len(tokens)), jnp.float32)
    return Noise(gain, lax.cond(jnp.any(temperature > 0), bonus, lambda: nothing))


def with_noise(
    logits: Float[Array, "batch depth columns"], noise: Noise | None
) -> Float[Array, "batch depth columns"]:
    return noise.gain * logits + noise.bonus if noise else logits


def copy_odds(
    sampler: Sampler, length: Int[Array, " batch"], tokens: Int[Array, "batch depth matches"]
) -> Float[Array, "batch depth matches"]:
    """What the noise multiplies the odds of copied tokens by."""
    positions = length[:, None] + 1 + jnp.arange(tokens.shape[1], dtype=jnp.int32)
    noise = gumbel_noise_for(sampler.seed, positions, tokens)
    exponent = sampler.temperature[:, None, None] * COPY_WEIGHT * (noise - COPY_OFFSET)
    return jnp.exp(jnp.minimum(exponent, 30))
