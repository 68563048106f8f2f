"""The kernels that make the heads and write them to the caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import HeadLayout, KeyValues
from pallas_kernels.attention.gpu.append import append
from pallas_kernels.heads.gpu import heads
from pallas_kernels.matmul.gpu import Product
from tests.kernels.gpu.interpreter import BLACKWELL, HOPPER, check_example, interpret

Shape = jax.ShapeDtypeStruct


@pytest.mark.parametrize(
    ("batch", "nodes", "layout", "pairs", "normed", "card"),
    [
        (1, 1, HeadLayout(2, 1, 128), 64, "qk", HOPPER),
        (3, 5, HeadLayout(2, 1, 128, gated=True), 32, "qkv", BLACKWELL),
        (2, 64, HeadLayout(0, 2, 64, keys_as_values=True), 32, "kv", HOPPER),
        (2, 1, HeadLayout(2, 0, 128), 64, "", HOPPER),
    ],
)
@pytest.mark.cases(2)
def test_heads_match_the_reference(batch, nodes, layout, pairs, normed, card):
    rows = (sum(layout.slots) + (not layout.heads)) * layout.head_size
    vectors = Shape((64,), "f4"), Shape((rows,), "f4")
    product = Product(Shape((batch, nodes, 64), "f4"), Shape((rows, 64), "bfloat16"), *vectors)
    angles = Shape((batch, nodes, pairs), "f4")
    norms = tuple(Shape((layout.head_size,), "f4") if part in normed else None for part in "qkv")
    named = {"layout": layout, "eps": (0.5, 1.0, 2.0, 4.0), "card": card}
    check_example(heads, product, angles, angles, norms, **named)


def layers(rows):
    """Of unlike shapes, and one has no values."""
    random = np.random.default_rng(rows)

    def layer(kv_heads, *sizes):
        return KeyValues(*(random.standard_normal((2, kv_heads, rows, n), "f4") for n in sizes))

    return jax.device_put([layer(2, 8, 8), layer(1, 128, 0)])


@pytest.mark.parametrize("ring", [False, True])
@settings(max_examples=8)
@given(
    starts=st.tuples(*[st.integers(0, 30)] * 2),
    counts=st.tuples(*[st.integers(0, 20)] * 2),
    rows=st.lists(st.integers(0, 12), min_size=20, max_size=20),
)
def test_appending_equals_the_reference(ring, starts, counts, rows):
    path = (jnp.array(x, jnp.int32) for x in (starts, [rows, rows[::-1]], counts))
    inputs = layers(18), layers(13), *path
    actual, expected = interpret(append, *inputs, ring=ring), append.twin(*inputs, ring=ring)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_the_example_of_appending_writes_rows():
    counts, path = Shape((2,), "i4"), Shape((2, 5), "i4")
    _, found = check_example(append, layers(18), layers(13), counts, path, counts, ring=False)
    assert np.count_nonzero(found[0].keys[:, 0, :, 0], axis=1).tolist() == [3, 4]
