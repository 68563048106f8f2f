"""The experts' kernels compile for each card, fit it, and leave the weights where they are."""

import math

import jax
import pytest

from pallas_kernels import CODINGS, Backend, Norm, Routing
from pallas_kernels.experts.gpu import route, router, run_picks
from pallas_kernels.experts.records import Picks, Rules
from specjax.checkpoints.weights import RandomWeights
from specjax.layers.experts import Experts, ExpertsConfig
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for
from tests.gpu_compile.kernels import each_tile
from tests.kernels.gpu_cases import narrow_shape

Shape = jax.ShapeDtypeStruct
QWEN = {"shared": 1, "shared_gate": True}
LING = {"sigmoid": True, "scale": 2.5, "groups": 8, "groups_kept": 4, "shared": 1}
# The hidden size, an expert's width, the routing, and the routed experts that one card holds.
MODELS = {
    "qwen3.5-35b": (2048, 512, Routing(256, 8, **QWEN), 256),
    "qwen3.5-397b-divided": (4096, 512, Routing(512, 10, **QWEN), 128),
    "qwen3-30b": (2048, 768, Routing(128, 8), 128),
    "qwen3-30b-divided": (2048, 96, Routing(128, 8), 128),
    "gemma-26b": (2816, 704, Routing(128, 8), 128),
    "ling-flash": (2560, 768, Routing(512, 8, **LING), 512),
    "under-a-warp": (128, 64, Routing(12, 2), 12),
}
PRODUCTS = [
    *(("qwen3.5-35b", rows, "bfloat16", card) for rows in (1, 64) for card in CARDS),
    *(("qwen3.5-35b", 1024, "bfloat16", card) for card in ("h100", "rtxpro6000")),
    *(("qwen3.5-35b", rows, "float32", card) for rows in (1, 8) for card in ("a100", "h100")),
    ("qwen3.5-397b-divided", 1, "bfloat16", "h100"),
    ("qwen3.5-397b-divided", 16, "bfloat16", "h100"),
    ("qwen3-30b", 2, "bfloat16", "a100"),
    ("qwen3-30b", 256, "bfloat16", "rtx4090"),
    ("qwen3-30b-divided", 1, "bfloat16", "a100"),
    ("qwen3-30b-divided", 1024, "bfloat16", "rtx4090"),
    ("qwen3-30b-divided", 512, "bfloat16", "h100"),
    ("gemma-26b", 1, "bfloat16", "rtxpro6000"),
    ("gemma-26b", 17, "bfloat16", "rtxpro6000"),
    ("ling-flash", 64, "bfloat16", "a100"),
    *(("qwen3.5-35b", rows, "int4", card) for rows in (1, 1024) for card in ("rtx4090", "h100")),
    ("gemma-26b", 1, "int8", "a100"),
    ("gemma-26b", 64, "int8", "rtxpro6000"),
]


@pytest.mark.parametrize(("model", "rows", "dtype", "card"), PRODUCTS)
def test_products(model, rows, dtype, card, report):
    hidden, width, routing, held = MODELS[model]
    is_gemma, limits = "gemma" in model, (4.0 if routing.sigmoid else math.inf, math.inf)
    rules = Rules(routing, held, limits, gelu=is_gemma, adds_input=not is_gemma, eps=1e-6)
    picks = Picks(*(Shape((rows, routing.picks), kind) for kind in ("i4", "f4")))
    shapes = [(rules.absent, 2 * width, hidden), (rules.absent, hidden, width)]
    coding = CODINGS.get(dtype)
    stacks = [narrow_shape(coding, *x) if coding else Shape(x, dtype) for x in shapes]
    arguments = Shape((1, rows, hidden), "f4"), Shape((hidden,), "f4"), picks, *stacks
    kernels = ["experts_up", "experts_down"] + ["experts_group", "experts_sum"] * (rows > 1)
    for tiles, program in each_tile(
        run_picks, card, report, *arguments, kernels=kernels, rules=rules
    ):
        assert program.launches() == len(kernels) + bool(coding and width % 128)  # XLA pads.
        for kernel in kernels:
            assert ("griddepcontrol.wait" in program.dump(kernel, "ptx")) == tiles.early
        uses_wgmma = card == "h100" and rows >= 512 and not coding
        assert ("wgmma" in program.dump("experts_up", "ptx")) == uses_wgmma


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("model", ["qwen3.5-35b", "gemma-26b", "ling-flash", "under-a-warp"])
def test_routing(model, card, report):
    hidden, _, routing, _ = MODELS[model]
    count, vector = routing.experts + routing.shared_gate, Shape((routing.experts,), "f4")
    weight = Shape((count, hidden), "f4" if routing.sigmoid else "bfloat16")
    inputs = Shape((2, 1, hidden), "f4"), Shape((hidden,), "f4"), weight
    bias, scales = vector if routing.sigmoid else None, vector if "gemma" in model else None
    logits = Shape((2, 64, count), "f4"), Shape((2,), "i4"), bias, scales
    for _, program in (
        *each_tile(router, card, report, *inputs, eps=1e-6),
        *each_tile(route, card, report, *logits, routing=routing),
    ):
        assert program.launches() == 1


@pytest.mark.parametrize("card", ["h100"])
@pytest.mark.parametrize(
    ("model", "rows", "launches"),
    [
        pytest.param("qwen3.5-35b", 1, 4, marks=pytest.mark.quick),
        pytest.param("qwen3-30b", 64, 6, marks=pytest.mark.quick),
        ("ling-flash", 1, 4),
        # The product kernel does not take these routers, so their norm and product are XLA's.
        ("qwen3.5-35b", 64, 8),
        ("ling-flash", 16, 8),
    ],
)
def test_a_layer(model, rows, launches, card, report):
    hidden, width, routing, _ = MODELS[model]
    config = ExpertsConfig(routing, width, shared_width=routing.shared * width)
    weights = RandomWeights(Backend("bfloat16", "pallas"))
    layer = jax.eval_shape(lambda: Experts(weights, hidden, config))
    shapes = Shape((1, rows, hidden), "f4"), Shape((hidden,), "f4"), Shape((1,), "i4")
    call = jax.jit(lambda layer, x, weight, size: layer(x, Norm(weight, 1e-6), size))
    program, mixture = compile_for(CARDS[card], call, layer, *shapes), layer.mixture.get_value()
    report(f"{program.launches()} launches, {program.temporary_bytes} temporary bytes")
    assert program.launches() <= launches
    assert program.launches("experts_up") == 1
    assert copies(program, [mixture.router, mixture.gate_up, mixture.down]) == []
    assert host_waits(program) == tf32_products(program) == []
