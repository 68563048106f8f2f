"""How the delta rule is cut into programs, and how its kernels are launched.

The sizes come from the compiler's reports of shared memory and spills, not from timings.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.delta.records import DeltaRule
from pallas_kernels.gpu.cards import padded

PRECISIONS = {
    "bf16x3": lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    "bf16x6": lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
    "float32": lax.Precision.HIGHEST,
}
"""The ways to multiply float32 tiles. The first two sum 3 or 6 products of bfloat16 parts."""


class DeltaTiles(NamedTuple):
    """A program takes `nodes` nodes, and `span` rows of the state, at a time.

    `solve_warps` serve the last stage of a tree that is wider than a tile.
    """

    nodes: int
    span: int
    warps: int
    precision: str
    solve_warps: int = 8


def verify_tiles(rule: DeltaRule, nodes: int, dtype: DTypeLike) -> DeltaTiles:
    """Three products keep 16 bits, far more than the inputs of a bfloat16 model have."""
    if jnp.dtype(dtype) == jnp.float32:
        return DeltaTiles(16, min(padded(rule.key_size), 32), 8, "bf16x6")
    return DeltaTiles(min(padded(nodes), 32), min(padded(rule.key_size), 64), 8, "bf16x3")


def commit_tiles(key_size: int, steps: int) -> DeltaTiles:
    """An error in the state would stay for all later tokens, so commits keep all of float32."""
    return DeltaTiles(1 if steps == 1 else 16, min(padded(key_size), 32), 4, "bf16x6")


class Launcher(NamedTuple):
    """Runs kernels that know their operands by name, compiled or interpreted."""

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
        return pl.pallas_call(
            lambda inputs, outputs: kernel(SimpleNamespace(**inputs | outputs)),
            out_shape=(outputs,),
            grid=grid,
            input_output_aliases={reads.index(x): writes.index(x) for x in writes if x in reads},
            # A further stage would move loads ahead of the stores that they wait for.
            compiler_params=triton.CompilerParams(warps or self.tiles.warps, num_stages=1),
            interpret=self.interpret,
            name=name,
        )(inputs)[0]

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


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
