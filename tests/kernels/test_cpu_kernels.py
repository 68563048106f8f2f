"""Every variant of the CPU kernels against the reference.

A variant that this processor cannot run is built with other instructions and the same tiles.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as kernels
from pallas_kernels import KeyValues, Norm, Visibility
from pallas_kernels.cpu.build import VARIANTS
from pallas_kernels.sampling import reference
from specjax.core.sampling import History, Sampler, Stop, choose
from specjax.core.tree import Tree
from tests.kernels.gpu_cases import attention_inputs

pytestmark = pytest.mark.parametrize("variant", VARIANTS)
seeds = st.integers(0, 2**32 - 1)


def normal(random, *shape, dtype="float32"):
    return random.standard_normal(shape, "f4").astype(jnp.dtype(dtype))


def live(array, sizes):
    return np.concatenate([row[:size] for row, size in zip(np.asarray(array), sizes, strict=True)])


@functools.partial(jax.jit, static_argnames=("gated", "first_part", "gelu"))
def linear(x, matrix, size=None, norm=None, **operands):
    return kernels.linear(
        x, matrix, size, norm=None if norm is None else Norm(norm, 0.01), **operands
    )


@pytest.mark.parametrize(
    ("stored", "dtype"), [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "float32")]
)
@pytest.mark.parametrize(
    ("parts", "inputs", "extras"),
    [
        ((5,), 1, {}),
        ((200, 24, 7), 259, {"norm": 1, "bias": 1, "residual": 1}),
        ((83, 83), 128, {"norm": 1, "bias": 1, "residual": 1, "gated": True}),
        ((40, 32, 32), 64, {"bias": 1, "first_part": 1}),
    ],
)
def test_linear_at_every_number_of_live_rows(variant, stored, dtype, parts, inputs, extras):
    random = np.random.default_rng(0)
    weights = [normal(random, rows, inputs, dtype=stored) / 8 for rows in parts]
    weights = [weight.astype(jnp.dtype(stored)) for weight in weights]
    outputs = parts[0] if "gated" in extras else sum(parts)
    shapes = {"norm": (inputs,), "bias": (sum(parts),), "residual": (2, 20, outputs)}
    operands = {k: normal(random, *shapes[k]) if k in shapes else v for k, v in extras.items()}
    x, matrix = normal(random, 2, 20, inputs), kernels.prepare_matrix(weights, dtype, variant)
    expected = linear(x, kernels.prepare_matrix(weights, dtype, "xla"), **operands)
    whole = linear(x, matrix, **operands)
    # After a norm, an input can round the other way in bfloat16.
    error = np.abs(np.asarray(whole) - expected) / np.abs(expected).max()
    assert error.max() < (2e-3 if dtype == "bfloat16" and "norm" in extras else 2e-6)
    assert error.mean() < 1e-5
    for count in range(28):
        sizes = np.array([count // 3, count - count // 3])
        found = linear(x, matrix, sizes, **operands)
        np.testing.assert_array_equal(live(found, sizes), live(whole, sizes))
        assert np.isfinite(found).all()


def test_many_rows_equal_single_ones_and_a_panel_ends_where_the_next_begins(variant):
    random = np.random.default_rng(0)
    weight, x = normal(random, 80, 70, dtype="bfloat16"), normal(random, 1, 100, 70)
    weight[16:32] = np.nan  # Any of it that the first panel read would show, even times zero.
    matrix = kernels.prepare_matrix([weight], "bfloat16", variant)
    alone = np.concatenate([linear(x[:, [row]], matrix) for row in range(100)], axis=1)
    expected = x.astype(weight.dtype).astype("f4") @ weight.astype("f4").T
    np.testing.assert_allclose(alone, expected, atol=2e-5)
    for count in (32, 33, 48, 49, 64, 65, 100):
        found = linear(x, matrix, np.array([count]))
        np.testing.assert_array_equal(found[:, :count], alone[:, :count])


@pytest.mark.parametrize("gelu", [False, True])
def test_the_gate_is_exact_over_its_whole_range(variant, gelu):
    x = np.concatenate([np.linspace(-30, 30, 999), [-1e4, -88, 0, 88, 1e4]]).astype("f4")
    matrix = kernels.prepare_matrix([np.ones((1, 1), "f4")] * 2, "float32", variant)
    found = linear(x[None, :, None], matrix, gated=True, gelu=gelu)[0, :, 0]
    if gelu:  # The reference's tanh loses the small values of negative arguments.
        np.testing.assert_allclose(found, jax.nn.gelu(x) * x, rtol=1e-6, atol=1e-5)
    else:
        np.testing.assert_allclose(found, jax.nn.silu(x) * x, rtol=1e-6, atol=1e-25)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rows_come_back_as_they_were_packed(variant, dtype):
    table, ids = normal(np.random.default_rng(0), 37, 9, dtype=dtype), np.array([[0, 36], [17, 15]])
    rows = kernels.take_rows(kernels.prepare_matrix([table], dtype, variant), jnp.asarray(ids))
    np.testing.assert_array_equal(rows, table[ids].astype("f4"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("heads", "size", "pairs", "normed"), [(3, 64, 32, False), (0, 22, 5, True)]
)
def test_rotary_heads(variant, dtype, heads, size, pairs, normed):
    random = np.random.default_rng(0)
    widths = ((heads + 4) * size, pairs, pairs)
    arrays = [jnp.asarray(normal(random, 2, 5, width)) for width in widths]
    parts = ("query", "key", "value")
    norms = {f"{part}_norm": Norm(jnp.asarray(normal(random, size)), 0.1) for part in parts}
    options = {"kv_heads": 2, "head_size": size, "dtype": dtype, **(norms if normed else {})}
    found, expected = (
        jax.tree.leaves(
            jax.jit(functools.partial(kernels.rotary_heads, **options, implementation=i))(*arrays)
        )
        for i in (variant, "xla")
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        rounding = 2**-7 if dtype == "bfloat16" else 1e-5
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=rounding, atol=1e-5)


attend = jax.jit(kernels.tree_attention, static_argnames=("scale", "window", "implementation"))


@pytest.mark.parametrize(
    ("nodes", "group", "head_size", "dtype", "window"),
    [
        (1, 3, 64, "bfloat16", None),
        (16, 3, 64, "bfloat16", 70),
        (67, 4, 128, "bfloat16", None),
        (19, 1, 80, "float32", 3),
        (5, 5, 16, "float32", None),
    ],
)
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([0, 1, 15, 16, 63, 64, 65, 129, 299, 300]), min_size=3, max_size=3),
    st.sampled_from(["tree", "chain", "block"]),
    seeds,
)
def test_attention(variant, nodes, group, head_size, dtype, window, lengths, shape, seed):
    sizes = [nodes, *np.random.default_rng(seed).integers(nodes + 1, size=2)]
    axes = {"group": group, "head_size": head_size, "capacity": 300, "dtype": jnp.dtype(dtype)}
    inputs = attention_inputs(lengths, nodes, shape=shape, sizes=sizes, seed=seed, **axes)
    queries, new, cache, visibility = jax.device_get(inputs)
    exact = jax.tree.map(np.float32, (queries, new, cache))
    expected = attend(*exact, visibility, scale=0.2, window=window, implementation="xla")

    def poisoned(rows, counts):
        unused = np.arange(rows.keys.shape[2])[:, None] >= np.reshape(counts, (3, 1, 1, 1))
        return KeyValues(*(np.where(unused, np.nan, array).astype(array.dtype) for array in rows))

    rows = poisoned(new, sizes), poisoned(cache, lengths)
    found = attend(queries, *rows, visibility, scale=0.2, window=window, implementation=variant)
    np.testing.assert_allclose(live(found, sizes), live(expected, sizes), atol=2e-5)
    assert np.isfinite(found).all()


@pytest.mark.parametrize("window", [None, 50])
@settings(max_examples=15)
@given(st.integers(0, 150), st.integers(0, 23), seeds)
def test_a_node_attends_to_the_bit_as_it_would_alone(variant, window, length, node, seed):
    axes = {"group": 3, "head_size": 32, "capacity": 200, "dtype": jnp.bfloat16, "seed": seed}
    queries, new, cache, visibility = jax.device_get(attention_inputs([length], 24, **axes))
    options = {"scale": 0.2, "window": window, "implementation": variant}
    in_tree = attend(queries, new, cache, visibility, **options)
    above = np.flatnonzero(visibility.mask[0, node])[:-1]
    cache = jax.tree.map(np.copy, cache)
    for old, fresh in zip(cache, new, strict=True):
        old[:, :, length : length + len(above)] = fresh[:, :, above]
    one = Visibility(*map(np.array, ([[[True]]], [[0]], [1], [length + len(above)])))
    own = KeyValues(*(rows[:, :, [node]] for rows in new))
    alone = attend(queries[:, [node]], own, cache, one, **options)
    np.testing.assert_array_equal(alone[0, 0], in_tree[0, node])


append = jax.jit(kernels.append_rows, static_argnames="implementation")


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 4)), min_size=2, max_size=2), seeds)
def test_appending_writes_the_path_and_nothing_else(variant, places, seed):
    random = np.random.default_rng(seed)
    cache, new = (KeyValues(*normal(random, 2, 2, 3, n, 6, dtype="bfloat16")) for n in (10, 5))
    rows, (start, count) = random.integers(5, size=(2, 4)), np.transpose(places)
    expected = np.stack(cache)
    for row in range(2):
        for step in range(min(count[row], 10 - start[row])):
            expected[:, row, :, start[row] + step] = np.stack(new)[:, row, :, rows[row, step]]
    for implementation in (variant, "xla"):
        found = append(cache, new, start, rows, count, implementation=implementation)
        assert np.stack(found).tobytes() == expected.tobytes()


cutoff = jax.jit(kernels.score_cutoff, static_argnames="implementation")


@pytest.mark.parametrize("vocabulary", [1, 37, 3001])
@settings(max_examples=20)
@given(st.sampled_from([0.1, 1, 30]), st.sampled_from([0, 7]), st.sampled_from([0, 0.9]), seeds)
def test_the_cutoff(variant, vocabulary, spread, decimals, banned, seed):
    random = np.random.default_rng(seed)
    top_k, top_p = (a.ravel() for a in np.meshgrid([0, 1, 20, 2000, 2**31 - 1], [0, 0.31, 0.93, 1]))
    scores = np.round(spread * normal(random, 20, vocabulary), decimals)
    scores[:, 1:][random.random((20, vocabulary - 1)) < banned] = -np.inf
    found = cutoff(scores, top_k, top_p, implementation=variant)
    # A sum that lands on top_p may round to either side of it.
    nudged = (np.where(top_p < 1, top_p + nudge, 1) for nudge in (1e-5, -1e-5))
    least, most = (jax.jit(reference.score_cutoff)(scores, top_k, p) for p in nudged)
    assert np.all((least <= found) & (found <= most))


def test_operands_that_do_not_fit_are_an_error_and_not_a_crash(variant):
    matrix = kernels.prepare_matrix([np.ones((16, 8), "f4")], "float32", variant)
    with pytest.raises(jax.errors.JaxRuntimeError, match="specjax kernel: expected"):
        linear(np.ones((1, 1, 9), "f4"), matrix).block_until_ready()


@functools.partial(jax.jit, static_argnames="implementation")
def drawn(sampler, logits, length, implementation):
    batch, _, vocabulary = logits.shape
    anchors = Tree.chain(jnp.zeros((batch, 1), jnp.int32))
    stop, history = Stop.create(vocabulary, 9, batch=batch), History(anchors.tokens, length, length)
    return choose(sampler, stop, history, anchors, logits, implementation).tokens


@settings(max_examples=10)
@given(seeds)
def test_a_drawn_token_is_the_one_that_noise_on_every_token_gives(variant, seed):
    """Rows are flat or peaked, have ties and forbidden tokens, and have their own options."""
    random, rows = np.random.default_rng(seed), 64
    logits = normal(random, rows, 1, 1003) * random.choice([0, 0.1, 3, 30], (rows, 1, 1))
    logits = np.where(random.random(logits.shape) < 0.1, -np.inf, logits.round(1)).astype("f4")
    sampler = Sampler.create(random.integers(2**63, size=rows).tolist())._replace(
        temperature=random.choice([0, 1e-30, 0.7, 2, 50], rows).astype("f4"),
        top_k=random.choice([0, 0, 1, 40], rows).astype("i4"),
        top_p=random.choice([1, 1, 0.9], rows).astype("f4"),
        min_p=random.choice([0, 0, 0.05], rows).astype("f4"),
    )
    given = sampler, logits, random.integers(1, 10**6, rows, "i4")
    np.testing.assert_array_equal(drawn(*given, variant), drawn(*given, "xla"))
