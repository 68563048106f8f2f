"""Each kernel compiles for each card, fits it, and spills next to nothing."""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import (
    KeyValues,
    Norm,
    Visibility,
    append_rows,
    rotary_heads,
    score_cutoff,
    tree_attention,
)
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for

MOST_SPILLED_BYTES = 64
Shape = jax.ShapeDtypeStruct


class Case(NamedTuple):
    nodes: int
    head_size: int = 128
    group: int = 4
    dtype: str = "bfloat16"
    window: int | None = None
    batch: int = 1
    capacity: int = 8192

    def arguments(self):
        def rows(count):
            return KeyValues(*[Shape((self.batch, 8, count, self.head_size), self.dtype)] * 2)

        tree, counts = (self.batch, self.nodes), Shape((self.batch,), jnp.int32)
        mask, depths = Shape((*tree, self.nodes), bool), Shape(tree, jnp.int32)
        queries = Shape((*tree, 8 * self.group, self.head_size), self.dtype)
        return (
            queries,
            rows(self.nodes),
            rows(self.capacity),
            Visibility(mask, depths, counts, counts),
        )


CASES = {
    "tree": Case(64),
    "float32": Case(64, dtype="float32"),
    "one_node": Case(1),
    "prefill": Case(512, capacity=32768),
    "largest_tree": Case(1025, capacity=40001),
    "head_16": Case(3, head_size=16, group=1),
    "head_64": Case(17, head_size=64, group=3),
    "head_80_window": Case(63, head_size=80, group=5, window=1000, batch=3, capacity=5001),
    "head_256": Case(64, head_size=256, window=512, capacity=512),
    "head_512": Case(16, head_size=512),
    "float32_head_96": Case(5, head_size=96, group=3, dtype="float32", window=100),
    "float32_head_256": Case(64, head_size=256, dtype="float32"),
}
QUICK = {("tree", card) for card in CARDS} | {("float32", "a100"), ("head_256", "rtx4090")}


@pytest.mark.parametrize(
    ("case", "card"),
    [
        pytest.param(case, card, marks=[pytest.mark.quick] * ((case, card) in QUICK))
        for case in CASES
        for card in CARDS
    ],
)
def test_attention(case, card, report):
    case = CASES[case]
    arguments = case.arguments()

    def call(*arguments):
        mixed = tree_attention(*arguments, scale=0.1, window=case.window, implementation="pallas")
        return mixed.astype(case.dtype)  # As the product that follows it in a model does.

    program = compile_for(CARDS[card], jax.jit(call), *arguments)
    used = program.resources("tree_attention")
    report(used)
    assert used.shared_bytes <= CARDS[card].shared_kib << 10
    assert used.spilled_bytes <= MOST_SPILLED_BYTES
    # Two prepare the mask, once for all the layers of a pass.
    assert program.launches() <= 4
    assert copies(program, arguments[2]) == []
    assert host_waits(program) == []
    assert tf32_products(program) == []
    ptx = program.ptx["tree_attention"]
    assert re.search(r"cp\.async\.cg.*, (16|0x10)\b|ld\.global\.v4", ptx), "Loads are narrow."
    assert ("mma" in ptx) == (case.dtype == "bfloat16")
    if "merge_splits" in program.ptx:
        assert program.resources("merge_splits").spilled_bytes == 0


@pytest.mark.parametrize("batch", [1, 32], ids=["split", "whole"])
@pytest.mark.parametrize("head_size", [32, 64, 128, 256, 512])
@pytest.mark.parametrize(
    ("nodes", "dtype"), [(4, "bfloat16"), (8, "bfloat16"), (40, "bfloat16"), (40, "float32")]
)
def test_every_tile_fits_the_least_shared_memory(nodes, dtype, head_size, batch):
    case = Case(nodes, head_size, dtype=dtype, batch=batch, capacity=2048)
    call = functools.partial(tree_attention, scale=0.1, window=1000, implementation="pallas")
    program = compile_for(CARDS["rtx4090"], jax.jit(call), *case.arguments())
    assert program.launches("tree_attention") == ((head_size, dtype) != (512, "float32"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("card", CARDS)
def test_heads_go_into_the_cache_in_two_launches(case, card):
    case = CASES[case]
    _, _, cache, (_, rows, count, start) = case.arguments()
    projected = Shape((*rows.shape, 8 * (case.group + 2) * case.head_size), "float32")
    angles, weight = Shape((*rows.shape, case.head_size // 4), "f4"), Shape((case.head_size,), "f4")

    def call(cache, projected, cos, sin, weight, *path):
        sizes = {"kv_heads": 8, "head_size": case.head_size, "dtype": case.dtype}
        norms = dict.fromkeys(("query_norm", "key_norm"), Norm(weight, 1e-6))
        queries, new = rotary_heads(projected, cos, sin, **norms, **sizes, implementation="pallas")
        return append_rows(
            cache, new, *path, ring=bool(case.window), implementation="pallas"
        ), queries

    arguments = cache, projected, angles, angles, weight, start, rows, count
    program = compile_for(CARDS[card], jax.jit(call, donate_argnums=0), *arguments)
    assert program.launches() == 2
    assert copies(program, cache, by_shape=True) == []
    for kernel in ("rotary_heads", "append_rows"):
        assert program.resources(kernel).spilled_bytes == 0


@pytest.mark.parametrize("vocabulary", [pytest.param(151936, marks=pytest.mark.quick), 50257, 20])
@pytest.mark.parametrize("card", CARDS)
def test_cutoff(card, vocabulary, report):
    call = jax.jit(functools.partial(score_cutoff, implementation="pallas"))
    arguments = Shape((64, vocabulary), "float32"), Shape((64,), "int32"), Shape((64,), "float32")
    program = compile_for(CARDS[card], call, *arguments)
    used = program.resources("score_cutoff")
    report(used)
    assert used.spilled_bytes <= MOST_SPILLED_BYTES
    assert program.launches() == 1
    assert host_waits(program) == []
