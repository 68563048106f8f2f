import functools
import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import Tally, Template
from specjax.text import Tokenizer
from specjax.training.dataset.examples import read_examples
from tests.support.checkpoints import END, SPECIAL, edit_json, write_tokenizer

BOS = "<|pad|>"
TEMPLATES = {
    # As Qwen3's: only the last reply shows its reasoning, and an unknown role is passed over.
    "thinking": (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
        "<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set parts = m.content.split('</think>') %}"
        "{% set inline = parts[0].replace('<think>', '') if parts[1:] else '' %}"
        "{% if loop.last %}<think>\n{{ (m.reasoning_content or inline) | trim }}\n</think>\n\n"
        "{% endif %}{{ parts[-1].lstrip('\n') }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
    ),
    # As Gemma's: a BOS, strict turns and no reasoning.
    "strict": (
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|start|>{{ 'user' if m.role == 'user' else 'model' }}\n{{ m.content | trim }}<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}"
        "{% if false %}{{ tools }}{% endif %}"
    ),
    # As DeepSeek-R1's: the prompt opens the reasoning, which no past reply shows.
    "opening": (
        "{% for m in messages %}{% if m.role == 'user' %}<|mask|>{{ m.content }}{% else %}"
        "<|start|>{{ m.content.split('</think>')[-1] }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|><think>\n{% endif %}"
    ),
    "none": None,
}
OFF = {"enable_thinking": False}
THOUGHT = "<think>\nhm\n</think>\n\n"


def chat(*texts, **last):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [*messages[:-1], messages[-1] | last]


def spelled(ids):
    return b"".join(SPECIAL[i - 256].encode() if i > 255 else bytes([i]) for i in ids).decode()


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    @functools.cache
    def tokenizer(kind):
        write_tokenizer(folder := tmp_path_factory.mktemp(kind))
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[kind], bos_token=BOS)
        return Tokenizer(kind, folder, 264)

    return tokenizer


@pytest.fixture(scope="module")
def read(tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"

    def read(rows, kind="thinking", **changes):
        """Each example's prompt and reply as text, and the tally."""
        path.write_text("\n".join(json.dumps(row) for row in rows))
        options = {"keep_answers": True, "max_prompt_tokens": 300, "max_new_tokens": 99}
        options |= {"template_kwargs": {}, "end_tokens": [END]} | changes
        examples = read_examples([str(path)], tokenizer(kind), tally := Tally(), **options)
        return [(spelled(ids[:at]), spelled(ids[at:])) for ids, at in examples], tally

    return read


@settings(max_examples=40)
@given(
    st.lists(st.text("ab\né\u2028").map("x{}y".format), min_size=2, max_size=5),
    st.sampled_from([("thinking", OFF), ("strict", {})]),
)
def test_prompts_are_those_of_serving_and_replies_end_at_the_end_token(
    read, tokenizer, texts, setup
):
    kind, kwargs = setup
    messages = chat(*texts)
    served = [
        spelled(Template(tokenizer(kind), 300, kwargs).ids_of(messages[:end]))
        for end in range(1, len(texts) + 1, 2)
    ]
    pairs = [(prompt, f"{text}<|end|>") for prompt, text in zip(served, texts[1::2], strict=False)]
    rendered = tokenizer(kind).render(messages, {"add_generation_prompt": False})
    for row in ({"messages": messages}, {"text": rendered}, {"text": BOS + rendered}):
        assert read([row], kind, template_kwargs=kwargs)[0] == pairs
        alone = read([row], kind, template_kwargs=kwargs, keep_answers=False)[0]
        assert alone == [(served[-1], "")]


@pytest.mark.parametrize(
    ("kind", "kwargs", "reply"),
    [
        ("thinking", {}, f"{THOUGHT}yes<|end|>"),
        ("thinking", OFF, "yes<|end|>"),
        ("strict", {}, f"{THOUGHT}yes<|end|>"),
        ("opening", {}, "hm\n</think>\n\nyes<|end|>"),
    ],
)
@pytest.mark.parametrize(
    "messages",
    [
        chat("a", f"{THOUGHT}yes"),
        chat("a", "yes", reasoning_content="hm"),
        chat("a", "yes", thinking="hm"),
    ],
)
def test_reasoning_is_part_of_the_reply_unless_thinking_is_off(
    read, tokenizer, messages, kind, kwargs, reply
):
    examples, tally = read([messages], kind, template_kwargs=kwargs, end_tokens=[])
    assert examples == [(tokenizer(kind).render("a", kwargs), reply)]
    assert tally.cut == bool(kwargs)


def test_an_earlier_turns_reasoning_is_learned_but_is_in_no_later_prompt(read):
    first = "<|start|>user\na<|end|>\n<|start|>assistant\n"
    second = f"{first}yes<|end|>\n<|start|>user\nb<|end|>\n<|start|>assistant\n"
    assert read([chat("a", f"{THOUGHT}yes", "b", "no")])[0] == [
        (first, f"{THOUGHT}yes<|end|>"),
        (second, "<think>\n\n</think>\n\nno<|end|>"),
    ]


def test_a_reply_that_is_cut_has_no_end_token(read):
    rows = [chat("a", "x" * 10**6), chat("b", "<think>\nso"), chat("c", "y" * 11)]
    examples, tally = read(rows, "strict", max_new_tokens=12)
    assert [reply for _, reply in examples] == ["x" * 12, "<think>\nso", "y" * 11 + "<|end|>"]
    assert (tally.kept, tally.cut, tally.dropped) == (3, 2, 0)


def test_tools_reach_the_template_and_a_call_is_a_reply(read):
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    row = {"messages": chat("a", None, tool_calls=[call]), "tools": '[{"name": "f"}]'}
    [(prompt, reply)], _ = read([row], template_kwargs=OFF)
    assert prompt.startswith('<|start|>system\n[{"type": "function", "function": {"name": "f"}}]')
    assert reply == '{"name": "f", "arguments": {"a": 1}}<|end|>'


def test_bad_rows_are_counted_with_their_lines_and_good_ones_kept(read):
    rows = [
        chat("a", "one"),
        chat("", "hello", "b", "two")[1:],
        [*chat("c"), *chat("d", "three")],
        chat(None, "four"),
        {"messages": chat("e", "five"), "tools": [{"name": "f"}]},
        {"messages": chat("f", "six"), "tools": '[{"name": "f"}]'},
        {"instruction": "a", "output": "one"},
        chat("g" * 10**6, "seven"),
        chat("h", ""),
        chat("i", "say <|end|> now"),
        {"prompt": "j"},
        chat("what is <|end|>?", "8"),
    ]
    examples, tally = read(rows, "strict")
    assert [reply for _, reply in examples] == [f"{x}<|end|>" for x in ("one", "five", "six", 8)]
    assert (tally.kept, tally.dropped) == (4, 8)
    for expected in [
        "3 dropped: .*line 2 does not fit .*roles must alternate.*line 3; .*line 4",
        "line 7 repeats an earlier row",
        "line 8 has too long a prompt",
        "line 9 has an empty reply",
        "line 10 has a reply that spells an end token",
        "line 11 has no answer",
    ]:
        assert re.search(expected, "\n".join(tally.lines()))


def test_a_long_chat_keeps_the_turns_that_fit(read):
    examples, tally = read([chat("a", "one", "b" * 300, "two")], "strict")
    assert ([reply for _, reply in examples], tally.kept, tally.cut) == (["one<|end|>"], 1, 1)


def test_a_greeting_is_context_and_not_a_reply(read):
    [(prompt, reply)], _ = read([chat("", "hello", "a", "yes")[1:]], template_kwargs=OFF)
    assert ("hello" in prompt, reply) == (True, "yes<|end|>")


@pytest.mark.parametrize("marks", ["mask", "no end", "shifted", "labels", "none"])
def test_a_tokenised_chat_gives_what_its_messages_give(read, tokenizer, marks):
    messages = chat("a", "11", "b", "222")
    ids = Template(tokenizer("strict"), 300, {"add_generation_prompt": False}).ids_of(messages)
    digits = [int(chr(token) in "12") for token in ids]
    mask = [now | before for now, before in zip(digits, [0, *digits], strict=False)]
    row = {"input_ids": ids} | {
        "mask": {"loss_mask": mask},
        "no end": {"loss_mask": digits},
        "shifted": {"loss_mask": [*mask[1:], 0]},
        "labels": {"labels": [i if m else -100 for i, m in zip(ids, mask, strict=True)]},
        "none": {"labels": ids},
    }[marks]
    for keep in (True,) if marks == "none" else (True, False):
        found, expected = (read([r], "strict", keep_answers=keep)[0] for r in (row, messages))
        assert found == expected


def test_a_model_without_a_template_takes_plain_text(read):
    assert read([{"prompt": "1+1=", "completion": 2}], "none")[0] == [("1+1=", "2<|end|>")]


def test_a_model_without_a_template_gets_one_bos(tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None, bos_token=BOS)
    backend = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, 256)]
    )
    backend.save(path)
    template = Template(Tokenizer("base", tmp_path, 264), 9, {})
    assert template.encode("a") == template.encode(f"{BOS}a") == [256, ord("a")]


