"""The functional core, with a drafter that knows the answer."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import core
from specjax.drafters import Plain
from specjax.serving import programs
from tests.support.core import generate, new_tokens, padded, prefilled, rounds_of, step
from tests.support.oracle import oracle

PROMPT = list(b"The quick brown fox")
GREEDY = core.Sampler.create()


def cached_rows(state, row=0):
    return np.stack([np.asarray(a)[row] for a in jax.tree.leaves(state.cache.layers)])


@pytest.fixture(scope="module")
def text(plain):
    return PROMPT + plain.generate(PROMPT, max_new_tokens=60).tokens


def run(plain, text, right, limit, ends=()):
    drafter, stop = oracle([text], [right]), core.Stop.create(264, limit, eos_token_id=ends)
    state = prefilled(plain.target, drafter, GREEDY, stop, *padded([PROMPT]), capacity=64)
    return generate(plain.target, drafter, GREEDY, stop, state)


def fresh_cache(plain, tokens):
    prompts = jnp.array([tokens + [0] * (64 - len(tokens))]), jnp.array([len(tokens)])
    stop = core.Stop.create(264, 1)
    return cached_rows(prefilled(plain.target, Plain(), GREEDY, stop, *prompts, capacity=64))


@settings(max_examples=20)
@given(st.integers(0, 15), st.integers(1, 45))
def test_the_cache_equals_a_fresh_prefill_of_the_text(plain, text, right, limit):
    state = run(plain, text, right, limit)
    assert PROMPT + new_tokens(state) == text[: len(PROMPT) + limit]
    expected = fresh_cache(plain, text[: len(PROMPT) + limit - 1])
    np.testing.assert_allclose(cached_rows(state), expected, atol=1e-4)


def test_nothing_past_an_end_token_is_kept_and_a_second_turn_continues(plain, text):
    """Fault 2."""
    end = len(PROMPT) + 3
    state = run(plain, text, 7, 40, ends=[text[end]])
    assert new_tokens(state) == text[len(PROMPT) : end + 1]
    assert rounds_of(state) == [3]
    np.testing.assert_allclose(cached_rows(state), fresh_cache(plain, text[:end]), atol=1e-4)

    transcript, stop = text[: end + 1] + list(b"and?"), core.Stop.create(264, 10)
    state = state._replace(
        tokens=state.tokens.at[0, : len(transcript)].set(transcript),
        prompt_length=jnp.array([len(transcript)]),
        done=jnp.array([False]),
    )
    state = jax.jit(core.prefill)(plain.target, Plain(), GREEDY, stop, state)
    state = generate(plain.target, Plain(), GREEDY, stop, state)
    assert new_tokens(state) == plain.generate(transcript, max_new_tokens=10).tokens


def test_a_full_cache_stops_the_loop_without_ending_the_row(plain, text):
    state = run(plain, text, 15, 1000)
    assert PROMPT + new_tokens(state) == text[:64]
    assert not state.done[0]


def test_each_row_of_a_batch_equals_its_solo_run_and_finished_rows_stay_frozen(plain):
    prompts = [[7], list(range(17)), list(range(200)), [9, 9]]
    limits, right = [20, 20, 33, 2], [0, 3, 15, 15]
    solo = [
        plain.generate(prompt, max_new_tokens=limit, temperature=0.8, seed=seed).tokens
        for seed, (prompt, limit) in enumerate(zip(prompts, limits, strict=True))
    ]
    drafter = oracle([p + s for p, s in zip(prompts, solo, strict=True)], right)
    sampler = core.Sampler.create(range(4), temperature=0.8)
    stop = core.Stop.create(264, 1, batch=4)._replace(max_new_tokens=jnp.array(limits))
    state = prefilled(plain.target, drafter, sampler, stop, *padded(prompts), capacity=256)
    state = first = step(plain.target, drafter, sampler, stop, state)
    while state.active.any():
        state = step(plain.target, drafter, sampler, stop, state)
    assert [new_tokens(state, row) for row in range(4)] == solo
    assert [rounds_of(state, row) for row in range(4)] == [[1] * 19, [4] * 4 + [3], [16, 16], [1]]
    for before, after in zip(jax.tree.leaves(first), jax.tree.leaves(state), strict=True):
        np.testing.assert_array_equal(before[3], after[3])


def test_a_prompt_wider_than_the_capacity_is_refused(plain):
    with pytest.raises(specjax.SpecjaxError, match="capacity of 8"):
        core.start(plain.target, Plain(), *padded([PROMPT]), 8)


def test_the_programs_update_the_cache_in_place(tiny_folder):
    engine = specjax.load(tiny_folder, "lookup", dtype="bfloat16", nodes=3)
    models, stop = (
        programs.FlatModules.of((engine.target, engine.drafter)),
        core.Stop.create(264, 9),
    )
    prompts = jnp.zeros((1, 4096), jnp.int32), jnp.array([3])
    state = jax.eval_shape(programs.prefill_program, models, GREEDY, stop, *prompts)
    compiled = programs.decode_program.lower(models, GREEDY, stop, state, jnp.int32(1)).compile()
    one_array = 2 * 4096 * 16 * 2
    assert compiled.memory_analysis().alias_size_in_bytes >= 8 * one_array
    assert compiled.memory_analysis().temp_size_in_bytes < one_array
    text = programs.prefill_program.lower(models, GREEDY, stop, *prompts).compile().as_text()
    loops = text.partition("\nENTRY")[0]
    assert "bf16[1,2,4096,16]" in loops
    assert not re.search(r"bf16\[1,2,4096,16\]\S* copy\(", loops)
