"""Every option is exact inside an accepted run. The fault numbers name what others got wrong."""

import numpy as np
import pytest

import specjax
from tests.support import slow
from tests.support.checkpoints import END, edit_json, write_drafter, write_target
from tests.support.oracle import knowing

PROMPT = list(b"The quick brown cat")
SAMPLING = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"temperature": 2.0, "min_p": 0.05, "repetition_penalty": 1.3, "presence_penalty": 0.5},
]


@pytest.fixture(scope="module")
def answer(plain):
    """Forty tokens, of which the first twelve all differ."""
    tokens = plain.generate(PROMPT, max_new_tokens=40).tokens
    assert len(set(tokens[:12])) == 12
    return tokens


@pytest.mark.parametrize("options", SAMPLING)
@pytest.mark.parametrize("right", [0, 3, 7, 15])
def test_one_seed_gives_one_text_and_rounds_count_the_bonus_token(plain, options, right):
    options = {"max_new_tokens": 49, "seed": 5, **options}
    expected = plain.generate(PROMPT, **options)
    reply = knowing(plain, PROMPT + expected.tokens, right).generate(PROMPT, **options)
    assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
    assert reply.rounds == [right + 1] * (48 // (right + 1))
    assert reply.tokens_per_round == right + 1


def test_seeds_differ_and_a_drawn_seed_is_reported(plain):
    options = {"max_new_tokens": 8, "temperature": 1.0}
    replies = [
        plain.generate(PROMPT, seed=s, **options) for s in (0, 1, 2**32, 2**64 - 1, None, None)
    ]
    assert len({tuple(reply.tokens) for reply in replies}) == 6
    assert plain.generate(PROMPT, seed=replies[-1].seed, **options).tokens == replies[-1].tokens


@pytest.mark.parametrize("position", range(11))
def test_an_end_token_inside_a_run_ends_it(plain, answer, position):
    engine = knowing(plain, PROMPT + answer, right=7)
    for ends in (answer[position], [answer[11], answer[position]]):
        stream = engine.stream(PROMPT, eos_token_id=ends)
        assert "".join(stream) == plain.generate(PROMPT, eos_token_id=ends).text
        for reply in (engine.generate(PROMPT, eos_token_id=ends), stream.reply):
            assert (reply.tokens, reply.finish_reason) == (answer[: position + 1], "stop")
            assert sum(reply.rounds) == position


@pytest.mark.parametrize("limit", [1, 2, 15, 16, 17, 18])
def test_the_limit_is_exact(plain, answer, limit):
    reply = knowing(plain, PROMPT + answer).generate(PROMPT, max_new_tokens=limit)
    assert (reply.tokens, reply.finish_reason) == (answer[:limit], "length")
    assert 1 + sum(reply.rounds) == limit


@pytest.mark.parametrize(
    ("end", "count", "why"), [(3, 3, "stop"), (5, 5, "stop"), (6, 5, "length")]
)
def test_an_end_token_and_the_limit_in_one_round(plain, answer, end, count, why):
    engine = knowing(plain, PROMPT + answer)
    reply = engine.generate(PROMPT, max_new_tokens=5, eos_token_id=answer[end - 1])
    assert (reply.tokens, reply.finish_reason) == (answer[:count], why)


def test_no_token_id_is_special_to_the_loop(plain, tmp_path):
    prompt = [0, 0, 12, 0, 9, 12, 0]
    options = {"max_new_tokens": 30, "presence_penalty": -1.0, "repetition_penalty": 0.2}
    expected = plain.generate(prompt, **options).tokens
    assert 0 in expected
    masked = write_drafter(
        tmp_path, dflash_config={"mask_token_id": 0, "target_layer_ids": [2, 0, 3]}
    )
    for engine in (plain.with_drafter(masked), plain.with_drafter("lookup")):
        assert engine.generate(prompt, **options).tokens == expected
        ended = engine.generate(prompt, eos_token_id=0, **options)
        assert ended.tokens == expected[: expected.index(0) + 1]


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.4},
        {"frequency_penalty": 0.3, "repetition_penalty": 1.2, "logit_bias": {7: 9.0, 8: 8.5}},
        {"presence_penalty": -1.0, "repetition_penalty": 1.1},
    ],
)
def test_a_node_is_penalised_for_its_own_ancestors_only(plain, penalties):
    prompt, tokens = list(range(0, 260, 3)), []
    for _ in range(49):
        scores = slow.penalised(plain.logits(prompt + tokens)[-1], prompt, tokens, **penalties)
        tokens.append(int(scores.argmax()))
    assert tokens != plain.generate(prompt, max_new_tokens=49).tokens
    reply = knowing(plain, prompt + tokens).generate(prompt, max_new_tokens=49, **penalties)
    assert (reply.tokens, reply.rounds) == (tokens, [16, 16, 16])


@pytest.mark.parametrize("least", [1, 5, 6, 10])
def test_the_minimum_counts_tokens_and_not_rounds(plain, answer, least):
    ends, tokens = [answer[0], answer[5]], []
    while len(tokens) < 40 and not set(tokens) & set(ends):
        scores = plain.logits(PROMPT + tokens)[-1]
        scores[ends] -= np.inf if len(tokens) < least else 0
        tokens.append(int(scores.argmax()))
    options = {"max_new_tokens": 40, "min_new_tokens": least, "eos_token_id": ends}
    reply = knowing(plain, PROMPT + tokens).generate(PROMPT, **options)
    assert reply.tokens == tokens
    assert len(tokens) > least
    assert reply.rounds[0] == min(len(tokens) - 1, 16)


@pytest.mark.parametrize("options", SAMPLING)
def test_logprobs_are_the_targets_before_any_processing(plain, options):
    options = {"max_new_tokens": 32, "seed": 1, **options}
    tokens = plain.generate(PROMPT, **options).tokens
    engine = knowing(plain, PROMPT + tokens, right=4)
    rows = slow.log_softmax(plain.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1], axis=-1)
    logprobs = engine.generate(PROMPT, logprobs=True, **options).logprobs
    np.testing.assert_allclose(logprobs, rows[np.arange(32), tokens], atol=1e-4)
    assert engine.generate(PROMPT, **options).logprobs is None


def test_defaults_come_from_the_checkpoint_and_options_override_them(plain, answer, tmp_path):
    settings = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.2, "max_new_tokens": 9}
    folder = write_target(tmp_path)
    edit_json(folder / "generation_config.json", do_sample=True, **settings)
    engine = specjax.load(folder, None, dtype="float32")
    sampled = plain.generate(PROMPT, seed=3, **settings).tokens
    assert engine.generate(PROMPT, seed=3).tokens == sampled != answer[:9]
    assert engine.generate(PROMPT, temperature=0, repetition_penalty=1).tokens == answer[:9]

    edit_json(folder / "generation_config.json", do_sample=False, eos_token_id=[END, answer[2]])
    engine = specjax.load(folder, None, dtype="float32")
    assert engine.generate(PROMPT, repetition_penalty=1).tokens == answer[:3]
    assert engine.generate(PROMPT, repetition_penalty=1, eos_token_id=[]).tokens == answer[:9]
    assert engine.generate(PROMPT, seed=3, temperature=0.6, eos_token_id=[]).tokens == sampled

    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=answer[4])
    assert specjax.load(folder, None, dtype="float32").generate(PROMPT).tokens == answer[:5]


def test_settings_without_effect_are_never_silent(plain, tiny_folder, caplog):
    specjax.load(tiny_folder, None, nodes=5)
    plain.encode("hi", top_p=0.5)
    assert "nodes" in caplog.text and "top_p" in caplog.text
