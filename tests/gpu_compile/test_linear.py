"""The product kernel compiles for each card, in every tile that may be tried there."""

import re

import jax

from pallas_kernels import CODINGS
from pallas_kernels.matmul.gpu import Product, linear
from pallas_kernels.matmul.quantized import Coding
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.kernels import each_tile, on_each_card
from tests.kernels.gpu_cases import narrow_shape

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
# The same, and the coding.
NARROW = {
    "int4_gate_up": (64, 5120, 34816, "norm gated", CODINGS["int4"]),
    "int4_step_down": (1, 17408, 5120, "residual", CODINGS["int4"]),
    "int8_head": (16, 5120, 248320, "norm", CODINGS["int8"]),
    "int8_batch": (8, 576, 976, "norm bias", Coding("int8", 32)),
    "awq_prefill": (256, 5120, 16480, "norm", Coding("int4", 128)),
    "int4_in_proj": (64, 5120, 16480, "norm", CODINGS["int4"]),
    "fp8_down": (64, 9728, 2560, "residual", Coding("fp8", 128)),
}


def compiled(card, report, rows, inputs, outputs, inside, coding=None):
    optional = {"norm": (inputs,), "bias": (outputs,), "residual": (1, rows, outputs)}
    norm, bias, residual = (Shape(x, "f4") if k in inside else None for k, x in optional.items())
    x, shape = Shape((1, rows, inputs), "f4" if norm else "bfloat16"), (outputs, inputs)
    weight = narrow_shape(coding, *shape) if coding else Shape(shape, "bfloat16")
    product = Product(x, weight, norm, bias)
    settings = {"eps": 1e-6, "gated": "gated" in inside, "skipped": 0, "gelu": False}
    for tiles, program in each_tile(linear, card, report, product, residual, **settings):
        ptx = program.dump("linear", "ptx")
        assert ("wgmma" in ptx) == (card == "h100" and rows >= 64 and not coding)
        assert ("griddepcontrol.wait" in ptx) == tiles.early
        assert ("cp.async.bulk" in ptx) == (CARDS[card].capability >= (9, 0))
        yield program


@on_each_card(CASES, quick={"h100": "gate_up", "a100": "step_down", "rtxpro6000": "head"})
def test_linear(case, card, report):
    for program in compiled(card, report, *CASES[case]):
        # Alone, a gate's result is widened again.
        assert program.launches() == 1 + ("gated" in CASES[case][3])


@on_each_card(NARROW, quick={"rtx4090": "int8_head"})
def test_narrow_linear(case, card, report):
    _, inputs, outputs, *_ = NARROW[case]
    for program in compiled(card, report, *NARROW[case]):
        assert program.temporary_bytes < inputs * outputs // 2
        slow = r"cvt\.rn\.b?f\d+\.[su]\d+|sh[lr]\.[bsu]16"
        ptx = program.dump("linear", "ptx")  # A few such instructions work out addresses.
        assert len(re.findall(slow, ptx)) < ptx.count("mma.sync"), "Codes are widened one by one."
