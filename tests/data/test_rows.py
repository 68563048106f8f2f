import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import BadRow, read_prompts
from specjax.data.rows import KNOWN_KEYS, row_of

ASKED = [{"role": "user", "content": "hi"}]
SYSTEM = {"role": "system", "content": "S"}
EARLIER = [*ASKED, {"role": "assistant", "content": "no"}, *ASKED]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOL = {"name": "add", "parameters": {}}
WRAPPED = {"type": "function", "function": TOOL}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "hi", "answer": "no"}, "hi"),
        ({"prompt": None, "turns": ["hi", "again"]}, "hi"),
        ({"instruction": "hi", "input": "there", "output": "no"}, "hi\n\nthere"),
        ({"instruction": "hi", "context": ""}, "hi"),
        ({"instruction": "hi", "input": "<noinput>"}, "hi"),
        ({"instruction": "hi", "input": float("nan")}, "hi"),
        ({"input": "hi", "output": "no"}, "hi"),
        ({"question": "hi", "tools": "1. A calculator"}, "hi"),
        ({"prompt": ["hi"], "answer": {"odd": 1}}, "hi"),
        ({"Messages": json.dumps(ASKED)}, ASKED),
        ({"messages": repr(ASKED)}, ASKED),
        ({"input_ids": [0, 5, 9], "attention_mask": [0, 1, 1]}, [5, 9]),
        ({"question": "hi", "context": "there"}, "hi\n\nthere"),
        ({"system": "S", "prompt": "hi"}, [{"role": "system", "content": "S"}, *ASKED]),
        ({"instruction": "Translate.", "text": "hi"}, "Translate.\n\nhi"),
        ({"question": "hi", "instruction": "Be brief."}, "Be brief.\n\nhi"),
        ({"instruction": "hi", "output": "no", "text": "### hi\n### no"}, "hi"),
        ({"prompt": "hi", "messages": ASKED, "text": "<user>hi"}, ASKED),
        ({"text": "hi", "input_ids": [1]}, "hi"),
        ({"question": "hi", "query": "SELECT 1"}, "hi"),
        ({"query": "hi", "response": "no"}, "hi"),
        ({"question": "hi", "passage": "so there"}, "hi\n\nso there"),
        ({"prompt": "hi", "article": 17, "document": "12.pdf", "image": False}, "hi"),
        ({"instruction": "Is it prime?", "text": "97"}, "Is it prime?\n\n97"),
        ({"question": "hi", "A": "x", "B": None, "C": "z"}, "hi\n\nA. x\nC. z"),
        ({"question": "hi", "choice0": "x", "choice1": "y"}, "hi\n\nA. x\nB. y"),
        ({"question": "hi", "a": 3, "b": 4}, "hi"),
        ({"question": "hi", "choices": "['x' \"y's\"]"}, "hi\n\nA. x\nB. y's"),
        ({"question": "hi\n(A) x\n(B) y", "choices": ["x", "y"]}, "hi\n(A) x\n(B) y"),
        ({"prompt": "hi", "options": {"temperature": 1}}, "hi"),
        ({"prompt": "hi", "choices": [{"message": {}}]}, "hi"),
        ({"messages": ASKED, "choices": ["x"]}, [{"role": "user", "content": "hi\n\nA. x"}]),
        ({"prompt": "hi", "history": [{"assistant": "no", "user": "hi"}]}, EARLIER),
        ({"prompt": "hi", "history": ["hi", "no"]}, EARLIER),
        ({"question": "hi", "choices": ["x", 2]}, "hi\n\nA. x\nB. 2"),
        ({"question": "hi", "options": ["A) x", "B) y"]}, "hi\n\nA) x\nB) y"),
        ({"question": "hi", "choices": {"text": ["x"], "label": ["1"]}}, "hi\n\n1. x"),
        ({"question": "hi", "options": {"A": "x", "B": "y"}}, "hi\n\nA. x\nB. y"),
        ({"question": "hi", "A": "x", "B": "y", "C": "z"}, "hi\n\nA. x\nB. y\nC. z"),
        ({"question": "hi A. x B. y", "choices": ["x", "y"]}, "hi A. x B. y"),
        ({"system_prompt": "S", "question": "hi"}, [SYSTEM, *ASKED]),
        ({"instruction": "hi", "history": [["hi", "no"]], "system": "S"}, [SYSTEM, *EARLIER]),
        ({"query": "hi", "history": json.dumps(EARLIER[:2])}, EARLIER),
        ({"context": EARLIER, "response1": "a"}, EARLIER),
        ({"chosen_messages": EARLIER[:2], "rejected_messages": []}, ASKED),
        ({"messages": [{"role": "user", "content": [{"type": "text", "value": "hi"}]}]}, ASKED),
        ({"input_ids": [0, 5]}, [0, 5]),
        ([0, 5], [0, 5]),
        (ASKED, ASKED),
        ({"prompt": ASKED}, ASKED),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, ASKED),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "no"}]},
            ASKED,
        ),
    ],
)
def test_the_shapes_of_a_row(read, row, prompt):
    assert read(json.dumps(row)) == [prompt]


