"""ShareGPT's and OpenAI's messages and tools, in the form that chat templates take."""

import ast
import html
import json
import re
import reprlib
import warnings
from typing import Any

from specjax.data.tally import BadRow

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_LONGEST_LITERAL = 2**20  # Python's parser takes a hundred times a literal's size in memory.


def fields_of(record: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in record.items() if value is not None}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & fields_of(value).keys())


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def parsed(value: Any) -> Any:
    """Parse a string as JSON, or as a Python literal from pandas. Other values pass through."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.strip()) if len(value) < _LONGEST_LITERAL else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def message_of(record: dict[str, Any]) -> Message:
    fields = fields_of(record)
    role = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    content = fields.pop("content", fields.pop("value", None))
    calls = parsed(fields.pop("tool_calls", None)) or parsed(fields.pop("function_call", None))
    if isinstance(content, list):
        content, thought, inner_calls = _joined(content)
        fields |= {"reasoning_content": thought} if thought else {}
        calls = calls or inner_calls
    if role in _CALLING_ROLES:
        calls, content = parsed(content), ""
    role = _ROLES.get(role, role)
    if calls:
        fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    thoughts = (fields[key] for key in REASONING_KEYS if isinstance(fields.get(key), str))
    if thought := next(filter(None, thoughts), None):
        fields["reasoning_content"] = thought
    if content is None and (calls or thought):
        content = ""  # Templates would print "None", or fail.
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif role == "assistant" and isinstance(content, str):
        content = _without_page_markup(content)
    return {**fields, "role": role, "content": content}


def tools_of(value: Any, *, of_chat: bool) -> list[Any]:
    tools: Any = parsed(value)
    if not tools or (isinstance(tools, str) and tools.strip() in ("", "null")):
        return []
    tools = list(map(parsed, tools)) if isinstance(tools, list | tuple) else [tools]
    if all(isinstance(tool, dict) for tool in tools):
        # Templates look for a tool's name under "function".
        return [
            tool
            if "function" in tool or "name" not in tool
            else {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
            for tool in tools
        ]
    if of_chat:
        raise BadRow("has tools that are not JSON objects", f"but {reprlib.repr(value)}.")
    return []  # Beside a plain question, such a column is a note on what it takes to answer.


def _joined(parts: list[Any]) -> tuple[str, str, list[Any]]:
    """The text, the reasoning and the tool calls of a content in parts."""
    texts, thoughts, calls = [], [], []
    for part in parts:
        fields = fields_of(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        value = fields.get("value") if kind in ("text", "tool_call", *REASONING_KEYS) else None
        text = fields.get("text", fields.get("thinking", value))
        if kind == "tool_call":
            calls.append(value or part)
        elif isinstance(text, str):
            (thoughts if kind in REASONING_KEYS else texts).append(text)
        else:
            raise BadRow("has a part that is not text", f"namely {reprlib.repr(part)}.")
    return "".join(texts), "".join(thoughts), calls


def _call(value: Any) -> dict[str, Any]:
    call = parsed(value)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("has a tool call without a name", f"namely {reprlib.repr(value)}.")
    # Most templates apply `tojson`, which would quote a string of JSON a second time.
    function = {**function, "arguments": parsed(function.get("arguments") or {})}
    outer = call if "function" in call else {key: call[key] for key in call.keys() & {"id"}}
    return {"type": "function", **outer, "function": function}


def _without_page_markup(content: str) -> str:
    """Strip the HTML of an answer scraped from a chat page. Other HTML may be content."""
    if not content.startswith('<div class="markdown'):
        return content
    content = re.sub(r"</(p|pre|h\d|ol|ul)>", "\n\n", content)
    content = re.sub(r"</li>|<br ?/?>", "\n", content)
    return re.sub(r"\n{3,}", "\n\n", html.unescape(re.sub(r"<[^<>]*>", "", content))).strip()
