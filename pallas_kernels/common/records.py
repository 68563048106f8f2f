"""The groups of arrays that the operations pass around."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int


class KeyValues(NamedTuple):
    """Keys and values: those of a cache, or those of the nodes in one pass.

    Where the values have no channels, as in latent attention, the keys serve as values too.
    """

    keys: Float[Array, "batch kv_heads rows head_size"]
    values: Float[Array, "batch kv_heads rows value_size"]

    def with_values(self) -> "KeyValues":
        return self if self.values.shape[-1] else KeyValues(self.keys, self.keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A cache for training, each of whose rows serves several blocks and may hold several texts.

    A block's own cache is its row from `start` on. Beyond `most_scores`, attention goes by tiles.
    """

    keys: Float[Array, "batch kv_heads rows head_size"]
    values: Float[Array, "batch kv_heads rows head_size"]
    start: Int[Array, "batch blocks"]
    most_scores: int = dataclasses.field(metadata={"static": True})


class Visibility(NamedTuple):
    """What each node of a pass attends to.

    Node `i` stands at position `length + depths[i]`. It sees the `length` cached positions, and
    node `j` where `mask[i, j]`. Nodes from `size` on are padding: no live node sees one.
    """

    mask: Bool[Array, "batch nodes nodes"]
    depths: Int[Array, "batch nodes"]
    size: Int[Array, " batch"]
    length: Int[Array, " batch"]


class Norm(NamedTuple):
    """An RMS norm over the last axis. `eps` is a Python number."""

    weight: Float[Array, " width"]
    eps: float
