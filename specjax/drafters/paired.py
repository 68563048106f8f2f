"""What UBTree and DFlash 2 share: a beam over the pairs of tokens that a selector scores."""

from jaxtyping import Array, Float, Int

from pallas_kernels import is_native
from specjax.drafters.dflash import DFlash
from specjax.drafters.head import DraftHead
from specjax.drafters.noise import Noise
from specjax.drafters.search import Candidates, chained
from specjax.drafters.selector import Selector
from specjax.interfaces import Target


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
        if is_native(target.precision.implementation):
            return self.selector.beam(*given, self.width, self.depth_bonus)
        columns, table = self.selector.transitions(*given)
        return chained(columns, table + self.depth_bonus, self.width)
