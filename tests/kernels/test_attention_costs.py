"""Attention computes only what is asked for, and reads only what is filled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, tree_attention
from pallas_kernels.attention import reference
from pallas_kernels.cpu.build import VARIANTS
from tests.kernels.gpu_cases import attention_inputs

CAPACITY = 1700
attend = jax.jit(
    functools.partial(tree_attention, scale=0.3), static_argnames=("window", "implementation")
)
whole = jax.jit(functools.partial(reference.tree_attention, scale=0.3), static_argnames="window")


@pytest.mark.parametrize(
    ("implementation", "window"),
    [("xla", None), *((name, 9) for name in ("xla", *VARIANTS))],
)
def test_only_the_first_nodes_may_ask(implementation, window):
    queries, *rest = attention_inputs([70, 3], 40, sizes=[40, 3], shape="block", capacity=CAPACITY)
    found = attend(queries[:, :5], *rest, window=window, implementation=implementation)
    expected = whole(queries, *rest, window=window)
    np.testing.assert_allclose(found[0], expected[0, :5], atol=2e-5)
    np.testing.assert_allclose(found[1, :3], expected[1, :3], atol=2e-5)


@settings(max_examples=20)
@given(st.lists(st.sampled_from([0, 1, 511, 512, 513, 1536, 1537, 1700]), min_size=2, max_size=2))
def test_xla_reads_a_long_cache_only_as_far_as_it_is_filled(lengths):
    queries, new, cache, visibility = attention_inputs(lengths, 5, capacity=CAPACITY)
    unread = np.arange(CAPACITY)[:, None] >= -(-max(lengths) // 512) * 512
    poisoned = KeyValues(*(np.where(unread, np.nan, rows) for rows in cache))
    found = attend(queries, new, poisoned, visibility, implementation="xla")
    np.testing.assert_allclose(
        found, whole(queries, new, cache, visibility, window=None), atol=2e-5
    )


def test_a_long_cache_has_gradients_when_mapped_over_lengths():
    *arrays, visibility = attention_inputs([0], 3, capacity=CAPACITY)

    def gradients(function):
        def loss(arrays):
            def at(length):
                return function(*arrays, visibility._replace(length=length), window=None)

            return jnp.sum(jax.vmap(at)(jnp.array([[4], [900]])) ** 2)

        return jax.tree.leaves(jax.jit(jax.grad(loss))(arrays))

    found = gradients(functools.partial(attend, implementation="xla"))
    for ours, theirs in zip(found, gradients(whole), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
