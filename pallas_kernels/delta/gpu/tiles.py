"""How the delta rule is cut into programs, and how its kernels are launched.

The sizes come from the compiler's reports of shared memory and spills, not from timings.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.delta.records import DeltaRule
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_cards import padded
from pallas_kernels.gpu.triton_launch import kernel_call

PRECISIONS = {
    "bf16x3": lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    "bf16x6": lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    "float32": lax.Precision.HIGHEST,
}
"""The ways to multiply float32 tiles. The first two sum 3 or 6 products of bfloat16 parts."""

TERMS_TILE = 16
"""The number of nodes in a program that only computes the recurrence's inputs."""


class DeltaTiles(NamedTuple):
    """A program takes `nodes` nodes, and `span` rows of the state, at a time."""

    nodes: int
    span: int
    warps: int
    precision: str


def verify_tiles(rule: DeltaRule, nodes: int, dtype: DTypeLike) -> DeltaTiles:
    """bf16x3 keeps 16 bits of mantissa, far more than a bfloat16 model's inputs have."""
    if jnp.dtype(dtype) == jnp.float32:
        return DeltaTiles(16, min(padded(rule.key_size), 32), 8, "bf16x6")
    return DeltaTiles(min(padded(nodes), 32), min(padded(rule.key_size), 64), 8, "bf16x3")


def commit_tiles(key_size: int, steps: int) -> DeltaTiles:
    """An error in the state would stay for all later tokens, so commits use full precision."""
    return DeltaTiles(1 if steps == 1 else 16, min(padded(key_size), 32), 4, "bf16x6")


class Launcher(NamedTuple):
    """Launches kernels that access their operands by name, compiled or interpreted."""

    tiles: DeltaTiles
    interpret: bool

    def __call__(
        self,
        kernel: Callable[[SimpleNamespace], None],
        name: str,
        grid: tuple[int, ...],
        inputs: dict[str, Array],
        outputs: dict[str, jax.ShapeDtypeStruct],
        warps: int | None = None,
    ) -> dict[str, Array]:
        """An output that has the name of an input takes over its buffer."""
        reads, writes = sorted(inputs), sorted(outputs)
        aliases = {reads.index(x): writes.index(x) for x in writes if x in reads}

        def named(inputs: dict[str, Ref], outputs: dict[str, Ref]) -> None:
            kernel(SimpleNamespace(**inputs | outputs))

        # A second pipeline stage would move loads ahead of the stores that they wait for.
        warps, stages = warps or self.tiles.warps, 1
        call = kernel_call(named, name, grid, (outputs,), self.interpret, warps, stages, aliases)
        return call(inputs)[0]

    def product(
        self, left: Float[Array, "_ _"], right: Float[Array, "_ _"], axes: tuple[int, int] = (1, 0)
    ) -> Float[Array, "_ _"]:
        """The product of two tiles, summed over an axis of each."""
        precision = PRECISIONS["float32" if self.interpret else self.tiles.precision]
        return lax.dot_general(left, right, ((axes[:1], axes[1:]), ((), ())), precision)

    def barrier(self) -> None:
        """Make what a program has stored visible to all its threads."""
        if not self.interpret:
            triton.debug_barrier()
