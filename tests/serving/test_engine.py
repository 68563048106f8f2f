"""Lengths, buckets, and the drafters behind the public interface."""

import jax
import numpy as np
import pytest

import specjax
from specjax.serving import programs
from tests.support.checkpoints import write_target
from tests.support.oracle import knowing
from tests.support.thorough import THOROUGH

PROMPT = list(b"one two three, one two three, one two")
# A random target repeats itself only when it is rewarded for it.
REPEATING = {"max_new_tokens": 40, "repetition_penalty": 0.3}


@pytest.fixture
def drafter(request, drafter_folder):
    return drafter_folder if request.param == "dflash" else request.param


@pytest.mark.parametrize("drafter", ["lookup", "dflash"], indirect=True)
@pytest.mark.parametrize(
    ("nodes", "width"), [("auto", None), (1, None), (2, 1), (63, 4), (65, None)]
)
@pytest.mark.cases(2)
def test_every_budget_runs_and_gives_plain_text(plain, drafter, nodes, width):
    engine = plain.with_drafter(drafter, nodes=nodes, width=width)
    assert engine.target is plain.target
    for options in ({}, {"temperature": 0.5, "seed": 2}):
        reply = engine.generate(PROMPT, **REPEATING, **options)
        assert reply.tokens == plain.generate(PROMPT, **REPEATING, **options).tokens
        assert max(reply.rounds) <= engine.nodes + 1
    if drafter == "lookup":
        assert max(engine.generate(PROMPT, **REPEATING).rounds) > 1


def test_after_one_request_nothing_compiles(tmp_path, compilations):
    engine = specjax.load(write_target(tmp_path, num_hidden_layers=2))
    assert not compilations
    assert engine.generate("warm", max_new_tokens=3).compile_seconds > 0
    assert sum("feed" in x["fun_name"] or "budget" in x["fun_name"] for x in compilations) == 3
    compilations.clear()
    for length in (1, 5, 60, 64, 65, 300):
        prompt = np.arange(length) % 256
        engine.generate(prompt, max_new_tokens=length, seed=length, temperature=length / 50)
        engine.generate(prompt.tolist(), max_new_tokens=4, temperature=1, top_k=length, top_p=0.5)
    options = {"min_p": 0.1, "min_new_tokens": 2, "eos_token_id": [1, 2, 3], "logprobs": True}
    reply = engine.generate("hi", repetition_penalty=2, presence_penalty=1, stop="x", **options)
    assert reply.compile_seconds == 0
    assert list(engine.stream("hi", max_new_tokens=9))
    assert not compilations


def test_drafts_need_no_room_within_max_length(plain, tiny_folder, drafter_folder):
    """The drafter's own limit is 32 positions."""
    prompt = list(range(50))
    expected = plain.generate(prompt, max_new_tokens=14).tokens
    small = specjax.load(tiny_folder, drafter_folder, dtype="float32", nodes=32, max_length=64)
    for engine in (small, knowing(small, prompt + expected)):
        assert engine.generate(prompt, max_new_tokens=14).tokens == expected
    reply = small.generate(prompt)
    assert (reply.tokens, reply.finish_reason) == (expected, "length")
    with pytest.raises(specjax.SpecjaxError, match=r"50 tokens and 15 new ones.* 64"):
        small.generate(prompt, max_new_tokens=15)


def test_a_cache_that_grows_loses_nothing(plain, tiny_folder, drafter_folder):
    prompt, options = list(range(250)) * 2, {"max_new_tokens": 600, "temperature": 0.3, "seed": 0}
    roomy = specjax.load(tiny_folder, drafter_folder, dtype="float32", nodes=5, max_length=2048)
    expected = roomy.generate(prompt, logprobs=True, **options)
    growing = plain.with_drafter(drafter_folder, nodes=5)
    reply = growing.generate(prompt, logprobs=True, **options)
    assert growing.scheduler.programs.compiled(programs.decode_program) == [
        ((1, 1024),),
        ((1, 2048),),
    ]
    assert (reply.tokens, reply.rounds) == (expected.tokens, expected.rounds)
    np.testing.assert_allclose(reply.logprobs, expected.logprobs, atol=1e-4)


def test_a_short_request_reuses_a_larger_bucket(plain):
    engine = plain.with_drafter(None)
    engine.generate([1] * 1500, max_new_tokens=2)
    assert engine.generate([1], max_new_tokens=2).compile_seconds == 0


def test_many_prompts_equal_single_ones_with_counted_seeds(plain):
    prompts, options = ["a", [5, 6], "a"], {"max_new_tokens": 9, "temperature": 1.0}
    replies = plain.generate_many(prompts, seed=7, **options)
    expected = [plain.generate(p, seed=7 + i, **options) for i, p in enumerate(prompts)]
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert plain.generate_many([]) == []


def test_logits_have_a_row_for_each_token(plain):
    logits = plain.logits(list(range(130)))
    assert (logits.shape, logits.dtype) == ((130, 264), np.float32)
    np.testing.assert_allclose(logits[:3], plain.logits([0, 1, 2]), atol=1e-5)


@pytest.mark.parametrize("kernels", ["xla", "interpret", "portable"])
def test_every_implementation_gives_the_same_rounds(plain, tiny_folder, monkeypatch, kernels):
    options = {"max_new_tokens": 25, "temperature": 0.8, "top_p": 0.9, "seed": 4}
    expected = plain.generate(PROMPT, **options).tokens
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    engine = specjax.load(tiny_folder, None, dtype="float32", max_length=128)
    assert engine.kernels == kernels
    reply = knowing(engine, PROMPT + expected, right=5).generate(PROMPT, **options)
    assert (reply.tokens, reply.rounds) == (expected, [6] * 4)


def test_the_cpu_kernels_give_plain_logits_to_the_bit_in_bfloat16(tiny_folder):
    engine = specjax.load(tiny_folder, None)
    assert engine.dtype == "bfloat16"
    options = {"max_new_tokens": 256, "temperature": 1.0, "seed": 0, "logprobs": True}
    expected = engine.generate(PROMPT, **options)
    for right in (2, 15):
        reply = knowing(engine, PROMPT + expected.tokens, right).generate(PROMPT, **options)
        assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)


@THOROUGH
def test_xla_in_bfloat16_leaves_plain_text_only_at_near_ties(tiny_folder, monkeypatch):
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    engine = specjax.load(tiny_folder, None, max_length=256)
    expected = engine.generate(PROMPT, max_new_tokens=100).tokens
    tokens = knowing(engine, PROMPT + expected).generate(PROMPT, max_new_tokens=100).tokens
    logits = engine.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1]
    assert (logits.max(axis=1) - logits[np.arange(100), tokens]).max() < 0.1


def test_float32_asks_for_full_precision_and_changes_no_setting(tiny_folder, monkeypatch):
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    before = dict(jax.config.values)
    target = specjax.load(tiny_folder, None, dtype="float32").target
    tree = specjax.core.Tree.chain(jax.numpy.zeros((1, 3), "int32"))
    verify = jax.jit(lambda t: t.logits(t(tree, t.init_cache(1, 8))[0].hidden))
    products = [
        line for line in verify.lower(target).as_text().splitlines() if "dot_general" in line
    ]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
    assert before.items() <= jax.config.values.items()
