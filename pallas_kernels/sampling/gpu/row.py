"""A row of logits in a kernel: its tiles, and their scores after penalties and barred tokens."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.launch import Index, Ref, plgpu
from pallas_kernels.sampling.records import Sampler
from pallas_kernels.sampling.reference import penalise

THREADS = 128
# A token's marks: three bits, and `SEEN` for each time that the prompt holds it.
NEVER, NOT_FIRST, ENDS, SEEN = 1, 2, 4, 8

_Carry = TypeVar("_Carry")


class Tile(NamedTuple):
    """Past the end of the row, logits and scores are minus infinity."""

    tokens: Int[Array, " width"]
    logits: Float[Array, " width"]
    scores: Float[Array, " width"]


class Rules(NamedTuple):
    """What turns a node's logits into scores. It does nothing unless some mark is `heeded`."""

    sampler: Sampler
    marks: Ref
    counts: Ref
    bias: Ref | None
    heeded: Int[Array, ""]
    drafts: Ref | None


class Row(NamedTuple):
    """It is read in tiles of `width` tokens, which is at most its length."""

    logits: Ref
    width: int
    rules: Rules | None = None

    @property
    def vocabulary(self) -> int:
        return self.logits.shape[0]

    @property
    def layout(self) -> Any:
        """A thread reads adjacent tokens together, as far as the rows' alignment allows."""
        together = math.gcd(self.vocabulary, self.width // THREADS, 4)
        return plgpu.Layout.WG_STRIDED((self.width,), vec_size=together)

    def full(self, value: float) -> Float[Array, " width"]:
        return registers.full((self.width,), value, self.layout)

    def load(self, ref: Ref, first: Index) -> Array:
        return registers.load(ref.at[pl.ds(first, self.width)], self.layout)

    def fold(
        self,
        step: Callable[[Tile, _Carry], _Carry],
        carry: _Carry,
        first: Index = 0,
        stride: int | None = None,
    ) -> _Carry:
        """Fold `step` over the tiles that start at `first` and at every `stride` after it."""
        stride = stride or self.width

        def fetch(index: Index) -> Array:
            return self.load(self.logits, self._inside(first + index * stride))

        def advance(index: Array, state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
            following = fetch(index + 1)  # This load is under way while the step computes.
            return following, step(self._tile(first + index * stride, state[0]), state[1])

        steps = lax.div(jnp.int32(self.vocabulary + stride - 1) - first, jnp.int32(stride))
        return lax.fori_loop(0, steps, advance, (fetch(0), carry))[1]

    def _inside(self, start: Index) -> Array:
        """There is no masked load, so a tile that would pass the end is moved back."""
        return jnp.minimum(start, self.vocabulary - self.width)

    def _tile(self, start: Index, logits: Float[Array, " width"]) -> Tile:
        first = self._inside(start)
        tokens = first + plgpu.layout_cast(lax.iota(jnp.int32, self.width), self.layout)
        logits = jnp.where(tokens >= start, logits.astype(jnp.float32), -jnp.inf)
        if (rules := self.rules) is None:
            return Tile(tokens, logits, logits)

        def scores() -> Array:
            marks, counts = self.load(rules.marks, first), self.load(rules.counts, first)
            if rules.drafts is not None:
                counts = self._with_drafts(counts, rules.drafts, first, tokens)
            biased = logits if rules.bias is None else logits + self.load(rules.bias, first)
            found = penalise(rules.sampler, biased, marks >= SEEN, counts)
            return jnp.where(marks & (rules.heeded & (SEEN - 1)) != 0, -jnp.inf, found)

        return Tile(tokens, logits, lax.cond(rules.heeded != 0, scores, lambda: logits))

    def _with_drafts(self, counts: Array, ref: Ref, first: Array, tokens: Array) -> Array:
        """Count the drafts that fall in a tile. Most tiles have none."""
        drafts = registers.load(ref, plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1))

        def next_from(token: Array) -> Array:
            return jnp.min(jnp.where(drafts >= token, drafts, self.vocabulary))

        def count(state: tuple[Array, Array]) -> tuple[Array, Array]:
            draft, counts = state
            times = jnp.sum((drafts == draft).astype(jnp.int32))
            return next_from(draft + 1), jnp.where(tokens == draft, counts + times, counts)

        end = first + self.width
        return lax.while_loop(lambda state: state[0] < end, count, (next_from(first), counts))[1]
