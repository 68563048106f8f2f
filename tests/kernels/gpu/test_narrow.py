"""The products that widen narrow weights in registers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    CODINGS,
    HeadLayout,
    Norm,
    Routing,
    linear,
    prepare_matrix,
    project_heads,
)
from pallas_kernels.experts.gpu import run_picks
from pallas_kernels.experts.records import Picks, Rules
from pallas_kernels.matmul import gpu
from pallas_kernels.matmul.quantized import Coding
from tests.kernels.gpu.interpreter import BLACKWELL, check_example, interpret
from tests.kernels.gpu_cases import equations, narrow_shape
from tests.kernels.narrow_cases import random_quantized

Shape = jax.ShapeDtypeStruct
PLAIN = {"eps": 1e-2, "gated": False, "skipped": 0, "gelu": False}


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


@pytest.mark.parametrize(
    ("name", "nodes", "inputs", "rows", "inside"),
    [
        ("by_row", 70, 128, 256, "gated bias"),
        ("fp8", 17, 256, 96, "skipped bias"),
        ("int8", 1, 256, 288, ""),
        ("own8", 3, 200, 150, "bias residual"),  # It is padded, and its last tiles overlap.
        ("int4", 64, 640, 32, "residual"),
        ("own4", 1, 512, 64, "gated"),
    ],
)
@pytest.mark.cases(3)
def test_no_weight_is_rounded(name, nodes, inputs, rows, inside):
    tensor = random_quantized(name, rows, inputs)
    settings = PLAIN | {"gated": "gated" in inside, "skipped": 32 * ("skipped" in inside)}
    x = normal(1, nodes, inputs).astype(jnp.bfloat16).astype(jnp.float32)
    weight = prepare_matrix([tensor], "bfloat16", "interpret").data
    product = gpu.Product(x, weight, None, normal(rows) if "bias" in inside else None)
    residual = normal(1, nodes, rows) if "residual" in inside else None
    found = interpret(gpu.linear, product, residual, choice=-1, card=BLACKWELL, **settings)
    exact = product._replace(weight=jnp.asarray(tensor.widen()))
    wanted = gpu.linear.twin(exact, residual, **settings)
    assert found.shape == wanted.shape
    # A gate's result is rounded. XLA on a CPU, unlike a GPU, takes FP8's subnormals for zero.
    limit = 4e-3 if settings["gated"] else 1e-4 if name == "fp8" else 2e-6
    assert gpu.linear.error(found, wanted) < limit


@pytest.mark.parametrize("coding", [Coding("fp8", 64), CODINGS["int4"], CODINGS["int8"]], ids=str)
@pytest.mark.cases(1)
def test_a_card_can_check_each_coding(coding):
    product = gpu.Product(Shape((2, 1, 192), "f4"), narrow_shape(coding, 32, 192), normal(192))
    _, found = check_example(gpu.linear, product, None, **PLAIN)
    assert 0.3 < found.std() < 3


def test_a_head_is_checked_on_fewer_rows():
    coding, x = CODINGS["int8"], Shape((1, 1, 256), "f4")
    product, _ = gpu.linear.checked_at(gpu.Product(x, narrow_shape(coding, 248_077, 256)), None)
    assert product.weight == narrow_shape(coding, 248_077 - 6 * 32_768, 256)


def test_heads_take_columns_in_activation_order():
    parts = [random_quantized("ordered", 64, 128, seed=seed) for seed in range(3)]
    angles, norm = normal(1, 2, 32), Norm(normal(128), 0.5)

    def run(kernels):
        matrix = prepare_matrix(parts, "bfloat16", kernels)
        given = jnp.array([2]), jnp.cos(angles), jnp.sin(angles), HeadLayout(1, 1, 64)
        return jax.jit(lambda x: project_heads(x, matrix, *given, norm=norm))

    x, fused = normal(1, 2, 128), run("interpret")
    assert "project_heads" in str(
        [one.params.get("name") for one in equations(fused.trace(x).jaxpr)]
    )
    assert gpu.linear.error(fused(x), run("xla")(x)) < 2e-2


@pytest.mark.parametrize(("rows", "kind"), [(1, "int4"), (5, "int8")])
@pytest.mark.cases(1)
def test_experts_match_their_twin(rows, kind):
    rules = Rules(Routing(3, 2), 3, (np.inf, np.inf), gelu=False, adds_input=True, eps=1e-2)
    picks = Picks(Shape((rows, 2), "i4"), Shape((rows, 2), "f4"))
    stacks = narrow_shape(CODINGS[kind], 3, 128, 128), narrow_shape(CODINGS[kind], 3, 128, 64)
    inputs = Shape((1, rows, 128), "f4"), Shape((128,), "f4"), picks
    check_example(run_picks, *inputs, *stacks, rules=rules)


def test_derivatives_are_those_of_the_reference():
    """A drafter's loss passes through the target's head."""
    tensor, x = random_quantized("own8", 64, 128), normal(1, 2, 128)

    def slope(kernels):
        matrix = prepare_matrix([tensor], "bfloat16", kernels)
        return jax.grad(lambda x: jnp.sin(linear(x, matrix)).sum())(x)

    np.testing.assert_array_equal(slope("interpret"), slope("xla"))
