"""How a projection divides into heads."""

from typing import NamedTuple

from jaxtyping import Array, Float

from pallas_kernels.common.records import KeyValues, Norm

HeadNorms = tuple[Norm | None, Norm | None, Norm | None]
"""Those of the queries, the keys and the values."""


class HeadLayout(NamedTuple):
    """The matrix's rows are the query heads, the key heads and the value heads, in that order.

    When `gated`, a gate follows each query head. With `keys_as_values`, the keys' rows also give
    the values.
    """

    heads: int
    kv_heads: int
    head_size: int
    gated: bool = False
    keys_as_values: bool = False

    @property
    def slots(self) -> tuple[int, int, int]:
        """The rows of the queries with their gates, of the keys and of the values, in heads."""
        values = 0 if self.keys_as_values else self.kv_heads
        return self.heads * (1 + self.gated), self.kv_heads, values


class Heads(NamedTuple):
    queries: Float[Array, "batch nodes heads head_size"]
    new: KeyValues
    gates: Float[Array, "batch nodes heads head_size"] | None  # float32, before their activation
