"""The experts' kernels compile for each card, fit it, and leave the weights where they are."""

import re

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import Backend, Norm, Routing
from specjax.checkpoints.weights import RandomWeights
from specjax.layers.experts import Experts, ExpertsConfig
from tests.gpu_compile.cards import CARDS
from tests.gpu_compile.checks import copies, host_waits, tf32_products
from tests.gpu_compile.compiler import compile_for

QWEN = {"shared_gate": True}
LING = {"sigmoid": True, "scale": 2.5, "groups": 8, "groups_kept": 4}
MODELS = {
    "qwen3.5-35b": (2048, ExpertsConfig(Routing(256, 8, **QWEN), 512, shared_width=512)),
    "qwen3.5-397b": (4096, ExpertsConfig(Routing(512, 10, **QWEN), 1024, shared_width=1024)),
    "qwen3-30b": (2048, ExpertsConfig(Routing(128, 8), 768)),
    "ling-flash": (2560, ExpertsConfig(Routing(512, 8, **LING), 768, limit=4.0, shared_width=768)),
    "odd": (200, ExpertsConfig(Routing(6, 3), 72, shared_width=100)),
}
CASES = [
    *(("qwen3.5-35b", rows, "bfloat16", card) for rows in (1, 64, 512, 4096) for card in CARDS),
    *(("qwen3.5-35b", rows, "float32", "a100") for rows in (1, 64)),
    *((model, rows, "bfloat16", "h100") for model in list(MODELS)[1:] for rows in (1, 17)),
]
QUICK = ("qwen3.5-35b", 64, "bfloat16", "h100")


@pytest.mark.parametrize(
    ("model", "rows", "dtype", "card"),
    [pytest.param(*case, marks=[pytest.mark.quick] * (case == QUICK)) for case in CASES],
)
def test_experts(model, rows, dtype, card, report):
    hidden, config = MODELS[model]
    weights = RandomWeights(Backend(dtype, "pallas"))
    layer = jax.eval_shape(lambda: Experts(weights, hidden, config))
    shapes = [((1, rows, hidden), jnp.float32), ((hidden,), jnp.float32), ((1,), jnp.int32)]
    call = jax.jit(lambda layer, x, weight, size: layer(x, Norm(weight, 1e-6), size))
    program = compile_for(CARDS[card], call, layer, *(jax.ShapeDtypeStruct(*s) for s in shapes))

    products = [f"{'row_' * (rows == 1)}experts_{way}" for way in ("up", "down")]
    for kernel in [*products, "route_experts", "row_router" if rows == 1 else "group_experts"]:
        used = program.resources(kernel)
        report((kernel, used))
        assert used.shared_bytes <= CARDS[card].shared_kib << 10
        assert used.spilled_bytes <= 64
    for kernel in products:
        ptx = program.ptx[kernel]
        if model != "odd":
            assert re.search(r"cp\.async\.cg.*, (16|0x10)\b|ld\.global\.v4", ptx), "Narrow loads."
        assert ("mma" in ptx) == (dtype == "bfloat16" and rows > 1)
    mixture = layer.mixture.get_value()
    # The norm and the router are XLA's, in three launches at most, or four in float32.
    assert program.launches() <= (4 if rows == 1 else 8 + (mixture.router.dtype == jnp.float32))
    assert copies(program, [mixture.router, mixture.gate_up, mixture.down]) == []
    assert host_waits(program) == []
    assert tf32_products(program) == []
