"""The statistical test, the filters, the random trees and the limits, each by itself."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.parity import passes, samples
from specjax.parity.evidence import FALSE_ALARM_RATE, Evidence
from specjax.parity.tolerance import Rounding, Tolerance
from specjax.parity.trace import Trace
from specjax.serving.options import Options
from tests.support.thorough import thorough

SEEDS = st.integers(0, 2**32 - 1)


def p_value(seed, count, noise):
    """Of tokens drawn by adding `noise` to logits that differ for every token."""
    random = np.random.default_rng(seed)
    evidence, is_repeat = Evidence(random), np.zeros(50, bool)
    for index in range(count):
        is_repeat &= index % 16 > 0
        logits = 2 * random.standard_normal(50)
        token = int(np.argmax(logits + noise(random, index)))
        evidence.add(logits, is_repeat, token)
        is_repeat[token] = True
    return evidence.p_value


def test_a_right_sampler_keeps_the_false_alarm_rate():
    found = np.array([p_value(s, 32, lambda r, _: r.gumbel(size=50)) for s in range(60)])
    assert 0 < np.mean(found <= 0.5) <= 0.5
    assert np.mean(found <= 0.1) <= 0.1
    assert p_value(0, 500, lambda random, _: random.gumbel(size=50)) > 0.1


@pytest.mark.parametrize(
    "noise",
    [
        lambda random, _: 0.8 * random.gumbel(size=50),
        thorough(lambda random, _: random.standard_normal(50)),
        thorough(lambda random, _: -random.gumbel(size=50)),
        lambda random, _: random.gumbel(size=50) + np.linspace(0, 1.5, 50),
        lambda _, index: np.random.default_rng(index // 16).gumbel(size=50),
    ],
    ids=["cold", "normal", "negated", "favours high ids", "the same at every position"],
)
def test_wrong_noise_fails(noise):
    assert p_value(0, 1024, noise) < FALSE_ALARM_RATE


@settings(max_examples=20)
@given(SEEDS, st.integers(0, 70), st.floats(0.01, 1), st.floats(0, 0.5))
def test_the_options_mean_what_they_mean_in_transformers(seed, top_k, top_p, min_p):
    import torch
    from transformers import generation

    options = Options(
        temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.3
    )
    logits, text = np.random.default_rng(seed).standard_normal(64), np.arange(12)
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(1.3),
        generation.TemperatureLogitsWarper(0.7),
        generation.TopKLogitsWarper(top_k or 64),
        generation.TopPLogitsWarper(top_p),
        generation.MinPLogitsWarper(min_p),
    ]
    expected = generation.LogitsProcessorList(steps)(
        *(torch.tensor(x[None]) for x in (text, logits))
    )
    scores = samples.scaled_scores(logits, text[:6], np.isin(np.arange(64), text[6:]), options)
    kept = np.where(scores >= samples.cutoff(scores, options), scores, -np.inf)
    np.testing.assert_allclose(kept, expected[0])


@settings(max_examples=60)
@given(SEEDS, st.integers(0, 12), st.sampled_from([0.5, 0.9, 1]), st.sampled_from([0, 0.1]))
def test_a_sample_from_rounded_scores_is_within_the_rounding(seed, top_k, top_p, min_p):
    random, options = np.random.default_rng(seed), Options(top_k=top_k, top_p=top_p, min_p=min_p)
    scores, noise = random.standard_normal(20), random.gumbel(size=20)
    rounded = scores + random.uniform(0, 0.3, 20)
    token = np.where(rounded >= samples.cutoff(rounded, options), rounded + noise, -np.inf).argmax()
    assert samples._margin(scores, scores + noise, token, options) <= 0.3


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 40))
def test_a_random_tree_holds_the_text_as_a_path(seed, length):
    text = np.arange(length)
    tokens, parents, path = passes.hide_in_tree(text, 32, text + 100, np.random.default_rng(seed))
    assert len(path) < len(tokens) <= 32
    assert tokens[path].tolist() == text[: len(path)].tolist()
    assert parents[path].tolist() == [-1, *path[:-1]]
    assert ((parents >= 0) & (parents < np.arange(len(parents))))[1:].all()


@pytest.mark.parametrize(
    ("lead", "wrong", "passes"),
    [(np.inf, 1, False), (0.01, 1, False), (0, 1, True), (0, 15, False)],
)
def test_only_a_tie_between_experts_excuses_outliers_and_only_a_few(lead, wrong, passes):
    exact = Trace(*[None] * 7)._replace(streams=np.ones((40, 2, 4)), logits=np.ones((40, 8)))
    found = exact._replace(streams=exact.streams.copy())
    found.streams[-wrong:, 1] *= 1.3
    rounding = Rounding(np.full((40, 4), 0.01), np.array(0.1), np.full((40, 4), lead))
    stages = Tolerance(rounding, 40, exact=True).judge([found], [exact])
    assert [stage.name for stage in stages if stage.share > 1] == ["layer 0"] * (not passes)
