"""The GPU attention kernel, interpreted, against the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, tree_attention
from pallas_kernels.attention import reference
from pallas_kernels.attention.gpu.attention import attend_in_tiles
from pallas_kernels.attention.gpu.tiles import Tiles, choose_tiles
from pallas_kernels.gpu.triton_cards import identify_card
from tests.kernels.gpu_cases import attention_inputs, watch_memory

SCALE = 0.3
expected_attention = jax.jit(reference.tree_attention, static_argnums=(4, 5))


def poison(rows, counts):
    """NaN in every row from a batch row's count on."""
    dead = (np.arange(rows.keys.shape[2]) >= np.asarray(counts)[:, None])[:, None, :, None]
    return KeyValues(*(jnp.asarray(np.where(dead, x.dtype.type(np.nan), x)) for x in rows))


def check(inputs, window=None, tiles=None):
    queries, new, cache, visibility = inputs
    poisoned = (queries, poison(new, visibility.size), poison(cache, visibility.length), visibility)
    if tiles is None:
        actual = tree_attention(*poisoned, scale=SCALE, window=window, implementation="interpret")
    else:
        actual = attend_in_tiles(*poisoned, SCALE, window, tiles, True)
    actual, expected = np.asarray(actual), np.asarray(expected_attention(*inputs, SCALE, window))
    assert actual.dtype == np.float32
    assert np.isfinite(actual).all()
    live = np.arange(queries.shape[1]) < np.asarray(visibility.size)[:, None]
    tolerance = 2e-5 if queries.dtype == jnp.float32 else 2e-2
    np.testing.assert_allclose(actual[live], expected[live], atol=tolerance)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_each_batch_row_has_its_own_length_and_size(dtype):
    lengths, sizes = [0, 1, 33, 64, 65, 301, 17], [7, 7, 1, 3, 7, 7, 0]
    check(attention_inputs(lengths, 7, sizes=sizes, capacity=301, dtype=dtype))


@pytest.mark.parametrize(
    ("nodes", "shape", "group", "head_size", "dtype"),
    [
        (1, "tree", 4, 128, jnp.bfloat16),
        (63, "tree", 3, 80, jnp.bfloat16),
        (33, "block", 5, 96, jnp.float32),
        (97, "block", 1, 256, jnp.bfloat16),
        (19, "tree", 4, 512, jnp.bfloat16),
        (512, "chain", 2, 24, jnp.bfloat16),
        (1025, "tree", 1, 16, jnp.bfloat16),
    ],
)
def test_shapes(nodes, shape, group, head_size, dtype):
    sizes = {"group": group, "head_size": head_size, "kv_heads": 1, "capacity": 150}
    check(attention_inputs([131], nodes, shape=shape, dtype=dtype, **sizes))


@pytest.mark.parametrize(("window", "shape"), [(1, "tree"), (20, "chain"), (70, "block")])
def test_windows_go_by_position(window, shape):
    check(attention_inputs([0, 5, window, window + 1, 200], 40, shape=shape, capacity=200), window)


def test_a_head_too_large_for_the_kernel():
    inputs = attention_inputs([5], 2, head_size=512)
    actual = tree_attention(*inputs, scale=SCALE, implementation="pallas")
    np.testing.assert_allclose(actual, expected_attention(*inputs, SCALE, None), atol=2e-5)


def test_a_cache_smaller_than_a_tile():
    check(attention_inputs([0, 3], 2, capacity=3))


def test_scores_far_from_zero_do_not_overflow():
    queries, new, cache, visibility = attention_inputs([0, 1, 33, 64, 65, 301, 17], 7, capacity=301)
    # Whole numbers keep the products exact, so only the softmax is tested.
    new, cache = (KeyValues(jnp.round(x.keys), x.values) for x in (new, cache))
    actual = tree_attention(
        jnp.round(queries) * 300, new, cache, visibility, scale=SCALE, implementation="interpret"
    )
    expected = expected_attention(jnp.round(queries) * 300, new, cache, visibility, SCALE, None)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("window", "tiles"), [(None, Tiles(16, 16, 16, 5, 4, 2)), (9, Tiles(32, 64, 16, 1, 4, 2))]
)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(0, 100), min_size=2, max_size=2),
    sizes=st.lists(st.integers(0, 37), min_size=2, max_size=2),
    shape=st.sampled_from(["tree", "chain", "block"]),
    seed=st.integers(0, 2**16),
)
def test_random_trees(window, tiles, lengths, sizes, shape, seed):
    inputs = attention_inputs(lengths, 37, sizes=sizes, shape=shape, group=3, seed=seed)
    check(inputs, window, tiles)


@pytest.mark.parametrize(("window", "splits"), [(None, 3), (30, 1)])
def test_accesses_stay_in_bounds_and_each_output_has_one_writer(window, splits):
    # Nothing here is a multiple of its tile, and one length overshoots the cache.
    inputs = attention_inputs(
        [0, 75, 90], 67, sizes=[67, 67, 5], kv_heads=1, group=3, head_size=24, capacity=75
    )
    with watch_memory() as accesses:
        attend_in_tiles(*inputs, SCALE, window, Tiles(64, 64, 32, splits, 4, 2), True)
    assert accesses.out_of_bounds() == []
    assert len(accesses.stores) == (2 if splits == 1 else 3)
    for shape in accesses.stores:
        counts = accesses.times_stored(shape)
        assert counts.max() == 1
        # Only idle splits may leave their partial result unwritten.
        assert counts.all() == (splits == 1 or len(shape) != 5)


def test_only_the_window_is_read_and_only_once():
    inputs = attention_inputs([900], 1, kv_heads=1, capacity=1000)
    with watch_memory() as accesses:
        tree_attention(*inputs, scale=SCALE, window=200, implementation="interpret")
    slots = np.concatenate(accesses.loads[inputs[2].keys.shape])[:, 2]
    expected = np.zeros(900)
    expected[701:] = 2 * 16  # Keys and values, 16 channels each.
    np.testing.assert_array_equal(np.bincount(slots), expected)


@pytest.mark.parametrize(
    ("name", "shared_kib"),
    [
        ("NVIDIA A100-SXM4-80GB", 163),
        ("NVIDIA H100 80GB HBM3", 227),
        ("NVIDIA GH200 480GB", 227),
        ("NVIDIA GeForce RTX 4090", 99),
        ("NVIDIA RTX A1000", 99),
        ("A card of the future", 99),
    ],
)
def test_cards_are_known_by_name(name, shared_kib):
    assert identify_card(name).shared_kib == shared_kib


def test_the_cache_is_split_only_while_processors_would_idle():
    card, sizes = identify_card("NVIDIA H100"), {"keys": 8192, "head_size": 128, "itemsize": 2}
    assert 8 * choose_tiles(card, streams=8, rows=4, **sizes).splits >= card.processors
    assert choose_tiles(card, streams=8, rows=2048, **sizes).splits == 1
