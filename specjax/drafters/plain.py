"""Plain decoding, as a drafter that proposes nothing."""

from flax import nnx
from jaxtyping import Array, Int

from specjax.core.interfaces import Accepted, Cache, Target
from specjax.core.tree import Tree


class Plain(nnx.Module):
    taps: tuple[int, ...] = ()
    nodes: int = 0
    rewinds: bool = True

    def init_state(self, batch: int, capacity: int) -> None:
        return None

    def observe(self, state: None, target: Target, accepted: Accepted) -> None:
        return None

    def propose(
        self, state: None, target: Target, cache: Cache, anchor: Int[Array, " batch"]
    ) -> Tree:
        return Tree.chain(anchor[:, None])
