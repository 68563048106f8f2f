"""Gumbel noise that depends only on the seed, the position and the token."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32


def gumbel_noise(
    seed: UInt32[Array, "batch 2"], positions: Int[Array, "batch nodes"], vocabulary: int
) -> Float[Array, "batch nodes vocabulary"]:
    """The noise for every token at these positions."""
    return gumbel_noise_for(seed, positions, jnp.arange(vocabulary, dtype=jnp.int32))


def gumbel_noise_for(
    seed: UInt32[Array, "batch 2"],
    positions: Int[Array, "batch nodes"],
    tokens: Int[Array, "*#rows some"],
) -> Float[Array, "batch nodes some"]:
    key = seed[:, 0, None, None], seed[:, 1, None, None]
    return -jnp.log(-jnp.log1p(-uniform(key, positions[..., None], tokens)))


def uniform(key: tuple[Array, Array], positions: Array, tokens: Array) -> Float[Array, "*shape"]:
    """Small draws give the large noise that lets a rare token win, and keep all their 32 bits."""
    bits = threefry(key, (positions.astype(jnp.uint32), tokens.astype(jnp.uint32)))
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> UInt32[Array, "*shape"]:
    """The first word of Threefry-2x32, the generator behind `jax.random`.

    JAX's own is a loop over whole arrays on a CPU. Written out, it fuses and runs twice as fast.
    """
    words = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    first, second = counter[0] + words[0], counter[1] + words[1]
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            first += second
            second = (second << bits | second >> (32 - bits)) ^ first
        first += words[group % 3]
        second += words[(group + 1) % 3] + np.uint32(group)
    return first
