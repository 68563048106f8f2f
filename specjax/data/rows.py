"""The shapes that a row comes in, brought to one."""

import re
import reprlib
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from specjax.data.masks import MASK_KEYS, tokens_and_mask
from specjax.data.messages import (
    REASONING_KEYS,
    Message,
    fields_of,
    is_chat,
    message_of,
    parsed,
    tools_of,
)
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

# Of several in one row, the first counts.
PROMPT_KEYS = (
    *("messages", "conversations", "prompt", "question", "problem", "instruction", "turns"),
    *("text", "input_ids", "conversation", "input"),
)
_ANSWER_KEYS = ("completion", "response", "output", "chosen", "solution", "answer")
KNOWN_KEYS = (
    *(*PROMPT_KEYS, *_ANSWER_KEYS, *REASONING_KEYS, *MASK_KEYS),
    *("context", "system", "tools", "functions", "category"),
)

_LIST_KEYS = ("messages", "conversations", "conversation", "turns", "input_ids")
_STARTS_A_LIST = re.compile(r"""\s*\[\s*[{"'\d]""")
_NO_INPUT = re.compile(r"\s*[<(\[]? ?(no[ _]?input|n/a|not applicable)\.? ?[>)\]]?\s*", re.I)


class Row(NamedTuple):
    prompt: Any
    """A string, token ids, or messages without the last answer."""
    place: str
    """The file and the line, for messages."""
    answers: list[Message]
    """The assistant's turns that follow the prompt."""
    tools: list[dict[str, Any]]
    mask: list[bool] | None
    """Which of the token ids are replies, if the row says so."""
    category: str = ""
    follow_ups: tuple[str, ...] = ()
    """The user's later turns, in a benchmark that has them."""


class Layout(NamedTuple):
    """How a source's records become rows."""

    row_of: Callable[[Any, str], Row]
    prompt_keys: tuple[str, ...] = PROMPT_KEYS
    known_keys: tuple[str, ...] = KNOWN_KEYS
    """The columns that are read."""
    longest_row: int | None = None
    """In characters, if it differs from the usual limit."""

    def check_columns(self, keys: list[str], place: str) -> None:
        """Refuse a header that has one of the known columns twice."""
        if twice := [key for key in self.known_keys if keys.count(key) > 1]:
            raise SpecjaxError(f"{place} has two columns named {twice[0]}. Rename one.")


def key_of(column: str) -> str:
    return column.strip().lower()


def with_chat_parsed(record: dict[str, Any]) -> dict[str, Any]:
    """A table's cell of prompts may spell a chat, which a JSON file would have nested."""
    for key, value in record.items():
        if key_of(key) in ("prompt", "completion", "chosen") and is_chat(chat := parsed(value)):
            record[key] = chat
    return record


def row_of(record: Any, place: str) -> Row:
    fields = fields_of(record) if isinstance(record, dict) else {}
    prompt: Any = record
    answers, mask = [], None
    if isinstance(record, dict):
        key = _prompt_key(record, fields)
        prompt = _prompt_under(key, fields.pop(key, None))
        prompt = prompt if prompt is None else _with_surroundings(prompt, fields)
    if isinstance(prompt, list) and is_chat(prompt):
        prompt = list(map(message_of, prompt))
        while prompt and prompt[-1]["role"] == "assistant":
            answers.append(prompt.pop())
    if not isinstance(prompt, str | list) or not prompt:
        raise BadRow("has an empty prompt", f"or none: {reprlib.repr(record)}. Remove it.")
    if isinstance(prompt, list) and not is_chat(prompt):
        prompt, mask = tokens_and_mask(prompt, fields)
    tools = tools_of(fields.get("tools") or fields.get("functions"), of_chat=is_chat(prompt))
    answers = answers[::-1] or _answers(fields)
    return Row(prompt, place, answers, tools, mask, category_of(fields.get("category")))


def category_of(cell: Any) -> str:
    """Empty unless it is a text or a whole number."""
    return unicodedata.normalize("NFKC", str(cell)).strip() if type(cell) in (str, int) else ""


def _prompt_key(record: dict[Any, Any], fields: dict[str, Any]) -> str:
    columns = {key_of(str(column)) for column in record}
    keys = [key for key in PROMPT_KEYS if key in columns]
    if not keys:
        raise BadRow(
            "has no prompt",
            f"only {reprlib.repr(list(record))}. Name it one of {', '.join(PROMPT_KEYS)}.",
        )
    # Beside an instruction that is null, the input is still only its passage.
    return next((key for key in keys if key in fields and key != "input"), keys[0])


def _prompt_under(key: str, prompt: Any) -> Any:
    if key in _LIST_KEYS and isinstance(prompt, str):
        if isinstance(nested := parsed(prompt), list):
            prompt = nested
        elif key == "input_ids" or _STARTS_A_LIST.match(prompt):
            raise BadRow(
                f"has {key} that are cut or not JSON",
                f"namely {reprlib.repr(prompt)}. Excel cuts a cell at 32,767 characters.",
            )
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str):
        if key != "turns" and len(prompt) > 1:
            raise BadRow(
                "has several prompts", f"{len(prompt)} texts as its {key}. Give one a row."
            )
        return prompt[0]
    return prompt


def _with_surroundings(prompt: Any, fields: dict[str, Any]) -> Any:
    """Add a row's passage after its question, and its system prompt before it."""
    for key in ("input", "context", "system"):
        extra = fields.get(key)
        # pandas writes an empty cell as NaN, which differs from itself.
        if not extra or extra != extra or (key == "input" and _NO_INPUT.fullmatch(str(extra))):
            continue
        takes_it = isinstance(prompt, str) or (key == "system" and is_chat(prompt))
        if not isinstance(extra, str) or not takes_it:
            raise BadRow(
                "mixes kinds", f"so its {key} cannot be joined to its prompt. Make both text."
            )
        if key != "system":
            prompt = f"{prompt}\n\n{extra}"
            continue
        system = {"role": "system", "content": extra}
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = turns if message_of(turns[0]) == system else [system, *turns]
    return prompt


def _answers(fields: dict[str, Any]) -> list[Message]:
    """An answer of an odd kind is no fault, since most uses of a row do not read it."""
    for answer in (fields[key] for key in _ANSWER_KEYS if key in fields):
        if is_chat(answer):
            try:
                last = message_of(answer[-1])
            except BadRow:
                continue
            return [last] if last["role"] == "assistant" else []
        if type(answer) in (str, int, float) and answer == answer and answer != "":
            thoughts = {key: fields[key] for key in REASONING_KEYS if key in fields}
            return [message_of({**thoughts, "role": "assistant", "content": str(answer)})]
    return []
