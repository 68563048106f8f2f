"""Files of prompts: JSON lines, a JSON array or plain text, each perhaps gzipped."""

import codecs
import gzip
import io
import json
import os
import reprlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from specjax.errors import SpecjaxError

_CHAT_KEYS = ("messages", "conversations")
_PROMPT_KEYS = ("prompt", "question", "problem", "instruction", "turns", "text", "input_ids")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")


class PromptRow(NamedTuple):
    prompt: Any
    place: str  # the file and the line, for messages


def read_prompts(path: str | os.PathLike[str]) -> Iterator[PromptRow]:
    """Each row's prompt, in order. Blank lines are skipped, and any other bad row is an error."""
    name = os.fspath(path)
    kind = name.lower().removesuffix(".gz")
    if "\0" in name:
        raise SpecjaxError(f"{name!r} is not a path.")
    if kind.endswith(_TABLES):
        raise SpecjaxError(f"{name} is a table. Save the prompts as JSON lines, or as a .txt file.")
    found = False
    try:
        with open(os.path.expanduser(name), "rb") as file, _as_text(file) as text:
            for place, row in _text_rows(text) if kind.endswith(".txt") else _json_rows(text, name):
                found = True
                yield PromptRow(_prompt_of(row, f"{name}, {place}"), f"{name}, {place}")
    except UnicodeError as error:
        raise SpecjaxError(
            f"{name} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecjaxError(
            f"{name} cannot be read: {cause}. Check the path and the file."
        ) from None
    if not found:
        raise SpecjaxError(f"{name} holds no prompts. Write one on each line.")


def _as_text(file: Any) -> TextIO:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    start = file.peek(4)[:4]
    encoding = "utf-8-sig"
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    return io.TextIOWrapper(file, encoding)


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text, 1):
        # Joined files have a byte-order mark within, and DOS ended a file with Ctrl-Z.
        if (line := line.lstrip("\ufeff").rstrip("\n\x1a")).strip():
            yield number, line


def _text_rows(text: TextIO) -> Iterator[tuple[str, Any]]:
    return ((f"line {number}", line) for number, line in _lines(text))


def _json_rows(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    lines = _lines(text)
    for index, (number, line) in enumerate(lines):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            if line.startswith("version https://git-lfs"):
                raise SpecjaxError(f"{name} is a Git LFS pointer. Run `git lfs pull`.") from None
            if index or not line.lstrip().startswith(("[", "{")):
                raise _not_json(name, number, error) from None
            # One value that spans the file.
            try:
                value = json.loads("\n" * (number - 1) + line + "\n" + text.read())
            except (ValueError, RecursionError) as error:
                place = getattr(error, "lineno", number) if line.strip() in "[{" else number
                raise _not_json(name, place, error) from None
        if _is_list_of_rows(value):
            if index or next(lines, None):
                raise SpecjaxError(f"{name}, line {number} is a list, not one prompt. Split it.")
            yield from ((f"item {item}", row) for item, row in enumerate(value, 1))
        else:
            yield f"line {number}", value


def _not_json(name: str, line: int, error: Exception) -> SpecjaxError:
    return SpecjaxError(
        f"{name}, line {line} is cut or not JSON ({getattr(error, 'msg', error)}). Repair the "
        "line, or name the file .txt if each line is a plain prompt."
    )


def _is_list_of_rows(value: Any) -> bool:
    """As opposed to one prompt, of messages or of token ids."""
    return isinstance(value, list) and not (
        value and (type(value[0]) is int or _is_message(value[0]))
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & _fields(value).keys())


def _fields(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items() if value is not None}


def _prompt_of(row: Any, place: str) -> Any:
    prompt = row
    if isinstance(row, dict):
        fields = _fields(row)
        key = next((key for key in (*_CHAT_KEYS, *_PROMPT_KEYS) if key in fields), None)
        if key is None:
            raise SpecjaxError(
                f"{place} has no prompt, only {reprlib.repr(list(row))}. "
                f"Name it one of {', '.join((*_PROMPT_KEYS, *_CHAT_KEYS))}."
            )
        prompt = fields[key]
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
            if key != "turns" and len(prompt) > 1:
                raise SpecjaxError(f"{place} has {len(prompt)} texts as its {key}. Give one a row.")
            prompt = prompt[0]
        prompt = _with_surroundings(prompt, fields, place)
    if isinstance(prompt, list) and prompt and all(map(_is_message, prompt)):
        prompt = [_message(_fields(message)) for message in prompt]
        while prompt and prompt[-1]["role"] == "assistant":  # That is the answer, not the prompt.
            prompt.pop()
    if not isinstance(prompt, str | list) or not prompt:
        raise SpecjaxError(f"{place} has an empty prompt, or none: {reprlib.repr(row)}. Remove it.")
    return prompt


def _with_surroundings(prompt: Any, fields: dict[str, Any], place: str) -> Any:
    """Add a row's passage after its question, and its system prompt before it."""
    extras = {key: fields[key] for key in ("input", "context", "system") if fields.get(key)}
    for key, extra in extras.items():
        is_chat = key == "system" and isinstance(prompt, list) and all(map(_is_message, prompt))
        if not isinstance(extra, str) or not (isinstance(prompt, str) or is_chat):
            raise SpecjaxError(
                f"{place}: its {key} cannot be joined to its prompt. Make both text."
            )
        if key != "system":
            prompt = f"{prompt}\n\n{extra}"
        else:
            turns = prompt if is_chat else [{"role": "user", "content": prompt}]
            prompt = [{"role": "system", "content": extra}, *turns]
    return prompt


def _message(fields: dict[str, Any]) -> dict[str, Any]:
    role = str(fields.pop("role", None) or fields.pop("from", "")).lower()
    content = fields.pop("content", fields.pop("value", None))
    parts = content if isinstance(content, list) else [None]
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        content = "".join(part["text"] for part in content)
    return {**fields, "role": _ROLES.get(role, role), "content": content}
