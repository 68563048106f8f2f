"""The kernels of an attention layer compile for each card, fit it, and spill next to nothing."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import CODINGS, HeadLayout, KeyValues, Visibility
from pallas_kernels.attention.gpu.append import append
from pallas_kernels.attention.gpu.attention import attention
from pallas_kernels.heads.gpu import heads
from pallas_kernels.matmul.gpu import Product
from tests.gpu_compile.checks import copies
from tests.gpu_compile.kernels import each_tile, on_each_card
from tests.kernels.gpu_cases import narrow_shape

Shape = jax.ShapeDtypeStruct


class Case(NamedTuple):
    nodes: int
    head_size: int = 128
    group: int = 4
    dtype: str = "bfloat16"
    window: int | None = None
    batch: int = 1
    capacity: int = 8192
    kv_heads: int = 8
    has_values: bool = True

    def rows(self, count):
        sizes = self.head_size, self.head_size * self.has_values
        return KeyValues(*(Shape((self.batch, self.kv_heads, count, n), self.dtype) for n in sizes))

    def arguments(self):
        tree, counts = (self.batch, self.nodes), Shape((self.batch,), jnp.int32)
        mask, depths = Shape((*tree, self.nodes), bool), Shape(tree, jnp.int32)
        queries = Shape((*tree, self.kv_heads * self.group, self.head_size), self.dtype)
        visibility = Visibility(mask, depths, counts, counts)
        return queries, self.rows(self.nodes), self.rows(self.capacity), visibility


CASES = {
    "tree": Case(64),
    "one_node": Case(1),
    "float32": Case(64, dtype="float32"),
    "largest_tree": Case(1025, capacity=40008),
    "head_64_window": Case(7, head_size=64, group=3, window=1000, batch=3, capacity=1000),
    "head_256": Case(64, head_size=256, window=512, capacity=512),
    "head_512": Case(16, head_size=512, kv_heads=2),
    "latent": Case(16, head_size=576, group=32, kv_heads=1, has_values=False),
    "float32_head_64": Case(1, head_size=64, group=3, dtype="float32"),
}


@on_each_card(CASES, quick={"h100": "tree", "a100": "one_node", "rtxpro6000": "head_64_window"})
def test_attention(case, card, report):
    case = CASES[case]
    arguments, settings = case.arguments(), {"scale": 0.1, "window": case.window}
    for _, program in each_tile(attention, card, report, *arguments, **settings):
        assert copies(program, arguments[2], by_shape=True) == []
        ptx = program.dump("tree_attention", "ptx")
        assert re.search(r"cp\.async\.(bulk|cg.*, (16|0x10)\b)", ptx), "Loads are narrow."
        uses_wgmma = card == "h100" and case in (CASES["tree"], CASES["largest_tree"])
        assert ("wgmma.mma_async" in ptx, "mma.sync" in ptx) == (uses_wgmma, not uses_wgmma)


PROJECTIONS = {
    "tree": (1, 64, HeadLayout(32, 8, 128), 64),
    "one_node": (1, 1, HeadLayout(32, 8, 128), 64),
    "gated": (1, 64, HeadLayout(16, 4, 256, gated=True), 32),
    "gated_node": (1, 1, HeadLayout(16, 4, 256, gated=True), 32),
    "batch": (3, 5, HeadLayout(9, 3, 64), 32),
    "context": (1, 256, HeadLayout(0, 2, 256, keys_as_values=True), 128),
    "int4_gated": (1, 64, HeadLayout(24, 4, 256, gated=True), 32, CODINGS["int4"]),
    "int8_node": (1, 1, HeadLayout(32, 8, 128), 64, CODINGS["int8"]),
}


@on_each_card(PROJECTIONS, quick={"h100": "one_node", "rtx4090": "tree"})
def test_heads(case, card, report):
    batch, nodes, layout, pairs, *coding = PROJECTIONS[case]
    weight = Shape((sum(layout.slots) * layout.head_size, 2560), "bfloat16")
    weight = narrow_shape(*coding, *weight.shape) if coding else weight
    product = Product(Shape((batch, nodes, 2560), "f4"), weight, Shape((2560,), "f4"))
    angles, norms = Shape((batch, nodes, pairs), "f4"), (Shape((layout.head_size,), "f4"),) * 3
    arguments, settings = (product, angles, angles, norms), {"layout": layout, "eps": (1e-6,) * 4}
    for _, program in each_tile(heads, card, report, *arguments, **settings):
        assert program.launches("project_heads") == 1
        assert nodes > 1 or program.launches() == 1  # Alone, more nodes are put in order again.


@on_each_card(["ring", "line"], quick={"rtx4090": "ring"})
def test_unlike_caches_are_written_in_one_launch(case, card, report):
    layers = [CASES[name]._replace(nodes=64) for name in ("tree", "latent", "float32_head_64")]
    _, new, caches, seen = map(list, zip(*(layer.arguments() for layer in layers), strict=True))
    arguments = caches, new, seen[0].length, seen[0].depths, seen[0].size
    for _, program in each_tile(append, card, report, *arguments, ring=case == "ring"):
        assert program.launches() == 1
        arrays = jax.tree.leaves(caches)
        assert copies(program, arrays, by_shape=True) == []
        assert program.aliased_bytes >= sum(x.size * x.dtype.itemsize for x in arrays)
