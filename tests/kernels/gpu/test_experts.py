import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Mixture, Norm, Routing, mix_experts, prepare_matrix, prepare_stack
from pallas_kernels.common.cuts import Cut
from pallas_kernels.experts import reference
from pallas_kernels.experts.gpu import grouping, route, router, run_picks
from pallas_kernels.experts.records import Picks, Rules
from pallas_kernels.matmul.reference import linear
from tests.kernels.gpu.interpreter import BLACKWELL, HOPPER, interpret

Shape = jax.ShapeDtypeStruct
HIDDEN, WIDTH, NO_LIMITS = 128, 64, (math.inf, math.inf)
NORM = Norm(np.linspace(0.5, 1.5, HIDDEN, dtype="f4"), 0.01)
LING = Routing(20, 3, sigmoid=True, scale=2.5, groups=5, groups_kept=2, shared=2)
QWEN = Routing(6, 2, renormalize=False, shared=1, shared_gate=True)
CASES = {"ling": (LING, "float32"), "qwen": (QWEN, "bfloat16"), "gemma": (Routing(6, 2), "float32")}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def build(case, kept=slice(None), held=slice(None)):
    """A random mixture with the `held` experts. Those outside `kept` are NaN."""
    routing, dtype = CASES[case]

    def stack(parts, columns):
        whole = normal(columns, routing.stacked, sum(parts), columns) * columns**-0.5
        poisoned = np.full_like(whole, np.nan)
        poisoned[kept] = whole[kept]
        return prepare_stack([poisoned[held]], parts, dtype, "interpret")

    logits = normal(1, routing.experts + routing.shared_gate, HIDDEN) * HIDDEN**-0.5
    mixture = Mixture(
        prepare_matrix([logits], dtype, "interpret"),
        jnp.asarray(normal(2, routing.experts) / 4) if routing.sigmoid else None,
        stack((WIDTH, WIDTH), HIDDEN),
        stack((HIDDEN,), WIDTH),
        routing,
        (0.4, 0.9) if case == "ling" else NO_LIMITS,
    )
    own = {
        "scales": jnp.asarray(1 + normal(3, 6) / 3),
        "router_norm": jnp.asarray(normal(4, HIDDEN)),
    }
    own |= {"gelu": True, "adds_input": False}
    return dataclasses.replace(mixture, **own) if case == "gemma" else mixture


@jax.jit
def mix(x, mixture, size):
    return mix_experts(x, mixture, size, norm=Norm(jnp.asarray(NORM.weight), NORM.eps))


@jax.jit
def mix_slowly(x, mixture):
    """The reference's result, and its picks."""
    norm = Norm(jnp.asarray(NORM.weight), NORM.eps)
    logits = linear(x, mixture.router.data, mixture.norm_for_router(norm))
    picks = reference.route(logits.reshape(-1, logits.shape[-1]), mixture.bias, mixture.routing)
    return reference.mix_experts(x, mixture, norm), picks.experts.reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(
    ("case", "nodes", "sizes", "spread"),
    [
        *((case, 1, [1], 1) for case in CASES),
        ("qwen", 1, [0], 1),
        ("gemma", 3, [2, 1], 1),
        ("ling", 3, [0, 2], 1),
        ("qwen", 10, [10, 8], 0.1),  # Rows that lie close together fill more than a tile.
    ],
)
@pytest.mark.cases(3)
def test_the_kernels_match_the_reference_and_read_only_what_is_picked(case, nodes, sizes, spread):
    x, size = normal(5, HIDDEN) + spread * normal(6, len(sizes), nodes, HIDDEN), np.int32(sizes)
    live = np.arange(nodes) < size[:, None]
    wanted, picks = map(np.asarray, mix_slowly(x, build(case)))
    x[~live, :2] = np.nan
    arguments = x, build(case, kept=np.unique(picks[live])), size
    assert "experts_down" in str(mix.trace(*arguments).jaxpr)
    found = np.asarray(mix(*arguments))
    np.testing.assert_allclose(found[live], wanted[live], atol=2e-2 if case == "qwen" else 1e-5)
    np.testing.assert_array_equal(found[~live], 0 if case == "gemma" else x[~live])


def test_a_row_of_nan_spoils_no_other():
    x, mixture = normal(7, 2, 3, HIDDEN), build("gemma")
    wanted = np.array(mix_slowly(x, mixture)[0])
    x[0, 1] = wanted[0, 1] = np.nan
    np.testing.assert_allclose(mix(x, mixture, np.int32([3, 3])), wanted, atol=1e-5)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.cases(1)
def test_the_shares_of_devices_add_up(nodes):
    """Each of two devices has half of the routed experts, and both have the shared one."""

    class Alone(Cut):
        rank = property(lambda self: jnp.asarray(ranks[0]))
        total = staticmethod(lambda part: part)

    @jax.jit
    def share(mixture, rank):
        ranks[:] = [rank]
        down = dataclasses.replace(mixture.down, cut=Alone(("expert",), 2))
        return mix(x, dataclasses.replace(mixture, down=down), np.int32([nodes])) - x

    x, ranks = normal(8, 1, nodes, HIDDEN), []
    found = share(build("qwen", held=[0, 1, 2, 6]), 0) + share(build("qwen", held=[3, 4, 5, 6]), 1)
    np.testing.assert_allclose(x + found, mix_slowly(x, build("qwen"))[0], atol=2e-2)


