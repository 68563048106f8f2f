"""Every implementation of the mixture of experts against the reference."""

import dataclasses
import functools
import itertools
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
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels import Mixture, Norm, Routing, mix_experts, prepare_matrix, prepare_stack
from pallas_kernels.cpu.build import VARIANTS
from pallas_kernels.experts import reference, xla
from pallas_kernels.experts.gpu import grouped, one_row, routing
from pallas_kernels.experts.gpu.tiles import Product, Tiling
from tests.kernels.gpu_cases import watch_memory
from tests.kernels.test_gpu_lowering import kernel_equations, weak_selects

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
    [(case, name) for case in ("ling", "qwen") for name in ("xla", "interpret", *VARIANTS)]
    + [("gemma", name) for name in ("xla", "interpret", "avx2")]
    + [("widened", name) for name in VARIANTS],
)
@settings(max_examples=10)
@given(
    seed=seeds, spread=st.sampled_from([3, 0.3, 0]), padding=st.tuples(*[st.integers(0, 20)] * 2)
)
def test_any_load_and_padding(case, implementation, seed, spread, padding):
    x, sizes = inputs(seed, spread), [NODES - count for count in padding]
    check(case, mix(x, build(case, implementation), counts(*sizes)), x, sizes)


@pytest.mark.parametrize("case", ["ling", "qwen", "gemma"])
@settings(max_examples=10)
@given(seed=seeds, size=st.sampled_from([1, 1, 0]))
def test_the_gpu_kernels_of_one_row(case, seed, size):
    x = inputs(seed)
    found = mix(x[:1, :1], build(case, "interpret"), counts(size))
    check(case, (x * (case != "gemma")).at[:1, :1].set(found), x, [size, 0])


@pytest.mark.parametrize("implementation", ["xla", "interpret", "portable"])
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


group = jax.jit(functools.partial(routing.group, experts=7, places=64, interpret=True))


@pytest.mark.parametrize("rows", [2, 1500], ids=["a tile a pick", "several scans"])
@settings(max_examples=15)
@given(seed=seeds, evenness=st.sampled_from([0.05, 1, 100]))
def test_gpu_tiles_hold_each_live_pick_once(rows, seed, evenness):
    random = np.random.default_rng(seed)
    chosen = random.choice(8, (rows, 3), p=random.dirichlet([evenness] * 8)).astype(np.int32)
    experts, picks = map(np.asarray, group(chosen))
    assert experts.min() >= -1
    for expert in range(7):
        mine = np.flatnonzero(chosen == expert)
        expected = np.pad(mine, (0, -len(mine) % 64), constant_values=chosen.size)
        np.testing.assert_array_equal(picks[experts == expert].ravel(), expected)


@pytest.mark.parametrize(
    ("kernels", "rows", "shape"), [(grouped, 16, (2, NODES)), (one_row, 1, (1, 1))]
)
def test_gpu_kernels_stay_in_bounds_and_read_only_what_is_picked(kernels, rows, shape):
    x, mixture = inputs(6, 0, shape), build("ling", "interpret")
    x, sizes = x.at[1:].multiply(-1), [shape[1], 0][: shape[0]]  # Padding would pick others.
    tiling = Tiling(rows, Product(16, 32, 4), Product(32, 16, 4))
    with watch_memory() as accesses:
        call = jax.jit(
            lambda x, mixture, size: kernels.mix_experts(x, mixture, size, NORM, tiling, True)
        )
        found = call(x, mixture, counts(*sizes))
    whole = jnp.broadcast_to(x, (2, NODES, HIDDEN))
    check("ling", whole.at[: shape[0], : shape[1]].set(found), whole, [sizes[0], 0])
    assert accesses.out_of_bounds() == []
    for stack in (mixture.gate_up.data, mixture.down.data):
        read = np.concatenate(accesses.loads[stack.shape])
        assert len(np.unique(read[:, 0])) == LING.picks
        assert len(read) == -(-shape[1] // rows) * LING.picks * stack[0].size
    inner = accesses.times_stored((math.prod(shape) * LING.picks, WIDTH))
    assert inner.max() == 1
    assert inner.sum() == sizes[0] * LING.picks * WIDTH


@pytest.mark.filterwarnings("ignore:.*Triton.*:DeprecationWarning")
@pytest.mark.parametrize("shape", [(1, 1), (2, NODES)])
def test_gpu_kernels_lower_for_cuda_with_no_select_of_a_python_number(shape):
    device = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="gpu")
    arguments = inputs(0, shape=shape), build("ling", "pallas"), counts(*shape[: shape[0]])
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = mix.trace(*arguments)
        assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert weak_selects(kernel_equations(traced.jaxpr)) == []


def test_the_benchmark_fails_if_the_results_differ(capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "eval/experts/__main__.py"))["main"]
    assert main(tiny=True) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[0] == "3"
    make, seeds = main.__globals__["random_mixture"], itertools.count()
    main.__globals__["random_mixture"] = lambda layer, _, name: make(layer, next(seeds), name)
    assert main(tiny=True) == 1
