"""The GPU's sampling kernels, interpreted, against the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels
from pallas_kernels import History, Nodes, Sampler, Stop, choose_tokens, gumbel_noise, score_cutoff
from pallas_kernels.sampling import reference
from pallas_kernels.sampling.gpu import choose, cutoff, lanes
from tests.kernels.gpu.interpreter import HOPPER, check_example

# With so few lanes, a short row takes several tiles, and wide filters keep dropped scores.
VOCABULARY, LANES = 1201, cutoff.Lanes(total=256, width=256)
TILES = choose.Tiles(LANES, share=128)
FILTERS = [(0, 1), (1, 1), (20, 1), (700, 1), (10**6, 1), (0, 0), (0, 0.3), (0, 0.95), (40, 0.8)]

few_lanes_cutoff = cutoff.score_cutoff.compiled(HOPPER, LANES)
expected_cutoff, expected_choices = map(jax.jit, (reference.score_cutoff, reference.choose_tokens))


def check_cutoff(scores, filters=FILTERS, kernel=few_lanes_cutoff):
    top_k, top_p = map(np.array, zip(*filters, strict=True), (np.int32, np.float32))
    scores = np.tile(np.asarray(scores, np.float32), (len(filters), 1))
    actual = np.asarray(kernel(scores, top_k, top_p))
    # Sums in another order may move the cutoff as far as a tiny change of p does.
    highest, lowest = (
        np.asarray(expected_cutoff(scores, top_k, np.where(top_p < 1, top_p + shift, top_p)))
        for shift in (-1e-5, 1e-5)
    )
    assert ((lowest <= actual) & (actual <= highest)).all(), (lowest, actual, highest)
    assert np.isin(actual, [*scores[0], -np.inf]).all()


@pytest.mark.parametrize("vocabulary", [1, 4096])
def test_the_cutoff_of_other_vocabularies(vocabulary):
    scores = np.random.default_rng(0).standard_normal(vocabulary) * 3
    kernel = jax.jit(functools.partial(score_cutoff, implementation="interpret"))
    check_cutoff(scores, FILTERS[::4], kernel)


def test_the_cutoff_when_the_best_scores_share_a_lane():
    scores = np.random.default_rng(1).standard_normal(VOCABULARY)
    scores[7 :: LANES.total] += 12
    check_cutoff(scores, [(k, 1) for k in range(1, 7)] + [(0, 0.9), (4, 0.99), (5, 0.7)])


@pytest.mark.parametrize(
    "values",
    [[0.0, -0.0], [2.5], [1.0, -np.inf, -np.inf], [3e38, -3e38, 1e-30, -1e-30], [-80.0, -81.0]],
)
def test_the_cutoff_of_ties_and_extreme_scores(values):
    check_cutoff(np.resize(values, VOCABULARY))


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    filters=st.lists(
        st.tuples(st.integers(0, 300), st.just(1.0) | st.floats(0, 0.999)), min_size=9, max_size=9
    ),
    spread=st.sampled_from([1, 0.01, 5, 100]),
    decimals=st.sampled_from([6, 0, 1]),
    banned=st.sampled_from([0, 0.5, 0.99]),
    seed=st.integers(0, 2**16),
)
def test_the_cutoff_of_random_rows(filters, spread, decimals, banned, seed):
    random = np.random.default_rng(seed)
    scores = (random.standard_normal(VOCABULARY) * spread).round(decimals)
    scores[random.random(VOCABULARY) < banned] = -np.inf
    check_cutoff(scores, filters)


def request(logits, options, *, size=(3, 3), seed=0, **stop):
    """Two rows with their own options, each with a chain of three nodes. The likely tokens that
    `likely_logits` makes are in the prompt, in the reply and on the path."""
    rows = [Sampler.create([seed + 2**40 * i], logprobs=True, **x) for i, x in enumerate(options)]
    sampler = jax.tree.map(lambda *row: np.concatenate(row), *rows)
    text = np.array([[3, 700, 700, 1200, 515], [1200, 3, 259, 130, 130]], np.int32)
    history = History(text, np.int32([2, 2]), np.int32([4, 2]))
    drafts = np.where(np.tri(3, 2, -1), np.int32([[[130, 131]], [[1199, 700]]]), VOCABULARY)
    nodes = Nodes(drafts, np.int32([[0, 1, 2]] * 2), np.int32(size))
    return logits, sampler, Stop.create(VOCABULARY, 9, batch=2, **stop), history, nodes


def likely_logits(seed=0):
    """Three of the likely tokens share a lane, and two are in the last tile, which is partial."""
    logits = np.random.default_rng(seed).standard_normal((2, 3, VOCABULARY), np.float32)
    logits[..., [3, 259, 515, 130, 131, 700, 1199, 1200]] += 7
    return logits


def check_choices(arguments):
    found = choose.choose_tokens.compiled(HOPPER, TILES)(*arguments)
    wanted, live = expected_choices(*arguments), np.arange(3) < arguments[-1].size[:, None]
    np.testing.assert_allclose(found.logprobs[live], wanted.logprobs[live], atol=1e-5)
    is_finite = live & np.isfinite(wanted.logprobs)
    np.testing.assert_array_equal(found.tokens[is_finite], wanted.tokens[is_finite])
    assert ((found.tokens >= 0) & (found.tokens < VOCABULARY)).all()
    assert np.isfinite(found.logprobs[~live]).all()
    return found


PENALTIES = {"repetition_penalty": 3.0, "presence_penalty": 2.0, "frequency_penalty": 0.7}
OPTIONS = [
    ({}, {"temperature": 1.0}),
    ({"temperature": 3.0}, {"top_k": 5, "top_p": 0.5}),
    ({"repetition_penalty": 0.5}, {"presence_penalty": -3.0}),
    (PENALTIES, PENALTIES | {"temperature": 0.7}),
    ({"temperature": 5.0, "top_k": 2}, {"temperature": 5.0, "top_k": 8}),
    ({"temperature": 2.0, "top_p": 0.1}, {"temperature": 3.0, "top_p": 0.5}),
    ({"temperature": 4.0, "min_p": 0.8}, {"temperature": 4.0, "min_p": 0.2}),
    ({"temperature": 9.0, "top_k": 20, "top_p": 0.3}, {"temperature": 9.0, "top_k": 10**6}),
    (PENALTIES | {"temperature": 2.0, "top_k": 300, "top_p": 0.4, "min_p": 0.01},) * 2,
    ({"temperature": 1e-30, "top_p": 0.9}, {"temperature": 9.0, "min_p": 1.0}),
]


@pytest.mark.parametrize("case", range(len(OPTIONS)))
@pytest.mark.cases(4)
def test_each_option_chooses_as_the_reference_does(case):
    check_choices(request(likely_logits(case), OPTIONS[case], seed=case))


@pytest.mark.parametrize("options", [{}, PENALTIES | {"temperature": 0.3, "top_k": 2}])
def test_barred_tokens_come_only_when_they_may(options):
    logits = likely_logits()
    logits[..., [700, 3, 1200]] += [300, 200, 100]
    barred = {"eos_token_id": [700], "suppress_tokens": [3], "begin_suppress_tokens": [1200]}
    found = check_choices(request(logits, [options] * 2, min_new_tokens=3, **barred))
    assert found.tokens[0].tolist() == [1200, 700, 700]
    assert found.tokens[1, 0] not in (700, 3, 1200)


def test_a_bias_and_a_nodes_own_mask_apply_as_in_the_reference():
    arguments = request(likely_logits(), [{}, PENALTIES], logit_bias={700: 99.0, 1200: 80.0})
    assert check_choices(arguments).tokens[0].tolist() == [700] * 3
    allowed = np.full((2, 3, -(-VOCABULARY // 32)), 2**32 - 1, np.uint32)
    allowed[0, 1, 700 // 32] = 0
    masked = *arguments[:4], arguments[4]._replace(allowed=allowed)
    found = jax.jit(functools.partial(pallas_kernels.choose_tokens, implementation="interpret"))(
        *masked
    )
    assert found.tokens[0].tolist() == [700, 1200, 700]
    np.testing.assert_allclose(found.logprobs, expected_choices(*masked).logprobs, atol=1e-4)


def test_ties_go_to_the_first_token_and_the_noise_settles_them_at_any_temperature():
    logits = np.zeros((2, 3, VOCABULARY), np.float32)
    logits[:, 0, [1024, 300, 556]] = logits[:, 1, 140:] = 30
    found = check_choices(request(logits, [{}, {"temperature": 1e-30}]))
    assert found.tokens[0].tolist() == [300, 140, 0]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 9, "top_p": 0.9}])
def test_logits_that_are_not_finite_are_reported_unless_their_node_is_padding(options):
    logits = likely_logits()
    logits[0, 0, 1200], logits[0, 1, 5], logits[0, 2] = np.nan, np.inf, -np.inf
    logits[1, 0, :1000], logits[1, 1:] = -np.inf, np.nan
    logits, sampler, *rest = request(logits, [options] * 2, size=(3, 1))
    found = check_choices((logits, sampler._replace(logprobs=np.zeros(2, bool)), *rest))
    np.testing.assert_array_equal(found.logprobs, [[np.nan] * 3, [0] * 3])


def test_a_row_is_read_again_only_if_a_dropped_score_survives(monkeypatch):
    def without_logits(body, name, card, grid, inputs, *rest, launch=choose.launch):
        spoilt = {"logits": inputs["logits"] * np.nan} if name == "choose_tokens" else {}
        return launch(body, name, card, grid, inputs | spoilt, *rest)

    monkeypatch.setattr(choose, "launch", without_logits)
    kernel = jax.jit(functools.partial(choose.choose_tokens.kernel, card=HOPPER, tiles=TILES))
    logits = likely_logits()
    logits[:, :2, 515] = 0  # Only the last node has three likely tokens in one lane.
    filters = {"temperature": 1.0, "top_k": 8, "top_p": 0.999, "min_p": 0.005}
    arguments = request(logits, [{"temperature": 1.0}, filters])
    agrees = kernel(*arguments).tokens == expected_choices(*arguments).tokens
    assert agrees.tolist() == [[True, True, True], [True, True, False]]


def test_the_noise_is_the_references_to_within_rounding():
    key, tokens = jnp.array([[7, 2**32 - 5]], jnp.uint32), jnp.arange(2**18)
    found = jax.jit(lanes.gumbel)(tuple(key[0]), jnp.int32(9), tokens)
    wanted = gumbel_noise(key, jnp.array([[9]]), len(tokens))[0, 0]
    np.testing.assert_allclose(found, wanted, rtol=2e-7, atol=5e-7)


def test_a_tiny_vocabulary_is_left_to_xla():
    logits, sampler, _, history, nodes = request(likely_logits()[..., :50], OPTIONS[4])
    arguments = logits, sampler, Stop.create(50, 9, batch=2), history, nodes
    found = jax.jit(functools.partial(choose_tokens, implementation="interpret"))(*arguments)
    np.testing.assert_array_equal(found.tokens, expected_choices(*arguments).tokens)


def test_the_check_on_first_use_passes_and_sees_a_wrong_result():
    shape, operation = functools.partial(jax.ShapeDtypeStruct, dtype="i4"), choose.choose_tokens
    logits, rows = jax.ShapeDtypeStruct((4, 1, 1100), "f4"), shape((4,))
    sampler, stop = Sampler.create(range(4)), Stop(*Stop.create(1100, 9, batch=4)[:3])
    history = History(shape((4, 9)), rows, rows)
    nodes = Nodes(shape((4, 1, 0)), shape((4, 1)), rows)
    example, found = check_example(operation, logits, sampler, stop, history, nodes)
    for wrong in ({"tokens": found.tokens + 1}, {"logprobs": found.logprobs * np.nan}):
        assert not operation.error(found._replace(**wrong), found, *example) < 1
    scores, top_p = (jax.ShapeDtypeStruct(size, "f4") for size in ((2, 300), (2,)))
    check_example(cutoff.score_cutoff, scores, shape((2,)), top_p)
