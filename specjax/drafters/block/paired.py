"""What UBTree and DFlash 2 share: a beam over the pairs of tokens that a selector scores."""

from jaxtyping import Array, Float, Int

from pallas_kernels import uses_cpu_kernels
from specjax.core.interfaces import Target
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.block.selector import Selector
from specjax.drafters.head import DraftHead
from specjax.drafters.noise import Noise
from specjax.drafters.search import Candidates, chained


class Paired(DFlash):
    """A subclass builds the `selector`, which pairs the `count` best tokens of each position."""

    selector: Selector
    count: int
    depth_bonus: float = 0.0  # added to the log-probability of every step

    def tabulate(self, target: Target, head: DraftHead | None, *, training: bool = False) -> None:
        self.selector.tabulate(target, self._tokens(head), training=training)

    def _grow(
        self,
        target: Target,
        anchor: Int[Array, " blocks"],
        hidden: Float[Array, "blocks depth hidden"],
        logits: Float[Array, "blocks depth columns"],
        noise: Noise | None,
    ) -> Candidates:
        given = target, anchor, hidden, self.norm.operand, logits, self.count, noise
        if uses_cpu_kernels(target.precision.implementation):
            return self.selector.beam(*given, self.width, self.depth_bonus)
        columns, table = self.selector.transitions(*given)
        return chained(columns, table + self.depth_bonus, self.width)
