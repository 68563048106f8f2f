"""The mixture of experts in XLA and in the CPU kernels against the reference."""

import dataclasses
import functools
import math
import runpy
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import Mixture, Norm, Routing, mix_experts, prepare_matrix, prepare_stack
from pallas_kernels.cpu.build import VARIANTS
from pallas_kernels.experts import reference, xla

HIDDEN, WIDTH, NODES = 41, 23, 20
NORM = Norm(jnp.asarray(np.linspace(0.5, 1.5, HIDDEN, dtype="f4")), 0.01)
LING = Routing(15, 3, sigmoid=True, scale=2.5, groups=5, groups_kept=2, shared=2)
QWEN = Routing(6, 2, renormalize=False, shared=1, shared_gate=True)
# The routing, the limits, the stored type and that of the arithmetic.
CASES = {
    "ling": (LING, (0.4, 0.9), "float32", "float32"),
    "qwen": (QWEN, (math.inf, math.inf), "bfloat16", "bfloat16"),
    "widened": (Routing(6, 2), (math.inf, math.inf), "bfloat16", "float32"),
    "gemma": (Routing(6, 2), (math.inf, math.inf), "float32", "float32"),
}
seeds = st.integers(0, 2**32 - 1)

mix = jax.jit(lambda x, mixture, size: mix_experts(x, mixture, size, norm=NORM))
mix_slowly = jax.jit(lambda x, mixture: reference.mix_experts(x, mixture, NORM))


def build(case, implementation, *, kept=slice(None), router_gain=1):
    """A random mixture. Experts outside `kept` are NaN."""
    rule, limits, stored, dtype = CASES[case]
    random = np.random.default_rng(0)

    def normal(*shape):
        return (random.standard_normal(shape) * shape[-1] ** -0.5).astype(jnp.dtype(stored))

    def stack(parts, columns):
        whole = normal(rule.stacked, sum(parts), columns)
        poisoned = np.full_like(whole, np.nan)
        poisoned[kept] = whole[kept]
        return prepare_stack([poisoned[:2], poisoned[2:]], parts, dtype, implementation)

    router = router_gain * normal(rule.experts + rule.shared_gate, HIDDEN)
    mixture = Mixture(
        prepare_matrix([router], dtype, implementation),
        jnp.asarray(router_gain * normal(rule.experts)) if rule.sigmoid else None,
        stack((WIDTH, WIDTH), HIDDEN),
        stack((HIDDEN,), WIDTH),
        rule,
        limits,
    )
    if case != "gemma":
        return mixture
    own = {"scales": jnp.asarray(1 + normal(6)), "router_norm": jnp.asarray(6 * normal(HIDDEN))}
    return dataclasses.replace(mixture, **own, gelu=True, adds_input=False)


def inputs(seed, spread=1.0, shape=(2, NODES)):
    """Rows that lie close together pick the same experts, as a tree's nodes tend to."""
    random = np.random.default_rng(seed)
    x = random.standard_normal(HIDDEN) + spread * random.standard_normal((*shape, HIDDEN))
    return jnp.asarray(x.astype("f4"))


def counts(*sizes):
    return jnp.asarray(np.array(sizes, np.int32))


def check(case, found, x, sizes, **changes):
    live = np.arange(x.shape[1]) < np.array(sizes)[:, None]
    expected = np.asarray(mix_slowly(x, build(case, "xla", **changes)))
    tolerance = 1e-2 if CASES[case][3] == "bfloat16" else 1e-5
    np.testing.assert_allclose(np.asarray(found)[live], expected[live], atol=tolerance)
    np.testing.assert_array_equal(
        np.asarray(found)[~live], np.asarray(x)[~live] * (case != "gemma")
    )


@pytest.mark.parametrize(
    ("case", "implementation"),
    [(case, name) for case in ("ling", "qwen") for name in ("xla", *VARIANTS)]
    + [("gemma", name) for name in ("xla", "avx2")]
    + [("widened", name) for name in VARIANTS],
)
@settings(max_examples=10)
@given(
    seed=seeds, spread=st.sampled_from([3, 0.3, 0]), padding=st.tuples(*[st.integers(0, 20)] * 2)
)
def test_any_load_and_padding(case, implementation, seed, spread, padding):
    x, sizes = inputs(seed, spread), [NODES - count for count in padding]
    check(case, mix(x, build(case, implementation), counts(*sizes)), x, sizes)


