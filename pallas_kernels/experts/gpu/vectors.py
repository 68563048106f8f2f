"""What the experts' kernels share: single rows in registers, and the early start of a launch."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Ref, plgpu

THREADS = 128


def in_each_warp(length: int) -> Any:
    """A layout in which every warp has all of an even length, and so reduces with no barrier."""
    lanes = math.gcd(length, 32)
    lane_dims = (plgpu.Replicated(32 // lanes), -2)[lanes == 32 :]
    return plgpu.Layout.TILED(plgpu.Tiling(((lanes,), (1,))), (plgpu.Replicated(4),), lane_dims, -1)


def load_row(ref: Ref) -> Float[Array, " length"]:
    """In float32. The length is a multiple of `THREADS`."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // THREADS, 4))
    return registers.load(ref, layout).astype(jnp.float32)


def load_normed(ref: Ref, weight: Ref, eps: float) -> Float[Array, " length"]:
    x = load_row(ref)
    return x * lax.rsqrt(jnp.sum(x * x) / len(x) + eps) * load_row(weight)


def starts(card: Card) -> list[bool]:
    """Whether a launch may start early, in the order to try."""
    return [True, False] if card.copies_in_bulk else [False]


def await_inputs(card: Card, early: bool) -> None:
    """Wait for the launch before, and only then let the next one start.

    The next may therefore read, before its own wait, what was written two launches before it.
    """
    if early and not card.interpret:
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
