"""Narrow weights: rounding them, their layouts, and their products against the widened weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as kernels
from pallas_kernels import Mixture, Norm, Routing, join, prepare_matrix, prepare_stack, quantize
from pallas_kernels.cpu.build import VARIANTS
from tests.kernels.narrow_cases import CODINGS, random_quantized, rounded_inputs

EVERYWHERE = pytest.mark.parametrize("variant", [*VARIANTS, "xla"])
linear = jax.jit(kernels.linear, static_argnames=("gated", "first_part"))


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def error(found, wanted):
    return np.abs(np.asarray(found) - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize(("kind", "bound"), [("int8", 0.0056), ("int4", 0.080)])
def test_rounding_loses_no_more_than_symmetric_groups_of_32_do(kind, bound):
    """Those, at the same 8.5 and 4.5 bits, miss normal weights by 0.0054 and 0.086."""
    weight = normal(64, 1024)
    found = quantize(weight, kind)
    assert found.coding.bytes_per_weight * 8 == found.coding.bits + 0.5
    assert np.sqrt(np.mean((found.widen() - weight) ** 2)) < bound


@settings(max_examples=20)
@given(rows=st.integers(1, 5), columns=st.integers(1, 200), power=st.integers(-20, 20))
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_any_matrix_is_rounded_group_by_group(kind, rows, columns, power):
    weight = normal(rows, columns) * np.float32(3.0**power)
    weight[0], weight[-1, :64] = 0, np.abs(weight[-1, :64])
    found = quantize(weight, kind).widen()
    assert np.abs(found - weight).max() <= np.abs(weight).max() / (5 if kind == "int4" else 200)
    np.testing.assert_array_equal(found[weight == 0], 0)
    np.testing.assert_array_equal(quantize(weight[-1:, :64], kind).widen(), found[-1:, :64])


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_stays_so(kind, value):
    weight, x, best = normal(2, 64), normal(1, 2, 64), kernels.default_implementation()
    weight[0, 3] = x[0, 0, 40] = value
    found = linear(x, prepare_matrix([quantize(weight, kind)], "bfloat16", best))
    assert np.isfinite(found[0]).tolist() == [[False, False], [False, True]]


@EVERYWHERE
@pytest.mark.parametrize("name", CODINGS)
def test_rows_and_products_are_those_of_the_widened_weights(variant, name):
    parts = [random_quantized(name, rows, 200, seed=rows) for rows in (83, 5)]
    wide, x = join(parts).widen(), normal(1, 27, 200) * np.exp(2 * normal(200))
    ids = jnp.array([[82, 0, 17]])
    table = prepare_matrix(parts[:1], "bfloat16", variant)
    np.testing.assert_array_equal(kernels.take_rows(table, ids), wide[ids])
    assert error(linear(x, prepare_matrix(parts, "float32", variant)), x @ wide.T) < 2e-6
    matrix = prepare_matrix(parts, "bfloat16", variant)
    whole = np.asarray(linear(x, matrix))
    if variant == "xla":
        assert error(whole, x @ wide.T) < 1e-2
        return
    assert error(whole, rounded_inputs(x, parts[0]) @ wide.T) < 1e-5
    for count in range(27):  # A row's result depends on no other row.
        found = linear(np.roll(x, count, axis=1), matrix, np.array([count + 1]))
        np.testing.assert_array_equal(
            found[0, : count + 1], np.roll(whole[0], count, 0)[: count + 1]
        )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["int4", "by_row"])
def test_the_largest_sums_do_not_overflow(variant, name):
    tensor = random_quantized(name, 16, 256)
    tensor.codes[:] = 2**tensor.coding.bits - 1
    tensor = dataclasses.replace(tensor, zeros=0 * tensor.zeros)
    x = np.ones((1, 2, 256), "f4") * np.float32([[1], [-1]])
    found = linear(x, prepare_matrix([tensor], "bfloat16", variant))
    assert error(found, x @ tensor.widen().T) < 1e-5


@EVERYWHERE
@pytest.mark.parametrize("names", [("ordered", "ordered"), ("own4", "ordered"), (None, "fp8")])
def test_parts_may_be_coded_differently(variant, names):
    parts = [random_quantized(name or "int8", 24, 128, seed=i) for i, name in enumerate(names)]
    wide = [part.widen() for part in parts]
    parts = [part if name else part.widen() for part, name in zip(parts, names, strict=True)]
    extras = normal(48), normal(2, 3, 24)

    @jax.jit
    def run(matrix):
        x, norm, bias, residual = map(jnp.array, (normal(2, 3, 128), normal(128), *extras))
        given = {"norm": Norm(norm, 0.01), "bias": bias, "residual": residual}
        ways = {"gated": True}, {"first_part": 1}
        return [kernels.linear(x, matrix, **given, **way) for way in ways]

    matrix = prepare_matrix(parts, "float32", variant)
    assert not matrix.is_wide
    for pair in zip(run(matrix), run(prepare_matrix(wide, "float32", "xla")), strict=True):
        assert error(*pair) < 1e-5


@EVERYWHERE
@pytest.mark.parametrize(("name", "dtype"), [("own4", "bfloat16"), ("fp8", "float32")])
def test_experts_stay_narrow(variant, name, dtype):
    gate_up, down = random_quantized(name, 6, 192, 128), random_quantized(name, 6, 128, 96)

    def mixture(gate_up, down, dtype, variant):
        router = prepare_matrix([normal(6, 128)], "float32", variant)
        first = prepare_stack([gate_up[:2], gate_up[2:]], (96, 96), dtype, variant)
        return Mixture(
            router, None, first, prepare_stack([down], (128,), dtype, variant), Routing(6, 2)
        )

    @jax.jit
    def run(mixture):
        x, norm = jnp.array(normal(1, 19, 128)), Norm(jnp.ones(128), 0.01)
        return kernels.mix_experts(x, mixture, jnp.array([19]), norm=norm) - x

    narrow = mixture(gate_up, down, dtype, variant)
    assert sum(x.nbytes for x in jax.tree.leaves(narrow.gate_up)) < 1.1 * gate_up.codes.size
    wanted = run(mixture(gate_up.widen(), down.widen(), "float32", "xla"))
    assert error(run(narrow), wanted) < (1e-5 if dtype == "float32" else 2e-2)
