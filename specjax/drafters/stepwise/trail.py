"""What a round's passes attend to, in a drafter whose one layer has a cache of its own.

Row `t` of that cache joins the target's state at `t` with token `t + 1`. The first pass computes
the last committed row again, in order to have its output.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pallas_kernels import KeyValues, Visibility
from specjax.core.tree import pick
from specjax.drafters.stepwise.descent import Beam


class Trail(NamedTuple):
    """The keys and values of this round's passes, latest first, and the latest pass's mask."""

    rows: KeyValues
    sees: Bool[Array, "batch beam rows"]

    @staticmethod
    def empty(cache: KeyValues, beam: int, steps: int) -> "Trail":
        """Room for `steps` passes. `cache` is an empty one, of any capacity."""
        rows = beam * steps
        empty = jax.tree.map(lambda x: x[:, :, :1].repeat(rows, 2), cache)
        return Trail(empty, jnp.zeros((len(cache.keys), beam, rows), bool))

    def view(
        self, beam: Beam, length: Int[Array, " batch"]
    ) -> tuple[Visibility, Int[Array, "batch beam"]]:
        """What the beam's nodes see, and their positions. The anchor stands at `length`."""
        (batch, width), rows = beam.tokens.shape, self.sees.shape[2]
        before = jnp.maximum(length - 1, 0)
        ages = jnp.arange(rows, dtype=jnp.int32) // width
        depths = jnp.broadcast_to(jnp.maximum(beam.number - ages, 0), (batch, rows))
        inherited = jnp.pad(pick(self.sees, beam.parents), ((0, 0), (0, 0), (width, 0)))
        mask = jnp.pad(inherited[..., :rows], ((0, 0), (0, rows - width), (0, 0)))
        mask |= jnp.eye(rows, dtype=bool)
        used = jnp.where(beam.size > 0, beam.number * width + 1, 0)  # The oldest is the anchor's.
        return Visibility(mask, depths, used, before), before[:, None] + depths[:, :width]

    def after(self, rows: KeyValues, visibility: Visibility) -> "Trail":
        """The trail that a pass leaves, given its `view` and the rows that attention returned."""
        return Trail(rows, visibility.mask[:, : self.sees.shape[1]])
