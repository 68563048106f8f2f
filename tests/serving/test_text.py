"""Prompts, stop strings and streaming, on a target that writes a given text."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

import specjax
from specjax.text import TextStream, loading
from tests.support.checkpoints import END, edit_json, edit_tensors, write_target
from tests.support.oracle import knowing

# No byte comes twice, so that each can decide the next. Row 262 has no token in the tokenizer.
SCRIPT = [*"\"é' 你是\r\n🔬".encode(), 262, *b"xyz", END, *b"after"]
TEXT = "\"é' 你是\r\n🔬xyz"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """After token 1, it writes SCRIPT."""

    def edit(tensors):
        embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
        head[:], tensors["model.norm.weight"][:] = 0, 1
        for axis, (token, successor) in enumerate(zip([1, *SCRIPT], SCRIPT, strict=False)):
            embedding[token], head[successor] = 1000 * np.eye(48)[axis], np.eye(48)[axis]

    assert len(set(SCRIPT)) == len(SCRIPT)
    folder = write_target(tmp_path_factory.mktemp("scripted"))
    edit_tensors(folder, edit)
    edit_json(folder / "generation_config.json", eos_token_id=END)
    return specjax.load(folder, None, dtype="float32")


@pytest.mark.parametrize("right", range(16))
def test_streamed_pieces_join_to_the_text_wherever_a_round_ends(scripted, right):
    engine = knowing(scripted, [1, *SCRIPT], right)
    pieces = list(engine.stream([1]))
    assert "".join(pieces) == engine.generate([1]).text == TEXT
    assert len(pieces) > 1
    assert all(pieces)


@pytest.mark.parametrize("right", [0, 1, 2, 4, 10, 11, 15])
@pytest.mark.parametrize(
    ("stop", "count", "text"),
    [
        ("é'", 4, '"'),
        ("\r\n", 13, "\"é' 你是"),
        (["yz", "是"], 11, "\"é' 你"),
        ("yz", 21, TEXT[:-2]),  # The end token follows at once.
        ('"', 1, ""),
        (["z!", "never"], 22, TEXT),
    ],
)
def test_a_stop_string_cuts_text_ids_and_logprobs(scripted, right, stop, count, text):
    engine = knowing(scripted, [1, *SCRIPT], right)
    reply = engine.generate([1], stop=stop, logprobs=True)
    assert (reply.tokens, reply.text, reply.finish_reason) == (SCRIPT[:count], text, "stop")
    assert len(reply.logprobs) == 1 + sum(reply.rounds) == count
    assert all(reply.rounds)
    assert "".join(engine.stream([1], stop=stop)) == text


def test_a_stop_string_may_spell_a_special_token(scripted):
    assert scripted.generate([1], eos_token_id=[], max_new_tokens=24).text == TEXT + "af"
    assert scripted.generate([1], eos_token_id=[], stop="<|end|>").tokens == SCRIPT[:22]


def test_a_reply_cut_within_a_character_shows_that(scripted):
    assert "".join(scripted.stream([1], max_new_tokens=2)) == '"\ufffd'


def test_an_abandoned_stream_leaves_the_engine_and_other_streams_usable(scripted):
    first, second = scripted.stream([1]), scripted.stream([1])
    next(first), next(first)
    start = next(second)
    first.close()
    assert scripted.generate([1]).text == start + "".join(second) == TEXT


fragments = st.sampled_from(
    [b"a", b"b", b"ab", b"\xc3", b"\xa9", b"\xe4\xbd", b"\xa0a", b"a\xc3", b""]
)


@given(
    st.lists(fragments, max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2)
)
def test_the_stream_equals_decoding_everything_after_each_token(vocabulary, stop):
    def decode(ids):
        return b"".join(vocabulary[i] for i in ids).decode(errors="replace")

    stream, pieces, expected = TextStream(decode, stop), [], ""
    for token in range(len(vocabulary)):
        stream.push(token)
        expected = decode(range(token + 1))
        places = [expected.find(text) for text in stop if text in expected]
        assert stream.stopped == bool(places)
        if places:
            expected = expected[: min(places)]
            break
        pieces.append(stream.take())
    assert "".join(pieces) + stream.finish() == stream.text == expected


@given(st.lists(st.sampled_from([[0], [1], [2], [3, 4], [5]]), max_size=8))
def test_the_stream_keeps_the_spaces_of_a_sentencepiece_vocabulary(characters):
    pieces = ["▁a", "b", "▁", "<0xC3>", "<0xA9>", "<s>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    ids, stream = (
        [token for character in characters for token in character],
        TextStream(backend.decode),
    )
    for token in ids:
        stream.push(token)
    assert stream.finish() == backend.decode(ids)


def test_the_kinds_of_prompt(plain):
    expected = [257, *b"user\nhi", END, 257, *b"assistant\n"]
    for prompt in ("hi", [{"role": "user", "content": "hi"}], expected, tuple(expected)):
        assert plain.encode(prompt) == expected
    assert plain.encode(np.array(expected)) == plain.encode(jax.numpy.array(expected)) == expected
    assert plain.encode("hi", chat_template_kwargs={"think": True}) == [*expected, *b"?"]


def test_without_a_template_a_string_is_plain_text(tmp_path):
    edit_json(write_target(tmp_path) / "tokenizer_config.json", chat_template=None)
    engine = specjax.load(tmp_path, None)
    assert engine.encode("hi") == list(b"hi")
    with pytest.raises(specjax.SpecjaxError, match="no chat template"):
        engine.encode([{"role": "user", "content": "hi"}])


def test_without_a_tokenizer_only_ids_work(plain, tmp_path):
    for path in write_target(tmp_path).glob("tokenizer*"):
        path.unlink()
    engine = specjax.load(tmp_path, None, dtype="float32")
    expected = plain.generate([1], max_new_tokens=5).tokens
    assert engine.generate([1], max_new_tokens=5).tokens == expected
    for prompt, options in (("hi", {}), ([1], {"stop": "x"})):
        with pytest.raises(specjax.SpecjaxError, match=r"no tokenizer\.json"):
            engine.generate(prompt, **options)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_the_direct_tokenizer_classes_are_those_of_auto_tokenizer(tmp_path, model_type):
    from transformers import AutoTokenizer

    (write_target(tmp_path) / "config.json").write_text(json.dumps({"model_type": model_type}))
    for declared, chosen in loading.DIRECT_CLASSES.items():
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
        assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == chosen
