"""Rounds weights to 8 or 4 bits, without calibration data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt8

from pallas_kernels.matmul.headers import COMPACT_STEP
from pallas_kernels.matmul.quantized import Coding, Quantized

CODINGS = {"int8": Coding("int8", 64), "int4": Coding("int4", 32, compact=True)}
"""8.5 and 4.5 bits a weight."""

# The compact scales that are tried, in steps from the least one that spans a group's range.
_TRIED = (0, -1, -2, -3, 1)
_FEW, _MANY = 1 << 14, 1 << 19  # weights in a call, so that two programs serve every shape


def quantize(weight: Float[np.ndarray, "*leading rows columns"], kind: str) -> Quantized:
    """A group's codes depend on that group alone, so a shard gets those of the whole matrix."""
    coding, (*rows, columns) = CODINGS[kind], weight.shape
    if padding := -columns % coding.group:
        weight = np.pad(weight, [*[(0, 0)] * len(rows), (0, padding)])
    groups = weight.reshape(-1, coding.group)
    step = (_MANY if weight.size > 4 * _FEW else _FEW) // coding.group
    calls = []
    for first in range(0, len(groups), step):
        some = groups[first : first + step]
        full = some if len(some) == step else np.pad(some, ((0, step - len(some)), (0, 0)))
        calls.append(_round(full, coding))
    codes, scales, zeros = (
        np.concatenate(parts)[: len(groups)].reshape(*rows, -1)
        for parts in zip(*calls, strict=True)
    )
    return Quantized(
        codes[..., :columns], scales, zeros, np.arange(columns) // coding.group, coding
    )


@functools.partial(jax.jit, static_argnames="coding")
def _round(
    groups: Float[Array, "groups size"], coding: Coding
) -> tuple[UInt8[Array, "groups size"], Float[Array, " groups"], UInt8[Array, " groups"]]:
    values, top = groups.astype(jnp.float32), 2**coding.bits - 1
    low, high = values.min(axis=1, initial=0), values.max(axis=1, initial=0)

    def zero_for(scale: Array) -> Array:
        """It centres the codes on the group's range."""
        return jnp.clip(jnp.round((top - (low + high) / scale) / 2), 0, top)

    def codes_for(scale: Array) -> Array:
        return jnp.clip(jnp.round(values * (1 / scale)[:, None]) + zero_for(scale)[:, None], 0, top)

    # The low bits of a stored scale hold the zero point.
    unit = COMPACT_STEP if coding.compact else top + 1
    spanning = lax.bitcast_convert_type(jnp.maximum((high - low) / top, 1e-30), jnp.int32)
    tried = [
        lax.bitcast_convert_type((spanning + (1 + step) * unit - 1) & -unit, jnp.float32)
        for step in (_TRIED if coding.compact else (0,))
    ]
    scale = tried[0]
    if coding.compact:
        # A large weight's error counts more, as clipping one harms a model most.
        importance = jnp.abs(values) + (high - low)[:, None] / 4
        misses = ((codes_for(s) - zero_for(s)[:, None]) * s[:, None] - values for s in tried)
        errors = jnp.stack([jnp.sum(importance * miss * miss, axis=1) for miss in misses])
        scale = jnp.choose(jnp.argmin(errors, axis=0), tried, mode="clip")
    codes, zeros = codes_for(scale).astype(jnp.uint8), zero_for(scale).astype(jnp.uint8)
    return codes, jnp.where(jnp.isfinite(values.sum(axis=1)), scale, jnp.inf), zeros
