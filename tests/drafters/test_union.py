"""One tree from several drafters, and trees that read the sampler's noise."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError, core
from specjax.core import sampling
from specjax.drafters import Lookup, search, union
from specjax.evaluation.replay import record, replay
from tests.support.checkpoints import DRAFTER, write_drafter


def scored_paths(found):
    tokens, prefixes, scores = (np.asarray(part)[0].tolist() for part in found)
    paths, result = {0: ()}, {}
    for level in zip(tokens, prefixes, scores, strict=True):
        entries = [(i, *e) for i, e in enumerate(zip(*level, strict=True)) if e[2] > -math.inf]
        paths = {i: (*paths[prefix], token) for i, token, prefix, _ in entries}
        result |= {paths[i]: score for i, _, _, score in entries}
    return result


@jax.jit
def pool(shallow, deep):
    sources = search.independent(shallow, 4), search.independent(deep, 2)
    return sources, search.merge(sources, 6, union.pooled)


@settings(max_examples=40)
@given(st.integers(0, 2**32 - 1))
def test_each_step_is_as_likely_as_its_surest_source_says(seed):
    random = np.random.default_rng(seed)
    sources, merged = pool(*(2 * random.standard_normal((1, depth, 3), "f4") for depth in (2, 5)))
    own, expected = [scored_paths(source) for source in sources], {}
    for path in sorted({*own[0], *own[1]}, key=len):
        steps = [scores[path] - scores.get(path[:-1], 0) for scores in own if path in scores]
        expected[path] = expected.get(path[:-1], 0) + max(steps)
    assert scored_paths(merged) == pytest.approx(expected, abs=1e-4)


def test_each_member_observes_its_own_layers(plain, drafter_folder, tmp_path):
    write_drafter(
        tmp_path, dflash_config=DRAFTER["dflash_config"] | {"target_layer_ids": [3, 1, 2]}
    )
    drafter = plain.with_drafter([drafter_folder, "lookup", tmp_path], nodes=7).drafter
    layers = jax.random.normal(jax.random.key(0), (1, 5, 4, 48))

    def observed(each):
        tokens, taps = jnp.arange(5)[None], layers[:, :, np.array(each.taps, int)]
        features = core.Features(layers[:, :, 0], taps.reshape(1, 5, 48 * len(each.taps)))
        accepted = core.Accepted(tokens, tokens, features, jnp.array([0]), jnp.array([5]))
        return each.observe(each.init_state(1, 8), plain.target, accepted)

    found, expected = jax.jit(lambda d: (observed(d), tuple(map(observed, d.members))))(drafter)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_list_with_noise_keeps_the_text_and_gains_from_both(plain, drafter_folder):
    """At a high temperature the noise decides, so even a random drafter knows the text."""
    engine = plain.with_drafter([drafter_folder, "lookup"], nodes=15, noise_aware=True)
    options = {"max_new_tokens": 65, "seed": 2**40 + 3, "temperature": 500.0}
    reply = engine.generate([5, 6, 7], **options)
    assert reply.tokens == plain.generate([5, 6, 7], **options).tokens
    assert reply.tokens_per_round > 3

    options |= {"temperature": 0, "repetition_penalty": 0.05}  # Soon it only repeats itself.
    reply = engine.generate([5, 6, 7], **options)
    assert reply.tokens == plain.generate([5, 6, 7], **options).tokens
    assert max(reply.rounds) > 8  # deeper than the block


def test_lookup_trusts_a_copy_as_the_noise_favours_it():
    # 4 was followed by 9 and 8.
    text, length = jnp.array([[4, 9, 1, 4, 8, 2, 0, 0]]), jnp.array([6])

    @jax.jit
    def favourite(sampler):
        found = Lookup(2).candidates(text, None, core.Cache((), length), jnp.array([4]), sampler)
        noise = sampling.gumbel_noise(sampler.seed, length[:, None] + 1, 10)[0, 0, 8:]
        return found.tokens[0, 0, found.scores[0, 0].argmax()], 8 + noise.argmax()

    pairs = np.array(
        [favourite(core.Sampler.create([seed], temperature=1.0)) for seed in range(12)]
    )
    assert pairs[:, 0].tolist() == pairs[:, 1].tolist() and set(pairs[:, 0]) == {8, 9}


def test_noise_is_read_only_when_asked_for(plain, drafter_folder):
    recording = record(plain, [[5, 6, 7]], (2, 0, 3), 0, max_new_tokens=33, temperature=500.0)
    (rounds,) = replay(plain.with_drafter([drafter_folder, "lookup"], nodes=15), recording)
    assert np.mean(rounds) < 1.5


@pytest.mark.parametrize(
    ("drafter", "given", "cause"),
    [
        ([], {}, "1 to 8 drafters, not 0"),
        (["lookup", None], {}, "none alone"),
        (["lookup", "lookup"], {}, "listed twice"),
        ("lookup", {"noise_aware": 1}, "must be True or False"),
        ("lookup", {"prior": "gate"}, "it needs an MFD drafter"),
        ("lookup", {"prior": "best"}, "must be uniform or gate"),
        ("auto", {"mode_switch": 3}, "it needs an MFD drafter"),
        ("auto", {"mode_switch": 0}, "mode_switch must be"),
        ("auto", {"sliding": "full"}, "sliding would have no effect"),
    ],
)
def test_bad_arguments_are_named(plain, drafter, given, cause):
    with pytest.raises(SpecjaxError, match=cause):
        plain.with_drafter(drafter, **given)