@pytest.mark.parametrize(
    "call",
    [
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
        {"role": "assistant", "tool_calls": json.dumps([CALL])},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
    ],
)
@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [json.dumps(TOOL)], TOOL, [WRAPPED]])
def test_tools_and_their_calls_come_in_one_form(call, tools):
    chat = [*ASKED, call, {"from": "observation", "value": "1"}, {"from": "bing", "value": "one"}]
    row = row_of({"conversations": chat, "tools": tools}, "")
    assert row.prompt[1:] == [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "1"},
    ]
    assert (row.tools, row.answers) == ([WRAPPED], [{"role": "assistant", "content": "one"}])


def test_a_chosen_message_is_the_answer():
    row = row_of({"conversations": ASKED, "chosen": {"from": "gpt", "value": "no"}}, "")
    assert [*row.prompt, *row.answers] == EARLIER[:2]


def test_only_a_scraped_page_loses_its_html():
    def answer(text):
        return row_of({"prompt": "hi", "output": text}, "").answers[0]["content"]

    assert answer('<div class="markdown prose"><p>a &lt; b</p><p>c</p></div>') == "a < b\n\nc"
    assert answer("<div><p>a &lt; b</p></div>") == "<div><p>a &lt; b</p></div>"


@pytest.mark.parametrize(
    "marks",
    [
        {"loss_mask": [0, 0, 1, 1]},
        {"loss_mask": "[0, 1, 1]"},
        {"labels": [-100, -100, 7, 8]},
        {"labels": [-100, 7, 8, -100]},
        {"labels": [-100, 7, 8]},
    ],
)
def test_a_mask_ends_up_on_the_tokens_that_it_is_about(marks):
    assert row_of({"input_ids": [5, 6, 7, 8], **marks}, "").mask == [False, False, True, True]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": None, "input": "a passage"}, "empty prompt"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": ASKED, "images": ["a.jpg"]}, "has a picture"),
        ({"query": "hi", "text": "why"}, "two prompts"),
        ({"prompt": "hi", "question": "why"}, "two prompts"),
        ({"prompt": "hi", "history": "before"}, "history cannot be joined"),
        ({"messages": '[{"role": "us'}, "cut or not JSON"),
        ({"messages": [{"content": "hi"}]}, "neither messages nor token ids"),
        ({"messages": ASKED, "tools": "add"}, "tools that are not JSON"),
        ({"input_ids": [5, 6, 7], "loss_mask": [1]}, "3 zeros and ones"),
        ({"input_ids": [5, 6], "labels": [9, 9]}, "labels that do not fit"),
    ],
)
def test_an_ambiguous_row_is_named(write, row, cause):
    with pytest.raises(SpecjaxError, match=f"prompts.jsonl, line 2 .*{cause}"):
        list(read_prompts(write('"a"\n' + json.dumps(row))))


KEYS = st.sampled_from([*KNOWN_KEYS, "role", "from", "content", "tool_calls", "function", "name"])
LEAVES = st.sampled_from([None, 0, 1, -100, 0.5, True, "", "user", "function_call", "[1", "{1}"])
VALUES = st.recursive(
    LEAVES | st.just(ASKED),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_record_gives_a_prompt_or_a_reason(record):
    try:
        assert isinstance(row_of(record, "").prompt, str | list)
    except BadRow as fault:
        assert fault.reason