@pytest.mark.parametrize("implementation", ["xla", "portable"])
class TestUnusualRows:
    def test_experts_that_only_padding_picks_stay_out(self, implementation):
        x, plain = inputs(1, 3), build("ling", "xla")
        logits = np.asarray(x[0, :2] * NORM.weight) @ np.asarray(plain.router.data).T
        logits /= np.sqrt(np.mean(np.square(x[0, :2]), axis=1, keepdims=True) + NORM.eps)
        picks = jax.jit(reference.route, static_argnums=2)(logits, plain.bias, LING)
        poisoned = build("ling", implementation, kept=np.unique(picks.experts))
        check("ling", mix(x, poisoned, counts(2, 0)), x, [2, 0])
        assert np.isnan(mix(x, poisoned, counts(NODES, NODES))).any()

    @pytest.mark.parametrize("case", ["ling", "qwen"])
    def test_of_equal_scores_the_first_win(self, implementation, case):
        x, mixture = inputs(2), build(case, implementation, router_gain=0)
        check(case, mix(x, mixture, counts(NODES, NODES)), x, [NODES, NODES], router_gain=0)

    @pytest.mark.parametrize("case", ["ling", "qwen"])
    def test_a_row_of_nan_spoils_no_other(self, implementation, case):
        x = inputs(3)
        found = mix(x.at[0, 4].set(jnp.nan), build(case, implementation), counts(NODES, 5))
        assert np.isnan(found[0, 4]).all()
        check(case, found.at[0, 4].set(mix_slowly(x, build(case, "xla"))[0, 4]), x, [NODES, 5])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("case", ["ling", "qwen"])
def test_a_row_is_the_same_to_the_bit_in_any_pass(variant, case):
    mixture, x = build(case, variant), inputs(4, shape=(1, 1100))
    whole = np.asarray(mix(x, mixture, counts(1100)))[0]
    for size in (1, 2, 3, 7, NODES):
        ends = jnp.asarray(np.asarray(x)[0, [range(NODES), range(-NODES, 0)]])
        found = np.asarray(mix(ends, mixture, counts(size, NODES - size)))
        np.testing.assert_array_equal(found[0, :size], whole[:size])
        np.testing.assert_array_equal(found[1, : NODES - size], whole[-NODES:-size])


def test_the_cpu_kernels_refuse_weights_of_another_shape():
    mixture = build("qwen", "portable")
    swapped = dataclasses.replace(mixture, gate_up=mixture.down)
    with pytest.raises(Exception, match="specjax kernel: expected"):
        mix(inputs(0), swapped, counts(1, 1)).block_until_ready()


def test_the_xla_loop_of_a_fixed_length():
    with mock.patch.object(xla, "branches_are_cheap", return_value=False):
        call = jax.jit(functools.partial(mix_experts, norm=NORM))
        for spread, sizes in [(3, [NODES, NODES]), (0, [NODES, NODES]), (1, [0, 3])]:
            x = inputs(5, spread)
            check("ling", call(x, build("ling", "xla"), counts(*sizes)), x, sizes)


def test_xla_makes_no_copy_of_all_the_experts():
    def widen(array):
        return jax.ShapeDtypeStruct((4001, *array.shape[1:]), array.dtype)

    small = build("qwen", "xla")
    wide = dataclasses.replace(
        jax.tree.map(widen, small), routing=dataclasses.replace(QWEN, experts=4000)
    )
    program = mix.lower(inputs(0, shape=(1, 1)), wide, counts(1)).compile()
    assert program.memory_analysis().temp_size_in_bytes < wide.down.data.size // 4


@given(seed=seeds, rows=st.integers(1, 40), tile=st.integers(1, 9), skew=st.integers(0, 3))
def test_no_load_takes_more_tiles_than_the_bound(seed, rows, tile, skew):
    merit = np.random.default_rng(seed).random((rows, LING.experts)) + skew * np.arange(15) / 15
    loads = np.bincount(merit.argsort(axis=1)[:, : LING.active].ravel())
    tiles = sum(-(-load // tile) for load in [*loads, *[rows] * LING.shared])
    assert tiles <= xla.most_tiles(rows, tile, LING)


def test_the_benchmark_prints_a_row_for_each_size(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "eval/experts/__main__.py"))["main"]
    assert main(tiny=True) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[0] == "3"
