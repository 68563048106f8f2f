"""Grammars and top log-probabilities, against slow decoding from the target's logits."""

import json
import re

import jsonschema
import llguidance
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import specjax
from tests.support.checkpoints import END, write_target
from tests.support.oracle import knowing

PROMPT = [5, 6, 7]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["mammal", "mollusc", "bird"]},
        "legs": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "kind", "legs"],
    "additionalProperties": False,
}
REGEX = r"(yes|no|perhaps), [a-f]{2,9}( and [0-9]{1,3}){1,3}\."


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = write_target(tmp_path_factory.mktemp("small"), num_hidden_layers=1)
    return specjax.load(folder, None, dtype="float32", max_length=256)


@pytest.fixture(scope="module")
def copying(small):
    return small.with_drafter("lookup", nodes=7)


def allowed_after(engine, tokens, regex=REGEX):
    """From a new parser for each text."""
    source = engine.tokenizer.backend_tokenizer.to_str()
    vocabulary = llguidance.LLTokenizer(source, n_vocab=engine.vocab_size, eos_token=END, slices=[])
    parser = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_regex(regex))
    assert parser.consume_tokens(list(tokens))
    return np.frombuffer(parser.compute_logit_bias(), np.uint8) > 0


def test_the_reply_is_the_targets_restricted_at_each_token(small):
    tokens, logprobs = [], []
    while END not in tokens:
        logits = small.logits(PROMPT + tokens)[-1]
        tokens.append(int(np.where(allowed_after(small, tokens), logits, -np.inf).argmax()))
        logprobs.append(log_softmax(logits)[tokens[-1]])
    knower = knowing(small, PROMPT + tokens)
    for engine in (small, knower):
        reply = engine.generate(PROMPT, regex=REGEX, logprobs=True)
        assert (reply.tokens, reply.finish_reason) == (tokens, "stop")
        np.testing.assert_allclose(reply.logprobs, logprobs, atol=1e-4)
    assert re.fullmatch(REGEX, reply.text) and reply.rounds[0] >= 10


@pytest.mark.parametrize("nodes", [7, "auto"])
def test_samples_match_their_schema_and_plain_decoding_in_a_mixed_batch(small, copying, nodes):
    engine = copying if nodes == 7 else small.with_drafter("lookup")
    own = [{"json_schema": SCHEMA}, {"regex": REGEX}, {"max_new_tokens": 9}] * 3
    options = {"temperature": 1.5, "top_k": 30, "frequency_penalty": 0.3, "max_new_tokens": 200}
    found = engine.generate_many([PROMPT] * 9, per_prompt=own, batch_size=4, seed=0, **options)
    for seed, (reply, extra) in enumerate(zip(found, own, strict=True)):
        assert reply.tokens == small.generate(PROMPT, seed=seed, **options | extra).tokens
    for reply in found[::3]:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert all(re.fullmatch(REGEX, reply.text) for reply in found[1::3])
    assert len({reply.text for reply in found}) == 9


def test_forced_tokens_are_drafted_for_free(copying):
    reply = copying.generate(PROMPT, regex="abcdefghijklmnopq")
    assert (reply.text, reply.rounds) == ("abcdefghijklmnopq", [8, 8, 1])


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(b"yesno, ab!"), st.integers(0, 99)), max_size=14))
def test_each_node_of_any_tree_is_masked_by_its_own_path(small, drafts):
    matcher = small.request(PROMPT, {"regex": "y" + REGEX}).grammar.matcher()
    assert matcher.follow(b"y") is None
    tokens = [ord("y"), *(token for token, _ in drafts)]
    parents = [-1, *(choice % (index + 1) for index, (_, choice) in enumerate(drafts))]
    paths = []
    for node in matcher.fit(tokens, parents, 12):
        paths.append([*(paths[node.parent] if paths else []), node.token])
        bits = np.unpackbits(node.allowed.view(np.uint8), count=264, bitorder="little")
        np.testing.assert_array_equal(bits, allowed_after(small, paths[-1], "y" + REGEX))
    assert len(set(map(tuple, paths))) == len(paths) <= 12


def test_a_pydantic_model_is_a_schema(small):
    class Vote(pydantic.BaseModel):
        agrees: bool

    assert Vote.model_validate_json(
        small.generate(PROMPT, json_schema=Vote, logit_bias={125: 99}).text
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": re.compile("a", re.IGNORECASE)}, "as a text"),
        ({"regex": "a\ud800"}, "regex must be"),
        ({"regex": "("}, "regex cannot be enforced"),
        ({"regex": r"(a)\1"}, "regex cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"title": "x" * 2**18}}, "json_schema must be"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"regex": "a", "min_new_tokens": 3}, "no min_new_tokens"),
        ({"regex": "a", "eos_token_id": []}, "needs an end token"),
        ({"regex": "ab", "suppress_tokens": [98]}, "could not follow regex"),
    ],
)
def test_a_grammar_that_cannot_be_followed_is_an_error(small, options, cause):
    with pytest.raises(specjax.SpecjaxError, match=cause):
        small.generate(PROMPT, **options)
    assert small.generate(PROMPT, regex="ab").text == "ab"


def test_top_logprobs_are_exact_inside_accepted_runs_and_in_the_prompt(small):
    prompt, options = list(range(100)), {"max_new_tokens": 20, "temperature": 1.0, "seed": 0}
    tokens = small.generate(prompt, **options).tokens
    text = prompt + tokens
    wanted = log_softmax(small.logits(text)[:-1], axis=-1)
    reply = knowing(small, text).generate(prompt, top_logprobs=3, prompt_logprobs=True, **options)
    batched = small.generate_many([prompt] * 2, top_logprobs=3, prompt_logprobs=True, **options)[0]
    assert reply.rounds == [16, 3]
    for each in (reply, batched):
        tops = each.prompt_top_logprobs + each.top_logprobs
        assert each.tokens == tokens
        assert [list(top) for top in tops] == np.argsort(-wanted)[:, :3].tolist()
        np.testing.assert_allclose(
            [[*t.values()] for t in tops], -np.sort(-wanted)[:, :3], atol=1e-4
        )
        own = wanted[np.arange(len(wanted)), text[1:]]
        np.testing.assert_allclose(each.prompt_logprobs + each.logprobs, own, atol=1e-4)
