"""`Engine.draft` reports the round that `generate` runs."""

import json
import math
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from scipy.special import softmax

from specjax import SpecjaxError, cli, core
from specjax.drafters import DFlash
from specjax.text import Tokenizer
from tests.support.core import padded, prefilled
from tests.support.oracle import knowing

PROMPT = list(b"abc abd abc ab")
OPTIONS = {"max_new_tokens": 14, "temperature": 0.8, "seed": 3, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def answer(plain):
    return plain.generate(PROMPT, **OPTIONS).tokens


@pytest.fixture(scope="module")
def oracle(plain, answer):
    return knowing(plain, PROMPT + answer, right=3)


def path_to(draft, index):
    node = draft.nodes[index]
    return [*(path_to(draft, node.parent) if index else []), node.token]


def statuses(draft):
    return [node.status for node in draft.nodes if node.status != "rejected"]


def test_the_rounds_join_to_the_reply(oracle, answer):
    drafts = [oracle.draft(PROMPT, round=number, **OPTIONS) for number in range(4)]
    assert [draft.tokens for draft in drafts] == [answer[i : i + 4] for i in (1, 5, 9, 13)]
    assert [draft.nodes[0].token for draft in drafts] == answer[:13:4]
    assert statuses(drafts[1]) == ["anchor", "accepted", "accepted", "accepted", "target"]
    assert path_to(drafts[1], -1) == answer[4:9]
    assert (drafts[0].context, drafts[2].round, drafts[2].seed) == ("abc abd abc ab", 2, 3)
    assert {node.draft_probability for node in drafts[1].nodes} == {None}


def test_the_targets_probabilities_are_those_of_plain_passes(plain, oracle, answer):
    draft = oracle.draft(PROMPT, round=1, **OPTIONS)
    assert len(draft.nodes) == 32
    for index, node in enumerate(draft.nodes[1:], 1):
        logits = plain.logits(PROMPT + answer[:4] + path_to(draft, index)[:-1])[-1]
        assert node.target_probability == pytest.approx(softmax(logits)[node.token], rel=1e-3)


def test_a_draft_that_ends_the_reply_is_shown_once(oracle, answer):
    assert answer[2] not in answer[:2]
    draft = oracle.draft(PROMPT, eos_token_id=answer[2], **OPTIONS)
    assert (draft.tokens, statuses(draft)) == (answer[1:3], ["anchor", "accepted", "accepted"])


def test_a_stop_string_cuts_the_round_and_leaves_no_later_one(plain, oracle, answer):
    letter = next(chr(answer[i]) for i in (2, 3, 5, 6, 7, 9, 10, 11) if answer[i] < 128)
    expected = plain.generate(PROMPT, stop=letter, **OPTIONS).tokens
    number, kept = divmod(len(expected) - 1, 4)
    assert (
        kept
        and oracle.draft(PROMPT, round=number, stop=letter, **OPTIONS).tokens == expected[-kept:]
    )
    with pytest.raises(SpecjaxError, match=f"Choose a round up to {number}"):
        oracle.draft(PROMPT, round=number + 1, stop=letter, **OPTIONS)


def test_the_drafters_probabilities_are_its_own(plain, drafter_folder):
    engine = plain.with_drafter(drafter_folder, nodes=7)
    anchor, *nodes = engine.draft(PROMPT).nodes
    models, request = (
        (engine.target, engine.drafter),
        (core.Sampler.create(), core.Stop.create(264, 5)),
    )
    state = prefilled(*models, *request, *padded([PROMPT]), 128)
    arguments = state.draft, engine.target, state.cache.length, state.anchor
    chances = softmax(np.asarray(jax.jit(DFlash.draft_logits)(engine.drafter, *arguments))[0], -1)
    depths = [0]
    for node in nodes[:7]:
        depths.append(depths[node.parent] + 1)
        assert node.draft_probability == pytest.approx(chances[depths[-1] - 1, node.token], 1e-3)
    assert anchor.token == state.anchor[0]


def test_scores_are_those_that_chose_the_tree_even_under_noise(plain):
    engine = plain.with_drafter("lookup", nodes=12, noise_aware=True)
    prompt = [token for first in range(0, 264, 2) for token in (first, first + 1)]
    prompt += [token for first in range(264) for token in (first, first * 7 % 264)]
    nodes = [n for n in engine.draft(prompt, **OPTIONS).nodes if n.status != "target"]
    scores = [0.0]
    for node in nodes[1:]:
        scores.append(scores[node.parent] + math.log(node.draft_probability))
    assert len(scores) == 13 and [node.parent for node in nodes].count(0) > 1
    assert max(node.parent for node in nodes) > 2 and np.all(np.diff(scores) <= 1e-5)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"round": -1}, "round must be a whole number"),
        ({"round": True}, "round must be a whole number"),
        ({"round": 10**9}, "Raise max_new_tokens"),
        ({"max_new_tokens": 1}, "there is no round 0"),
        ({"rounds": 2}, "Unknown option rounds"),
    ],
)
def test_mistakes_are_refused_before_anything_compiles(plain, compilations, arguments, words):
    with pytest.raises(SpecjaxError, match=words):
        plain.draft("hi", **arguments)
    assert not compilations


def test_a_reply_of_one_token_has_no_round(plain, answer):
    with pytest.raises(SpecjaxError, match=r"ends after 0 rounds\. Try another prompt"):
        plain.draft(PROMPT, eos_token_id=answer[0], **OPTIONS)


def test_a_token_shows_its_bytes_or_its_special_name(tiny_folder):
    tokenizer = Tokenizer("tiny", tiny_folder, 264)
    expected = [*map(chr, range(128)), *(f"\\x{byte:02x}" for byte in range(128, 256))]
    assert [tokenizer.piece(token) for token in range(256)] == expected
    assert [tokenizer.piece(token) for token in (258, 263)] == ["<|end|>", ""]


def test_a_sentencepiece_token_keeps_its_space(tmp_path):
    import tokenizers

    vocabulary = {"▁": 0, "a": 1, "▁a": 2, "<0xE4>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.ByteFallback(), tokenizers.decoders.Metaspace()]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer("pieces", tmp_path, 4, "TokenizersBackend")
    assert [tokenizer.spell([2]), tokenizer.piece(2), tokenizer.piece(3)] == ["a", " a", "\\xe4"]


def test_the_command_draws_prints_json_and_writes_svg(plain, tiny_folder, tmp_path, capsys):
    command = ["draft", "hi", "--target", str(tiny_folder), "--dtype", "float32", "--seed", "0"]
    command += ["--drafter", "none", "--round", "2"]
    expected, file = plain.draft("hi", round=2, seed=0), tmp_path / "tree.svg"
    assert expected.tokens == plain.generate("hi", max_new_tokens=4).tokens[3:]
    assert cli.main([*command, "--svg", str(file)]) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert file.read_text("utf-8") == expected.svg() and ElementTree.parse(file)
    assert cli.main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["nodes"] == [n._asdict() for n in expected.nodes]
    for wrong in ("notes.txt", "absent/tree.svg"):
        assert cli.main([*command, "--svg", str(tmp_path / wrong)]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["tree.svg"]
