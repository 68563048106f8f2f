from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, tree_attention
from pallas_kernels.attention.gpu.attention import attention
from pallas_kernels.attention.gpu.tiles import Tiles
from pallas_kernels.gpu.cards import Card, identify_card
from tests.kernels.gpu.interpreter import BLACKWELL, HOPPER, check_example
from tests.kernels.gpu_cases import attention_inputs

SCALE = 0.2
twin = jax.jit(attention.twin, static_argnames=("scale", "window"))


def inputs_of(lengths, nodes, **axes):
    return attention_inputs(
        lengths, nodes, **{"kv_heads": 1, "head_size": 64, "capacity": 104, **axes}
    )


def poison(rows, counts):
    """NaN in every row from a batch row's count on."""
    dead = (np.arange(rows.keys.shape[2]) >= np.asarray(counts)[:, None])[:, None, :, None]
    return KeyValues(*(jnp.asarray(np.where(dead, x.dtype.type(np.nan), x)) for x in rows))


def check(inputs, window=None, tiles=None, card=HOPPER, tolerance=None):
    queries, new, cache, visibility = inputs
    poisoned = (queries, poison(new, visibility.size), poison(cache, visibility.length), visibility)
    tiles = tiles or attention.tiles(*inputs, card=card)[0]
    actual = np.asarray(attention.compiled(card, tiles, scale=SCALE, window=window)(*poisoned))
    assert actual.dtype == np.float32
    assert np.isfinite(actual).all()
    live = np.arange(queries.shape[1]) < np.asarray(visibility.size)[:, None]
    expected = np.asarray(twin(*inputs, scale=SCALE, window=window))
    tolerance = tolerance or (2e-5 if queries.dtype == jnp.float32 else 2e-2)
    np.testing.assert_allclose(actual[live], expected[live], atol=tolerance)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_batch_row_has_its_own_length_and_size(dtype):
    lengths, sizes = [0, 1, 33, 64, 65, 301, 17], [3, 3, 1, 2, 3, 3, 0]
    check(inputs_of(lengths, 3, sizes=sizes, capacity=304, dtype=dtype))


@pytest.mark.parametrize(
    ("nodes", "shape", "group", "head_size", "dtype", "card"),
    [
        (1, "tree", 4, 128, jnp.bfloat16, HOPPER),
        (63, "tree", 3, 128, jnp.bfloat16, HOPPER),
        (150, "chain", 1, 64, jnp.bfloat16, BLACKWELL),
        (33, "block", 1, 256, jnp.bfloat16, BLACKWELL),
    ],
)
@pytest.mark.cases(2)
def test_shapes(nodes, shape, group, head_size, dtype, card):
    sizes = {"group": group, "head_size": head_size, "kv_heads": 1 + (nodes == 1), "capacity": 152}
    check(inputs_of([131], nodes, shape=shape, dtype=dtype, **sizes), card=card)


def test_latent_rows_serve_as_keys_and_as_values():
    queries, *rows, visibility = inputs_of([70], 2, head_size=576, dtype=jnp.bfloat16)
    new, cache = (KeyValues(x.keys, x.keys[..., :0]) for x in rows)
    check((queries / 8, new, cache, visibility), card=BLACKWELL)


def test_only_the_first_nodes_may_ask():
    queries, *rest = inputs_of([70, 3], 40, sizes=[40, 3], shape="block")
    check((queries[:, :5], *rest), window=9)


def test_scores_far_from_zero_do_not_overflow():
    queries, new, cache, visibility = inputs_of([0, 1, 33, 64, 65, 301, 17], 3, capacity=304)
    # Whole numbers keep the products exact, so only the softmax is tested.
    new, cache = (KeyValues(jnp.round(x.keys), x.values) for x in (new, cache))
    check((jnp.round(queries) * 300, new, cache, visibility), tolerance=2e-3)


@pytest.mark.parametrize(
    ("window", "tiles"),
    [(None, Tiles(32, 32, 3, 2)), (104, Tiles(64, 32, 1, 2)), (9, Tiles(64, 64, 2, 1))],
)
@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(0, 250), min_size=2, max_size=2),
    sizes=st.lists(st.integers(0, 37), min_size=2, max_size=2),
    shape=st.sampled_from(["tree", "chain", "block"]),
    seed=st.integers(0, 2**16),
)
@pytest.mark.cases(2)
def test_random_trees(window, tiles, lengths, sizes, shape, seed):
    """The cache holds 104 rows. With a window it is a ring, and a length may exceed that."""
    lengths = lengths if window else [length % 105 for length in lengths]
    check(inputs_of(lengths, 37, sizes=sizes, shape=shape, group=1, seed=seed), window, tiles)


@pytest.mark.parametrize("axes", [{"head_size": 80}, {"capacity": 8}, {"capacity": 100}])
def test_other_shapes_run_in_xla(axes):
    inputs = inputs_of([3], 2, **axes)
    actual = tree_attention(*inputs, scale=SCALE, implementation="pallas")
    np.testing.assert_allclose(actual, twin(*inputs, scale=SCALE, window=None), atol=2e-5)


def test_the_example_tells_a_right_kernel_from_a_wrong_one():
    inputs = inputs_of([0], 5, dtype=jnp.bfloat16)
    example, found = check_example(attention, *inputs, scale=SCALE, window=None)
    without_nodes = example[3]._replace(
        mask=jnp.eye(5, dtype=bool)[None], length=example[3].length - 20
    )
    wrong = twin(*example[:3], without_nodes, scale=SCALE, window=None)
    assert attention.error(found, wrong) > attention.tolerance(*inputs)


@pytest.mark.parametrize(
    ("name", "stated", "card"),
    [
        ("NVIDIA A100-SXM4-80GB", {}, Card(8, 108, 163)),
        ("NVIDIA GH200 480GB", {}, Card(9, 132, 227)),
        ("NVIDIA H100 PCIe", {"compute_capability": "9.0", "core_count": 114}, Card(9, 114, 227)),
        ("NVIDIA RTX A1000", {"compute_capability": "8.6", "core_count": 18}, Card(8, 18, 99)),
        ("NVIDIA B200", {"compute_capability": "10.0", "core_count": 148}, Card(10, 148, 99)),
    ],
)
def test_a_card_is_known_by_what_it_states_or_by_name(name, stated, card):
    assert identify_card(SimpleNamespace(device_kind=name, **stated)) == card


def test_the_cache_is_split_only_while_processors_would_idle():
    def splits(nodes):
        inputs = jax.eval_shape(lambda: inputs_of([0], nodes, kv_heads=8, group=4, capacity=4096))
        return attention.tiles(*inputs, card=Card(9, 132, 227))[0].splits

    assert (splits(1), splits(512)) == (16, 1)