@pytest.mark.parametrize("routing", [LING, QWEN], ids=["groups", "softmax"])
def test_of_equal_scores_the_first_win_and_nan_picks_experts_that_exist(routing):
    logits = np.round(normal(9, 1, 8, routing.experts + routing.shared_gate) / 1.5) + 0.5
    logits[0, 0], logits[0, 1] = np.nan, 0
    arguments = jnp.asarray(logits), jnp.array([8]), None, None
    found, wanted = (
        interpret(route, *arguments, routing=routing),
        route.twin(*arguments, routing=routing),
    )
    np.testing.assert_array_equal(found.experts[1:], wanted.experts[1:])
    np.testing.assert_allclose(found.weights[1:], wanted.weights[1:], rtol=1e-5)
    assert len(set(found.experts[0].tolist()) & set(range(routing.stacked))) == routing.picks


@pytest.mark.parametrize("rows", [2, 45], ids=["a tile a pick", "several scans"])
def test_tiles_hold_each_pick_once_and_no_expert_has_a_tile_too_many(rows):
    rules, x = (
        Rules(Routing(7, 3), 7, NO_LIMITS, False, True, 0.0),
        np.eye(rows, HIDDEN, dtype="f4"),
    )
    settings = {"dtype": jnp.float32, "places": 16, "rules": rules, "card": HOPPER, "early": False}
    group = jax.jit(functools.partial(grouping.group, **settings))
    for seed, evenness in enumerate([0.05, 1, 100]):
        random = np.random.default_rng(seed)
        chosen = random.choice(8, (rows, 3), p=random.dirichlet([evenness] * 8)).astype(np.int32)
        placed, experts, slots = map(np.asarray, group(x, NORM.weight, chosen))
        present = chosen < 7
        assert len(set(slots[present])) == present.sum()
        np.testing.assert_array_equal(experts[slots[present] // 16], chosen[present])
        placed = placed.reshape(-1, HIDDEN)[slots[present]]
        np.testing.assert_array_equal(placed.argmax(axis=1), np.nonzero(present)[0])
        tiles = -(-np.bincount(chosen[present], minlength=7) // 16)
        assert np.bincount(experts, minlength=8).tolist() == [*tiles, len(experts) - tiles.sum()]


def checked(operation, *shapes, card=HOPPER, choice=0, **settings):
    """The example, and both results on it, which agree as the tuner requires."""
    example = jax.jit(lambda key: operation.example(key, *shapes, **settings))(jax.random.key(0))
    found = interpret(operation, *example, card=card, choice=choice, **settings)
    wanted = jax.jit(functools.partial(operation.twin, **settings))(*example)
    error = operation.error(found, wanted, *example, **settings)
    assert error <= operation.tolerance(*shapes, **settings)
    return example, found, wanted


@pytest.mark.parametrize(
    ("rows", "hidden", "width", "card", "choice"),
    [(1, 128, 96, BLACKWELL, 0), (18, 256, 32, HOPPER, 0), (9, 128, 32, BLACKWELL, 1)],
)
@pytest.mark.cases(1)
def test_the_example_of_the_products(rows, hidden, width, card, choice):
    """The first two take several steps, and the last two have tiles of 64 and of 32 rows."""
    rules = Rules(Routing(2, 2, shared=1), 1, NO_LIMITS, False, True, 1e-6)
    picks = Picks(Shape((rows, 3), "i4"), Shape((rows, 3), "f4"))
    stacks = Shape((2, 2 * width, hidden), "bfloat16"), Shape((2, hidden, width), "bfloat16")
    shapes = Shape((1, rows, hidden), "f4"), Shape((hidden,), "f4"), picks, *stacks
    (x, *_), _, wanted = checked(run_picks, *shapes, card=card, choice=choice, rules=rules)
    assert run_picks.error(x, wanted) > 0.5


def test_the_example_of_the_router():
    shapes = Shape((2, 1, HIDDEN), "f4"), Shape((HIDDEN,), "f4"), Shape((3, HIDDEN), "bfloat16")
    checked(router, *shapes, eps=1e-6)


def test_the_error_of_routing_forgives_only_near_ties():
    vector = Shape((20,), "f4")
    shapes = Shape((1, 3, 20), "f4"), Shape((1,), "i4"), vector, vector
    (logits, *others), found, wanted = checked(route, *shapes, routing=LING)
    twin = jax.jit(functools.partial(route.twin, routing=LING))

    def error(found, wanted, logits, *others):
        return route.error(found, wanted, logits, *others, routing=LING)

    spoilt = found._replace(weights=found.weights.at[0, 0].set(np.nan))
    assert not error(spoilt, wanted, logits, *others) < 1
    assert error(twin(-logits, *others), wanted, logits, *others) > 0.1
    level, others = jnp.zeros_like(logits), (others[0], others[1] * 0, others[2])
    assert (
        error(twin(level.at[..., 3].set(1e-6), *others), twin(level, *others), level, *others) == 0
    )


def test_shapes_that_do_not_suit_run_in_xla():
    def cropped(matrix, rows, columns):
        data = matrix.data[..., :rows, :columns]
        return dataclasses.replace(matrix, data=data, columns=columns)

    whole, x = build("ling"), normal(10, 2, 5, HIDDEN)
    mixture = dataclasses.replace(
        whole,
        router=cropped(whole.router, 15, HIDDEN),
        bias=whole.bias[:15],
        gate_up=cropped(
            dataclasses.replace(whole.gate_up, data=whole.gate_up.data[:17]), 46, HIDDEN
        ),
        down=cropped(dataclasses.replace(whole.down, data=whole.down.data[:17]), HIDDEN, 23),
        routing=dataclasses.replace(LING, experts=15),
    )
    np.testing.assert_allclose(
        mix(x, mixture, np.int32([5, 5])), mix_slowly(x, mixture)[0], atol=1e-5
    )
