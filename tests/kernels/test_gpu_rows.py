"""The GPU kernels that make the heads and write them to the cache, interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, Norm, append_rows, rotary_heads
from tests.kernels.gpu_cases import watch_memory

append = jax.jit(append_rows, static_argnames=("ring", "implementation"))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("nodes", "heads", "kv_heads", "size", "pairs", "normed", "dtype"),
    [
        (1, 4, 2, 128, 64, "qk", "bfloat16"),
        (7, 3, 1, 80, 12, "qkv", "float32"),
        (5, 2, 0, 256, 128, "q", "float32"),
        (3, 0, 3, 24, 12, "", "float32"),
    ],
)
def test_heads(nodes, heads, kv_heads, size, pairs, normed, dtype):
    angles = normal(0, 3, nodes, pairs)
    arrays = normal(1, 3, nodes, (heads + 2 * kv_heads) * size), np.cos(angles), np.sin(angles)
    norms = {
        f"{name}_norm": Norm(jnp.asarray(normal(seed, size)), 0.1 * seed)
        for seed, name in enumerate(("query", "key", "value"), start=2)
        if name[0] in normed
    }
    call = functools.partial(rotary_heads, kv_heads=kv_heads, head_size=size, dtype=dtype, **norms)
    expected = jax.tree.leaves(jax.jit(functools.partial(call, implementation="xla"))(*arrays))
    with watch_memory() as accesses:
        actual = jax.tree.leaves(call(*map(jnp.asarray, arrays), implementation="interpret"))
    assert accesses.out_of_bounds() == []
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = 1e-5 if dtype == "float32" else 1e-2
        np.testing.assert_allclose(*np.float32([ours, theirs]), rtol=tolerance, atol=1e-5)
        arrays_alike = sum(other.shape == ours.shape for other in actual)
        assert not ours.size or (accesses.times_stored(ours.shape) == arrays_alike).all()


def appending(starts, counts, rows):
    cache, new = (KeyValues(*jnp.asarray(normal(n, 2, 2, 2, n, 12))) for n in (7, 13))
    return cache, new, *(jnp.array(x, jnp.int32) for x in (starts, [rows, rows[::-1]], counts))


@pytest.mark.parametrize("ring", [False, True])
@settings(max_examples=40)
@given(
    starts=st.tuples(*[st.integers(0, 16)] * 2),
    counts=st.tuples(*[st.integers(0, 11)] * 2),
    rows=st.lists(st.integers(0, 12), min_size=11, max_size=11),
)
def test_appending_equals_the_reference(ring, starts, counts, rows):
    inputs = appending(starts, counts, rows)
    actual, expected = (append(*inputs, ring=ring, implementation=i) for i in ("interpret", "xla"))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("ring", "slots"), [(False, 2), (True, 7)])
def test_appending_stays_in_bounds_with_one_writer_for_a_slot(ring, slots):
    inputs = appending((5, 3), (11, 0), list(range(4, 15)))
    with watch_memory() as accesses:
        append_rows(*inputs, ring=ring, implementation="interpret")
    assert accesses.out_of_bounds() == []
    writes = accesses.times_stored(inputs[0].keys.shape)
    assert set(writes.flat) == {0, 2}  # The keys and the values have one shape.
    assert writes[:, 0, :, 0].sum(axis=1).tolist() == [2 * slots, 0]
