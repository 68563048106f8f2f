import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Norm, linear, prepare_matrix
from pallas_kernels.matmul import gpu
from tests.kernels.gpu.interpreter import BLACKWELL, HOPPER, interpret


def operands(batch, nodes, inputs, outputs, inside):
    random = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(random.standard_normal(shape, np.float32))

    weight = (normal(outputs, inputs) * inputs**-0.5).astype(jnp.bfloat16)
    # Rows of very different lengths show a norm's scale that went to another row.
    x = normal(batch, nodes, inputs) * jnp.exp(normal(batch, nodes, 1) * ("norm" in inside))
    norm, bias = (
        normal(n) if k in inside else None for k, n in (("norm", inputs), ("bias", outputs))
    )
    return gpu.Product(x, weight, norm, bias), normal


@pytest.mark.parametrize(
    ("batch", "nodes", "inputs", "inside", "card"),
    [
        (1, 1, 1792, "norm gated", HOPPER),
        (3, 1, 192, "norm bias residual", HOPPER),
        (1, 15, 128, "residual skipped bias", HOPPER),
        (2, 16, 128, "norm gated gelu bias residual", BLACKWELL),
        (1, 70, 448, "norm bias residual", HOPPER),
        (1, 64, 128, "norm gated", BLACKWELL),
    ],
)
@pytest.mark.cases(3)
def test_the_kernel_matches_the_reference(batch, nodes, inputs, inside, card):
    product, normal = operands(batch, nodes, inputs, 128, inside)
    gated, skipped = "gated" in inside, 64 * ("skipped" in inside)
    shape = batch, nodes, (128 - skipped) // (1 + gated)
    residual = normal(*shape) if "residual" in inside else None
    settings = {"eps": 1e-2, "gated": gated, "skipped": skipped, "gelu": "gelu" in inside}
    found = interpret(gpu.linear, product, residual, card=card, **settings)
    wanted = gpu.linear.twin(product, residual, **settings)
    assert found.dtype == jnp.float32
    # Without a norm, both round the same inputs.
    assert gpu.linear.error(found, wanted) < (1e-2 if "norm" in inside else 1e-5)


def test_derivatives_are_those_of_the_reference():
    """A drafter's loss passes through the target's head."""
    (x, weight, norm, _), _ = operands(1, 2, 64, 32, "norm")

    def slope(kernels):
        matrix = prepare_matrix([weight], "bfloat16", kernels)
        return jax.grad(lambda x: jnp.sin(linear(x, matrix, norm=Norm(norm, 1e-6))).sum())(x)

    np.testing.assert_array_equal(slope("interpret"), slope("xla"))
