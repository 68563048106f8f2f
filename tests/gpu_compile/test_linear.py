"""The product kernel compiles for each card, in every tile that may be tried there."""

import jax

from pallas_kernels.matmul.gpu import Product, linear
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.kernels import each_tile, on_each_card

Shape = jax.ShapeDtypeStruct
# Rows, inputs, the weights' rows, and what is inside.
CASES = {
    "gate_up": (64, 2560, 19456, "norm gated"),
    "step_gate_up": (1, 2560, 19456, "norm gated"),
    "down": (64, 9728, 2560, "residual"),
    "step_down": (1, 9728, 2560, "residual"),
    "head": (16, 2560, 151936, "norm"),
    "batch": (8, 576, 960, "norm bias"),
    "half_tile": (32, 1536, 576, "norm bias residual"),
    "prefill": (256, 2560, 19456, "norm gated"),
}


@on_each_card(CASES, quick={"h100": "gate_up", "a100": "step_down", "rtxpro6000": "head"})
def test_linear(case, card, report):
    rows, inputs, outputs, inside = CASES[case]
    optional = {"norm": (inputs,), "bias": (outputs,), "residual": (1, rows, outputs)}
    norm, bias, residual = (Shape(x, "f4") if k in inside else None for k, x in optional.items())
    x = Shape((1, rows, inputs), "f4" if norm else "bfloat16")
    product, gated = Product(x, Shape((outputs, inputs), "bfloat16"), norm, bias), "gated" in inside
    settings = {"eps": 1e-6, "gated": gated, "skipped": 0, "gelu": False}
    for tiles, program in each_tile(linear, card, report, product, residual, **settings):
        assert program.launches() == 1 + gated  # Alone, a gate's result is widened again.
        ptx = program.dump("linear", "ptx")
        assert ("wgmma" in ptx) == (card == "h100" and rows >= 64)
        assert ("griddepcontrol.wait" in ptx) == tiles.early
        assert ("cp.async.bulk" in ptx) == (CARDS[card].capability >= (9, 0))
