"""Tools and their calls as plain text, for a chat template that would leave them out."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]


def with_tools_listed(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """The system turn, which is added if there is none, ends with a line for each tool."""
    listed = "\n".join(["You may call these tools:", *map(_spelled, tools)])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listed}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{listed}"}, *messages[1:]]


def with_calls_spelled(message: Message) -> Message:
    """The content ends with a line for each call."""
    if not (calls := message.get("tool_calls")):
        return message
    lines = [message.get("content"), *map(_spelled, calls)]
    return {**message, "content": "\n".join(filter(None, lines))}


def _spelled(tool: Any) -> str:
    inner = tool.get("function", tool) if isinstance(tool, Mapping) else tool
    return json.dumps(inner, ensure_ascii=False, default=str)
