"""`score_cutoff` by sorting, in plain `jax.numpy`: the specification, and the fallback."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
) -> Float[Array, " rows"]:
    falling = jnp.sort(scores, axis=-1, descending=True)
    kth = jnp.take_along_axis(falling, jnp.clip(top_k - 1, 0, scores.shape[1] - 1)[:, None], axis=1)
    kept = (top_k[:, None] == 0) | (falling >= kth)
    probabilities = jax.nn.softmax(jnp.where(kept, falling, -jnp.inf))
    mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
    kept &= (top_p[:, None] >= 1) | (mass_before < top_p[:, None])
    cutoff = jnp.min(jnp.where(kept, falling, falling[:, :1]), axis=-1)
    return jnp.where((top_k > 0) | (top_p < 1), cutoff, -jnp.inf)
