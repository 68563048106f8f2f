"""Converts records of any supported shape to `Row`."""

import functools
import reprlib
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from specjax.data.columns import NESTED_KEYS, PART_KEYS, PROMPT_KEYS, assemble
from specjax.data.masks import MASK_KEYS, tokens_and_mask
from specjax.data.messages import (
    REASONING_KEYS,
    Message,
    fields_of,
    is_chat,
    is_message,
    message_of,
    parsed,
    tools_of,
)
from specjax.data.reading import Reading
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

_ANSWER_KEYS = ("completion", "response", "output", "chosen", "solution", "answer", "targets")
_OTHER_KEYS = (*_ANSWER_KEYS, *REASONING_KEYS, *MASK_KEYS, "tools", "functions", "category")
KNOWN_KEYS = (*PART_KEYS, *_OTHER_KEYS)


class Row(NamedTuple):
    prompt: Any
    """A string, token ids, or messages without the last answer."""
    place: str
    """The file and the line, for error messages."""
    answers: list[Message]
    """The assistant's turns that follow the prompt."""
    tools: list[dict[str, Any]]
    mask: list[bool] | None
    """Which of the token ids are replies, if the row says so."""
    category: str = ""
    follow_ups: tuple[str, ...] = ()
    """The user's later turns, in a benchmark that has them."""
    columns: tuple[str, ...] = ()
    """The columns that the prompt is made of."""


class Layout(NamedTuple):
    """How a source's records become rows."""

    row_of: Callable[[Any, str], Row]
    prompt_keys: tuple[str, ...] = PROMPT_KEYS
    known_keys: tuple[str, ...] = KNOWN_KEYS
    """The columns that are read."""
    longest_row: int | None = None
    """The most characters in a row, if that differs from the default."""
    reading: Reading = Reading()

    @staticmethod
    def of(reading: Reading) -> "Layout":
        """The layout of a user's own files, as opposed to a benchmark's."""
        named = reading.prompt_column
        rows = functools.partial(row_of, named=named)
        return Layout(rows, named or PROMPT_KEYS, (*KNOWN_KEYS, *named), reading=reading)

    def check_columns(self, keys: list[str], place: str) -> None:
        """Refuse a header that has one of the known columns twice."""
        if twice := [key for key in self.known_keys if keys.count(key) > 1]:
            raise SpecjaxError(f"{place} has two columns named {twice[0]}. Rename one.")


def key_of(column: str) -> str:
    return column.strip().lower()


def with_chat_parsed(record: dict[str, Any]) -> dict[str, Any]:
    """Parse the cells of a table's row that hold a chat as a string."""
    for key, value in record.items():
        if key_of(key) in NESTED_KEYS and is_chat(chat := parsed(value)):
            record[key] = chat
    return record


def row_of(record: Any, place: str, named: Sequence[str] = ()) -> Row:
    fields = fields_of(record) if isinstance(record, dict) else {}
    prompt: Any = record
    answers, mask, columns = [], None, []
    if isinstance(record, dict):
        prompt, columns = assemble(fields, [key_of(str(column)) for column in record], named)
        fields = {key: value for key, value in fields.items() if key not in columns}
    elif named:
        raise BadRow("has no columns", "so --prompt-column has no effect. Leave it out.")
    if isinstance(prompt, list) and is_chat(prompt):
        prompt = list(map(message_of, prompt))
        while prompt and prompt[-1]["role"] == "assistant":
            answers.append(prompt.pop())
    if not isinstance(prompt, str | list) or not prompt:
        raise BadRow("has an empty prompt", f"or none: {reprlib.repr(record)}. Remove it.")
    if isinstance(prompt, list) and not is_chat(prompt):
        prompt, mask = tokens_and_mask(prompt, fields)
    tools = tools_of(fields.get("tools") or fields.get("functions"), of_chat=is_chat(prompt))
    answers, category = answers[::-1] or _answers(fields), category_of(fields.get("category"))
    return Row(prompt, place, answers, tools, mask, category, columns=tuple(columns))


def unread_columns(record: Any, row: Row) -> list[str]:
    """The record's columns that the row does not use."""
    keys = map(key_of, map(str, record)) if isinstance(record, dict) and row.columns else ()
    return [key for key in keys if key not in (*row.columns, *_OTHER_KEYS)]


def category_of(cell: Any) -> str:
    """Normalize a category. It is empty unless the cell is a string or an integer."""
    return unicodedata.normalize("NFKC", str(cell)).strip() if type(cell) in (str, int) else ""


def _answers(fields: dict[str, Any]) -> list[Message]:
    """Find the row's answer. A malformed one is skipped, since most commands need no answer."""
    for answer in (fields[key] for key in _ANSWER_KEYS if key in fields):
        if is_chat(answer) or is_message(answer):
            try:
                last = message_of(answer[-1] if isinstance(answer, list) else answer)
            except BadRow:
                continue
            return [last] if last["role"] == "assistant" else []
        if type(answer) in (str, int, float) and answer == answer and answer != "":
            thoughts = {key: fields[key] for key in REASONING_KEYS if key in fields}
            return [message_of({**thoughts, "role": "assistant", "content": str(answer)})]
    return []
