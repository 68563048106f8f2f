"""Tool calls, as each family of models writes them."""

import functools
import json
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jsonschema
import referencing

OPENINGS = "<tool_call>", "<|tool_call>", "<|python_tag|>"
_OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
_CLOSING = re.compile(r"\s*+;?\s*+(</tool_call>|<tool_call\|>)?\s*+")
_GEMMA_QUOTE = '<|"|>'

Tools = Mapping[str, Mapping[str, Any]]
"""The schema of each tool's arguments, by its name."""


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


def parse_calls(text: str, tools: Tools, strict: Collection[str]) -> tuple[str, list[ToolCall]]:
    """The text without its whole calls of these tools, and those.

    A call without a mark must begin the text or follow another. A `strict` one must fit its schema.
    """
    content, calls = "", []
    while text:
        start = text.lstrip()
        mark = _OPENING.match(start)
        body = start[mark.end() :].lstrip() if mark else start
        try:
            if not (mark or body.startswith(("{", "["))):
                raise ValueError
            found, rest = _read(body, tools)
            calls += [_checked(name, given, tools, strict) for name, given in found]
            text = _CLOSING.sub("", rest, count=1)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            following = _OPENING.search(text, len(text) - len(start) + 1)
            end = following.start() if following else len(text)
            content, text = content + text[:end], text[end:]
    return content.rstrip() if calls else content, calls


def _checked(name: str, given: Any, tools: Tools, strict: Collection[str]) -> ToolCall:
    # With an empty registry, no reference is ever fetched.
    validator = jsonschema.Draft202012Validator(tools[name], registry=referencing.Registry())
    try:
        if not isinstance(given, dict) or (name in strict and not validator.is_valid(given)):
            raise ValueError
    except Exception as error:  # A schema may be wrong in many ways.
        raise ValueError from error
    return ToolCall(name, json.dumps(given, ensure_ascii=False, allow_nan=False))


def _read(text: str, tools: Tools) -> tuple[list[tuple[str, Any]], str]:
    """The calls with which a text begins, and what follows them."""
    if text.startswith(("{", "[")):  # Qwen3, Llama 3 and SmolLM2
        value, end = json.JSONDecoder().raw_decode(text)
        return list(map(_of_object, value if value and isinstance(value, list) else [value])), text[
            end:
        ]
    for pattern, read in _FORMS:
        if found := re.match(pattern, text, re.DOTALL):
            name = found[1].strip()
            return [(name, read(found[2], tools[name]))], text[found.end() :]
    raise ValueError


def _of_object(call: Any) -> tuple[str, Any]:
    given = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
    return call["name"], json.loads(given) if isinstance(given, str) else given


def _of_tags(pattern: str) -> Callable[[str, Mapping[str, Any]], Any]:
    def read(text: str, schema: Mapping[str, Any]) -> dict[str, Any]:
        if re.sub(pattern, "", text, flags=re.DOTALL).strip():
            raise ValueError
        pairs = re.findall(pattern, text, re.DOTALL)
        return {
            key.strip(): _typed(
                value, _choices(schema.get("properties", {}).get(key.strip()), schema)
            )
            for key, value in pairs
        }

    return read


def _choices(schema: Any, root: Any) -> list[Mapping[str, Any]]:
    """A schema with those that it is made of."""
    if not isinstance(schema, dict):
        return []
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, ())]
    if schema.get("$ref", "").startswith("#/"):
        parts.append(functools.reduce(operator.getitem, schema["$ref"][2:].split("/"), root))
    return [schema, *(each for part in parts for each in _choices(part, root))]


def _typed(text: str, choices: list[Mapping[str, Any]]) -> Any:
    """Between tags a string has no quotes, so only the schema tells it from a number."""
    kinds = json.dumps([each.get("type", "") for each in choices])
    is_listed = any(text in each.get("enum", ()) for each in choices)
    if is_listed or ("string" in kinds and not ("null" in kinds and text == "null")):
        return text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _of_gemma(text: str, _: Mapping[str, Any]) -> Any:
    """JSON, except that keys have no quotes, and strings have their own and no escapes."""
    parts = text.split(_GEMMA_QUOTE)
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([{,]\s*)([^\s{}\[\],:]+)\s*:", r'\1"\2":', part) for part in parts[::2])
    return json.loads("".join(parts))


_FORMS = (
    (  # Qwen3.5
        r"<function=([^>]+)>(.*?)</function>",
        _of_tags(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    ),
    (r"call:([^{]++)(\{.*?\})\s*(?=<tool_call\|>)", _of_gemma),
    (  # Ling 3
        r"([^<]++)(.*?)(?=</tool_call>)",
        _of_tags(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
)
