"""A sliding window in a ring, against a cache that keeps every position."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, append_rows, tree_attention
from pallas_kernels.cpu.build import VARIANTS
from tests.kernels.gpu_cases import attention_inputs

LONGEST, NODES = 300, 20
seeds = st.integers(0, 2**32 - 1)
attend = jax.jit(
    functools.partial(tree_attention, scale=0.3), static_argnames=("window", "implementation")
)
append = jax.jit(functools.partial(append_rows, ring=True), static_argnames="implementation")


def as_ring(cache, lengths, rows):
    """What writing the positions one by one leaves."""
    whole = np.stack(cache)
    ring = np.zeros_like(whole[:, :, :, :rows])
    for row, length in enumerate(lengths):
        for position in range(length):
            ring[:, row, :, position % rows] = whole[:, row, :, position]
    return KeyValues(*map(jnp.asarray, ring))


def slowly(queries, new, cache, visibility, window):
    """A node at a time, on the list of what it sees."""
    queries, new, cache, (mask, depths, _, lengths) = jax.device_get(
        (queries, new, cache, visibility)
    )
    mixed = np.zeros(queries.shape)
    for row, node in np.ndindex(queries.shape[:2]):
        length, seen = lengths[row], np.flatnonzero(mask[row, node])
        positions = np.concatenate([np.arange(length), length + depths[row, seen]])
        recent = length + depths[row, node] - positions < window
        keys, values = (
            np.concatenate([old[row, 0, :length], fresh[row, 0, seen]])[recent]
            for old, fresh in zip(cache, new, strict=True)
        )
        weights = np.exp(0.3 * queries[row, node] @ keys.T)
        mixed[row, node] = weights @ values / weights.sum(axis=1, keepdims=True)
    return mixed


@pytest.mark.parametrize("implementation", ["xla", *VARIANTS])
@pytest.mark.parametrize("window", [3, 100])
@settings(max_examples=10)
@given(st.integers(0, LONGEST), st.sampled_from(["tree", "chain"]), seeds)
def test_attention_over_a_ring(implementation, window, length, shape, seed):
    lengths = [length, window - 1, window, window + 1]
    axes = {"shape": shape, "kv_heads": 1, "capacity": LONGEST, "seed": seed}
    queries, new, cache, visibility = attention_inputs(lengths, NODES, **axes)
    ring = as_ring(cache, lengths, window)
    found = attend(queries, new, ring, visibility, window=window, implementation=implementation)
    np.testing.assert_allclose(found, slowly(queries, new, cache, visibility, window), atol=2e-5)
    if implementation in VARIANTS:  # Where the ring wraps must not change the order of the sums.
        whole = attend(
            queries, new, cache, visibility, window=window, implementation=implementation
        )
        np.testing.assert_array_equal(found, whole)


@pytest.mark.parametrize("implementation", ["xla", *VARIANTS])
@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.integers(0, 12)] * 2), min_size=1, max_size=5), seeds)
def test_commits_leave_the_latest_window(implementation, counts, seed):
    random, lengths = np.random.default_rng(seed), np.zeros(2, np.int32)
    whole = np.zeros((2, 2, 3, 60, 4), "f4")
    ring = as_ring(whole, lengths, 5)
    for count in np.array(counts, np.int32):
        new, path = (
            random.standard_normal((2, 2, 3, 14, 4), "f4"),
            random.integers(14, size=(2, 12)),
        )
        ring = append(ring, KeyValues(*new), lengths, path, count, implementation=implementation)
        for row in range(2):
            for step in range(count[row]):
                whole[:, row, :, lengths[row] + step] = new[:, row, :, path[row, step]]
        lengths = lengths + count
        np.testing.assert_array_equal(ring, as_ring(whole, lengths, 5))