def test_a_question_about_a_special_token_is_still_templated(read, tokenizer):
    text = "<|start|> is which token?"
    assert read([text], keep_answers=False)[0] == [(tokenizer("thinking").render(text, {}), "")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a", "has no answer, so leave out --keep-answers"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 0]}, "mask of zeros"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, "under 2 tokens"),
        ({"input_ids": [1, 2, 999], "loss_mask": [0, 1, 1]}, "model's own tokenizer"),
        ({"text": "<s>[INST] a [/INST] b</s>"}, "for another model"),
        ([{"role": "usr", "content": "why"}, *chat("a", "b")[1:]], "leaves out, namely 'usr'"),
        (chat("a", "\ud800"), "not valid Unicode"),
    ],
)
def test_keeping_nothing_is_an_error_with_the_reasons(read, row, cause):
    with pytest.raises(SpecjaxError, match=f"(?s)No row of .*line 1 .*{cause}"):
        read([row])


@pytest.mark.parametrize(
    ("kind", "kwargs", "cause"),
    [
        ("strict", {"tokenize": True}, "cannot set tokenize"),
        ("strict", {"chat_template": "{% if"}, "refused"),
        ("none", OFF, "no chat template"),
    ],
)
def test_wrong_template_arguments_fail_before_any_file_is_opened(tokenizer, kind, kwargs, cause):
    limits = {"max_prompt_tokens": 9, "max_new_tokens": 9, "end_tokens": []}
    with pytest.raises(SpecjaxError, match=cause):
        read_examples(
            ["absent"],
            tokenizer(kind),
            Tally(),
            keep_answers=False,
            template_kwargs=kwargs,
            **limits,
        )


@pytest.mark.parametrize("kwargs", [{}, OFF])
def test_an_answer_after_a_tool_opens_its_own_turn(read, kwargs):
    call = chat("a", "", tool_calls=[{"name": "f"}], thinking="hm")
    row = [*call, {"role": "tool", "content": "1"}, chat("", "yes", thinking="hm")[1]]
    thought = THOUGHT * (not kwargs)
    assert [reply for _, reply in read([row], template_kwargs=kwargs)[0]] == [
        thought + '{"name": "f", "arguments": {}}<|end|>',
        thought + "yes<|end|>",
    ]
