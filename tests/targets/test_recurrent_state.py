"""A recurrent state cannot be trimmed, so it must hold exactly the accepted tokens.

One stack holds the layers of both hybrid families, and every test runs a batch of the same shape,
so that few programs compile.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend, DeltaState, default_implementation
from specjax import core
from specjax.checkpoints.weights import Weights
from specjax.drafters import Plain
from specjax.serving import programs
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.state import BatchState
from specjax.settings import Settings
from specjax.targets import Decoder, read_target_config
from tests.support.core import generate, new_tokens, padded, rounds_of
from tests.support.hybrids import LING, QWEN3_5
from tests.support.oracle import oracle
from tests.support.thorough import THOROUGH

CAPACITY = 2048
PROMPTS = [[7], [9, 200], list(range(37))]
# Greedy text from random weights soon repeats itself.
SAMPLER = core.Sampler.create(range(3), temperature=1.0, logprobs=True)
prefill = jax.jit(core.prefill, static_argnames="chunk")


class LongMemory(Weights):
    """Random weights, under which some heads take thousands of tokens to forget."""

    def __init__(self):
        super().__init__(Backend("float32", default_implementation()))
        self.random = np.random.default_rng(0)

    def read(self, name, shape):
        if name.endswith("dt_bias"):
            return np.linspace(-10, 1, shape[0], dtype=np.float32)
        noise = self.random.standard_normal(shape, np.float32)
        return 0.1 * noise + ("norm" in name) if len(shape) == 1 else noise * shape[-1] ** -0.5


@pytest.fixture(scope="module")
def target():
    qwen, ling = (
        read_target_config(Settings({**sizes, "model_type": family}, family))
        for sizes, family in ((QWEN3_5, "qwen3_5"), (LING, "bailing_hybrid"))
    )
    return Decoder(LongMemory(), dataclasses.replace(qwen, layers=qwen.layers + ling.layers))


def stop_after(limits, ends=()):
    stop = core.Stop.create(264, 1, eos_token_id=ends, batch=3)
    return stop._replace(max_new_tokens=jnp.asarray(np.broadcast_to(limits, 3), jnp.int32))


def prefilled(target, prompts, stop):
    state = core.start(target, Plain(), *padded(prompts), CAPACITY)
    return prefill(target, Plain(), SAMPLER, stop, state, chunk=16)


def run(target, drafter, stop, state, rounds=CAPACITY):
    return generate(target, drafter, SAMPLER, stop, state, np.int32(rounds))


def stepwise(target, limits):
    stop = stop_after(limits)
    return run(target, Plain(), stop, prefilled(target, PROMPTS, stop))


def texts_of(state):
    tokens, lengths = np.asarray(state.tokens), np.asarray(state.cache.length)
    return [row[: length + 1].tolist() for row, length in zip(tokens, lengths, strict=True)]


def recurrent(state):
    entries = [entry for entry in state.cache.layers if isinstance(entry, DeltaState)]
    assert len(entries) == 2
    return jax.device_get(jax.tree.leaves(entries))


def assert_close(arrays, expected):
    for found, wanted in zip(*jax.device_get((arrays, expected)), strict=True):
        assert np.abs(found - wanted).max(initial=0) <= 2e-5 * np.abs(wanted).max(initial=0)


def assert_same_cache(state, expected):
    assert texts_of(state) == texts_of(expected)
    assert_close(jax.tree.leaves(state.cache), jax.tree.leaves(expected.cache))


def test_rejected_tokens_leave_no_trace_after_any_round(target):
    stop = stop_after(100)
    first = state = prefilled(target, PROMPTS, stop)
    after = {}
    for steps in range(1, 49):
        state = run(target, Plain(), stop, state, rounds=1)
        after[steps] = recurrent(state)
    texts = texts_of(state)
    for least in range(16):
        right, state = (least + np.array([0, 5, 11])) % 16, first
        for rounds in (1, 2, 3):
            state = run(target, oracle(texts, right), stop, state, rounds=1)
            found = recurrent(state)
            for row, steps in enumerate(rounds * (right + 1)):
                assert new_tokens(state, row) == texts[row][len(PROMPTS[row]) :][: steps + 1]
                assert_close([x[row] for x in found], [x[row] for x in after[steps]])


@THOROUGH
def test_plain_and_drafted_rounds_alternate_on_states_that_defer(target):
    """As a GPU's do. Rows end in different rounds, and then commit nothing."""
    limits = [2, 9, 14]
    stop, expected = stop_after(limits), stepwise(target, limits)

    def with_entries(state, change):
        pairs = zip(state.cache.layers, target.config.layers, strict=True)
        layers = (change(x, block.attention) if type(x) is DeltaState else x for x, block in pairs)
        return state._replace(cache=state.cache._replace(layers=tuple(layers)))

    state = with_entries(
        prefilled(target, PROMPTS, stop),
        lambda entry, rule: entry._replace(deferred=rule.empty_state(3, "pallas").deferred),
    )
    state = run(target, Plain(), stop, state, rounds=3)
    state = run(target, oracle(texts_of(expected), [2] * 3), stop, state, rounds=1)
    state = run(target, Plain(), stop, state)
    assert_same_cache(with_entries(state, lambda entry, _: entry.settled()), expected)


@THOROUGH
def test_two_thousand_tokens_do_not_drift(target):
    """One row's drafts are always wrong, one's partly right, and one's always right."""
    stop, expected = stop_after(2001), stepwise(target, 2001)
    drafter = oracle(texts_of(expected), [0, 4, 15])
    state = run(target, drafter, stop, prefilled(target, PROMPTS, stop))
    assert [rounds_of(state, row) for row in range(3)] == [[1] * 2000, [5] * 400, [16] * 125]
    assert_same_cache(state, expected)
    np.testing.assert_allclose(state.logprobs, expected.logprobs, atol=1e-4)


def test_a_second_turn_continues_from_an_end_inside_a_round(target):
    texts = texts_of(stepwise(target, 20))
    stop = stop_after(20, [text[len(p) + 3] for text, p in zip(texts, PROMPTS, strict=True)])
    state = run(target, oracle(texts, [7] * 3), stop, prefilled(target, PROMPTS, stop))
    assert [rounds_of(state, row) for row in range(3)] == [[3]] * 3
    assert [len(new_tokens(state, row)) for row in range(3)] == [4] * 3

    transcripts, stop = [text + list(b"and?") for text in texts_of(state)], stop_after(10)
    fresh = prefilled(target, transcripts, stop)
    continued = core.start(target, Plain(), *padded(transcripts), CAPACITY)
    continued = continued._replace(cache=state.cache)
    assert_same_cache(prefill(target, Plain(), SAMPLER, stop, continued, chunk=16), fresh)


def test_a_cache_that_grows_keeps_its_states(target):
    expected = stepwise(target, 20)
    small = jax.eval_shape(lambda: core.start(target, Plain(), *padded(PROMPTS), 64))
    state = jax.tree.map(lambda x, y: np.asarray(x)[*map(slice, y.shape)], expected, small)
    own = programs.Programs(target, Plain(), CAPACITY, fixed=False)
    grown = own.grow(Seconds(float), BatchState(None, None, state), CAPACITY).state
    assert_same_cache(grown, expected)


def test_the_configuration_knows_the_size_of_the_cache(target):
    cache = jax.eval_shape(lambda: target.init_cache(1, 100))
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.layers))
    assert target.config.cache_bytes(100, "float32") == size
