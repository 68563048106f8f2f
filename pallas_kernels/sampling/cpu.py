"""The cutoff and the draw of tokens as calls into the C++ kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.cpu.ffi import floats, handler, integers


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    variant: str,
) -> Float[Array, " rows"]:
    call = handler("score_cutoff", variant, jax.ShapeDtypeStruct((len(scores),), jnp.float32))
    return call(floats(scores), integers(top_k), floats(top_p))


def draw_tokens(
    scores: Float[Array, "batch rows vocabulary"],
    seed: UInt32[Array, "batch 2"],
    positions: Int[Array, "batch rows"],
    temperature: Float[Array, " batch"],
    top_k: Int[Array, " batch"],
    top_p: Float[Array, " batch"],
    min_p: Float[Array, " batch"],
    variant: str,
) -> Int[Array, "batch rows"]:
    """Sample a token from each row of scores. `reference.choose_tokens` specifies it."""
    call = handler("draw_tokens", variant, jax.ShapeDtypeStruct(positions.shape, jnp.int32))
    options = floats(temperature), integers(top_k), floats(top_p), floats(min_p)
    return call(floats(scores), seed, integers(positions), *options)
