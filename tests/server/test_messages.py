"""Reasoning and tool calls, in each family's spelling and in any pieces."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.server.message import MessageReader

TOOLS = {
    "find": {
        "properties": {"code": {"$ref": "#/$defs/code"}, "days": {"type": "integer"}, "at": {}},
        "$defs": {"code": {"type": "string"}},
    },
    "stop": {},
}
FIND = "find", {"code": "700", "days": 3, "at": {"a": ['x, y: "z"}', True]}}
AT, CALL = json.dumps(FIND[1]["at"]), json.dumps({"name": "find", "arguments": FIND[1]})
STOP = '{"name": "stop", "arguments": {}}'
UNFIT = CALL.replace("3", "3.5")
CASES = {
    "qwen3": (
        "",
        f"<think>\nA <b>\n</think>\n\nSo.\n<tool_call>\n{CALL}\n</tool_call>\n"
        f"<tool_call>\n{STOP}\n</tool_call>",
        ("A <b>", "So.", [FIND, ("stop", {})]),
    ),
    "qwen3.5": (
        "assistant\n<think>\n",
        "Hm\n</think>\n\n<tool_call>\n<function=find>\n<parameter=code>\n700\n</parameter>\n"
        f"<parameter=days>\n3\n</parameter>\n<parameter=at>\n{AT}\n</parameter>\n</function>\n</tool_call>",
        ("Hm", "", [FIND]),
    ),
    "gemma4": (
        "<|turn>model\n",
        '<|channel>thought\nHm\n<channel|><|tool_call>call:find{code:<|"|>700<|"|>,days:3,'
        'at:{a:[<|"|>x, y: "z"}<|"|>,true]}}<tool_call|><|tool_call>call:stop{}<tool_call|>',
        ("Hm", "", [FIND, ("stop", {})]),
    ),
    "ling3": (
        "<think></think>",
        "<tool_call>find\n<arg_key>code</arg_key>\n<arg_value>700</arg_value><arg_key>days</arg_key>"
        f"<arg_value>3</arg_value><arg_key>at</arg_key><arg_value>{AT}</arg_value>\n</tool_call>",
        ("", "", [FIND]),
    ),
    "llama3": ("", "<|python_tag|>" + CALL.replace("arguments", "parameters"), ("", "", [FIND])),
    "smollm2": ("", f"<tool_call>[{CALL}]</tool_call>", ("", "", [FIND])),
    "bare": ("", CALL, ("", "", [FIND])),
    "prose": (
        "",
        f"[1] So.\n<tool_call>{CALL}</tool_call> and " + '<tool_call>{"name": "stop"}</tool_call>',
        ("", "[1] So.\nand", [FIND, ("stop", {})]),
    ),
    "unfit for a strict tool": ("", UNFIT, ("", UNFIT, [])),
    "text": ("", " a <think> b <tool \n", ("", " a <think> b <tool \n", [])),
    "other json": ("", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
    "unknown tool": ("", STOP.replace("stop", "go"), ("", STOP.replace("stop", "go"), [])),
    "cut call": ("", 'So\n<tool_call>{"na', ("", 'So\n<tool_call>{"na', [])),
    "cut thought": ("", "<think>a </thi", ("a </thi", "", [])),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=20)
@given(st.sets(st.integers(0, 220), max_size=150))
def test_a_reply_has_the_same_parts_in_any_pieces(name, cuts):
    prompt, text, wanted = CASES[name]
    reader, ends = MessageReader(prompt, TOOLS, ["find"]), [0, *sorted(cuts), None]
    deltas = [reader.read(text[a:b], is_last=b is None) for a, b in itertools.pairwise(ends)]
    reasoning, content, calls = zip(*deltas, strict=True)
    calls = [(call.name, json.loads(call.arguments)) for some in calls for call in some]
    assert ("".join(reasoning), "".join(content), calls) == wanted


def test_content_is_not_held_back_and_needs_tools_to_hold_calls():
    reader = MessageReader("", {})
    assert [reader.read(x, is_last=False).content for x in ("Hi ", "<tool_call>")] == [
        "Hi ",
        "<tool_call>",
    ]
