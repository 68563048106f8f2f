"""How the experts' products are cut into programs.

The sizes come from the compiler's reports of shared memory and spills, not from timings.
"""

from typing import NamedTuple

from pallas_kernels.experts.records import Routing
from pallas_kernels.gpu.triton_cards import Card, padded


class Product(NamedTuple):
    """A program computes `outputs` columns of a product, from `inputs` columns at a time."""

    outputs: int
    inputs: int
    warps: int
    stages: int = 1

    def fitted(self, outputs: int, inputs: int) -> "Product":
        """No larger than a matrix of this size needs."""
        outputs, inputs = padded(outputs), padded(inputs)
        return self._replace(outputs=min(self.outputs, outputs), inputs=min(self.inputs, inputs))


class Tiling(NamedTuple):
    """A program takes `rows` rows of one expert. `rows` is 1 only in a pass of one row."""

    rows: int
    up: Product
    down: Product


def choose_tiling(card: Card, rows: int, routing: Routing, itemsize: int) -> Tiling:
    if rows == 1:
        return Tiling(1, Product(2, 1024, 4), Product(4, 512, 4))
    if itemsize == 4:
        # True float32 products run outside the tensor cores, with their operands in registers.
        return Tiling(16, Product(32, 32, 4, 2), Product(64, 32, 4, 2))
    load = rows * routing.active / routing.experts
    if load <= 8:
        return Tiling(16, Product(32, 128, 4, 4), Product(64, 128, 4, 3))
    if load <= 24:
        return Tiling(32, Product(64, 64, 4, 4), Product(128, 64, 4, 3))
    stages = 4 if card.shared_kib > 128 else 3
    return Tiling(64, Product(64, 64, 4, stages), Product(128, 64, 4, 3))
