"""Which of a row's columns make its prompt, under the names that public data sets use."""

import re
import reprlib
import string
from collections.abc import Sequence
from typing import Any

from specjax.data.messages import Message, is_chat, message_of, parsed
from specjax.data.tally import BadRow

# If two columns hold the same prompt, the first listed wins. Spare keys are the last resort.
_MAIN_KEYS = (
    *("messages", "conversations", "prompt", "question", "problem", "instruction", "turns"),
    *("text", "input_ids", "conversation"),
)
_SPARE_KEYS = ("query", "input", "inputs", "chosen_messages")
PROMPT_KEYS = (*_MAIN_KEYS, *_SPARE_KEYS)
_CHAT_KEYS = ("context", "chosen", "chat", "dialog", "dialogue")  # prompts only if they are chats
_PASSAGE_KEYS = ("input", "context", "passage", "article", "document", "paragraph", "starter_code")
_SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt")
_HISTORY_KEYS = ("history", "chat_history", "conversation_history", "dialogue_history")
_CHOICE_KEYS = ("choices", "options", "answer_choices", "endings")
_CHOICE_COLUMNS = (
    *([f"{stem}{letter}" for letter in "abcdefghij"] for stem in ("", "choice_", "option_", "op")),
    *(
        [f"{stem}{number}" for number in range(first, first + 10)]
        for stem in ("option", "choice")
        for first in (0, 1)
    ),
)
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
# Every column that may belong to a prompt.
PART_KEYS = (
    *(*PROMPT_KEYS, *_CHAT_KEYS, *_PASSAGE_KEYS, *_SYSTEM_KEYS, *_HISTORY_KEYS, *_CHOICE_KEYS),
    *(key for keys in _CHOICE_COLUMNS for key in keys),
    *_MEDIA_KEYS,
)
NESTED_KEYS = ("prompt", "completion", *_CHAT_KEYS)  # whose cell in a table may spell a chat

_LIST_KEYS = ("messages", "conversations", "conversation", "turns", "input_ids", "chosen_messages")
_STARTS_A_LIST = re.compile(r"""\s*\[\s*[{"'\d]""")
_NO_INPUT = re.compile(r"\s*[<(\[]? ?(no[ _]?input|n/a|not applicable)\.? ?[>)\]]?\s*", re.I)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMBER = re.compile(r"\s*#?\d+(\.\d*)?\s*")


def assemble(
    fields: dict[str, Any], columns: Sequence[str], named: Sequence[str]
) -> tuple[Any, list[str]]:
    """Return the prompt, which may end with its answer, and the columns that it is made of.

    `fields` holds the `columns` that are not null. `named` holds those given as --prompt-column.
    """
    fields = {key: value for key, value in fields.items() if not _is_empty(value)}
    if media := [key for key in _MEDIA_KEYS if fields.get(key) and not named]:
        raise BadRow(
            "has a picture or a sound",
            f"in {media[0]}, and only text is read. --prompt-column takes the text alone.",
        )
    if missing := [key for key in named if key not in columns]:
        raise BadRow("has no prompt", f"as it lacks {missing[0]}: {reprlib.repr(list(columns))}.")
    keys = [key for key in named if key in fields] if named else _prompt_keys(fields, columns)
    if not keys:
        return None, []
    prompt, *rest = (_value_under(key, fields.pop(key)) for key in keys)
    for key, part in zip(keys[1:], rest, strict=True):
        prompt = _followed_by(prompt, key, part)

    if "context" in fields and is_chat(fields["context"]):
        fields["history"] = fields.pop("context")
    for key in (key for key in _PASSAGE_KEYS if key in fields):
        if _is_passage(prompt, key, fields[key]):
            prompt, keys = _followed_by(prompt, key, fields[key]), [*keys, key]
    choice_keys, choices = _choices(fields, columns)
    if not all(_lists(prompt, text) for text in choices.values()):
        lines = (_labelled(label, text) for label, text in choices.items())
        prompt = _followed_by(prompt, choice_keys[0], "\n".join(lines))
        keys += choice_keys
    for key in (key for key in (*_HISTORY_KEYS, *_SYSTEM_KEYS) if key in fields):
        prompt, keys = _preceded_by(prompt, key, fields[key]), [*keys, key]
    return prompt, keys


def _is_empty(value: Any) -> bool:
    # pandas writes an empty cell as NaN, which differs from itself.
    return value in ("", [], {}, "[]") or value != value


def _is_passage(prompt: Any, key: str, value: Any) -> bool:
    if key == "input" and _NO_INPUT.fullmatch(str(value)):
        return False
    if key in ("input", "context") and not is_chat(prompt):
        return True
    # Under the other names, a number or a single word names a passage, and is not one.
    is_text = isinstance(value, str) and (len(value.split()) > 1 or not value.isascii())
    return (is_text or key in ("input", "context")) and not _holds(prompt, value)


def _prompt_keys(fields: dict[str, Any], columns: Sequence[str]) -> list[str]:
    """Choose the prompt's columns: a single one, or an instruction and its subject."""
    if not set(columns) & set(_MAIN_KEYS):
        # Beside an instruction that is null, the input is still only its passage.
        chats = [key for key in _CHAT_KEYS if is_chat(fields.get(key))]
        spares = [key for key in _SPARE_KEYS if key in columns]
        if not spares and not chats:
            raise BadRow(
                "has no prompt",
                f"only {reprlib.repr(list(columns))}. Name it one of {', '.join(PROMPT_KEYS)}, or "
                "pass --prompt-column.",
            )
        return [key for key in (*spares, *chats) if key in fields][:1]
    keys = [key for key in _MAIN_KEYS if key in fields]
    keys += ["query"] * (keys in (["instruction"], ["text"]) and "query" in fields)
    # Token ids repeat the text beside them. A bare number counts the rows, unless an instruction
    # is about it.
    texts = [key for key in keys if key != "input_ids"]
    texts = [key for key in texts if "instruction" in keys or not _is_number(fields[key])]
    if "instruction" in texts and texts[1:] and _is_number(fields["instruction"]):
        texts.remove("instruction")
    if len(texts) < 2:
        return texts or keys[:1]
    first, *others = texts
    prompt = _value_under(first, fields[first])
    others = [key for key in others if not _says_the_same(prompt, key, fields[key])]
    if others and ("instruction" not in (first, *others) or others[1:] or is_chat(prompt)):
        raise BadRow(
            "has two prompts",
            f"as its {first} and its {others[0]} differ. Choose one with --prompt-column "
            f"{first}, or name both there to join them.",
        )
    return sorted([first, *others], key=lambda key: key != "instruction")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is str and bool(_NUMBER.fullmatch(value)))


def _says_the_same(prompt: Any, key: str, other: Any) -> bool:
    """Whether `other` is a part of the prompt, or the prompt written out with its answer."""
    other = _value_under(key, other)
    if _is_number(other) or _is_number(prompt):
        return False
    if not is_chat(other) and not isinstance(other, str):
        return True  # It cannot be a prompt.
    is_written_out = key == "text" or is_chat(other)
    return _holds(prompt, _question(other)) or (is_written_out and _holds(other, _question(prompt)))


def _question(prompt: Any) -> Any:
    turns = map(message_of, prompt) if is_chat(prompt) else ()
    return next((turn["content"] for turn in turns if turn["role"] == "user"), prompt)


def _holds(prompt: Any, part: Any, *, strip: bool = True) -> bool:
    texts = [message_of(turn)["content"] for turn in prompt] if is_chat(prompt) else [prompt]
    if not isinstance(part, str):
        return False
    return any(
        isinstance(text, str) and (part.strip() if strip else part) in text for text in texts
    )


def _value_under(key: str, prompt: Any) -> Any:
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


def _choices(fields: dict[str, Any], columns: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The columns that list the answers to choose from, and those answers by their labels."""
    keys = [key for key in _CHOICE_KEYS if key in fields][:1]
    listed = _list_in(fields[keys[0]]) if keys else {}
    for names in _CHOICE_COLUMNS:
        # Two numbers under `a` and `b` are more likely operands.
        is_pair = names[2] not in columns and all(_is_number(fields.get(n)) for n in names[:2])
        if not keys and set(names[:2]) <= set(columns) and not (is_pair and names[0] == "a"):
            keys = [name for name in names if name in fields]
            listed = {string.ascii_uppercase[names.index(key)]: fields[key] for key in keys}
    labels: Any = string.ascii_uppercase
    if isinstance(listed, str):
        return keys, {"": listed}
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):  # as in ARC
        labels, listed = listed.get("label") or labels, listed["text"]
    elif isinstance(listed, dict) and all(len(str(label)) <= 3 for label in listed):
        labels, listed = list(listed), list(listed.values())
    if not isinstance(listed, list) or not all(type(x) in (str, int, float) for x in listed):
        return [], {}  # These are something else, such as a request's options.
    if not isinstance(labels, str | list) or len(listed) > len(labels):
        labels = range(1, len(listed) + 1)
    return keys, {str(label): str(text) for label, text in zip(labels, listed, strict=False)}


def _list_in(cell: Any) -> Any:
    """pandas writes a NumPy array without commas, and Python would read that as one string."""
    if isinstance(cell, str) and re.fullmatch(rf"\[{_QUOTED}(\s+{_QUOTED})+\]", cell):
        return [(parsed(f"[{item}]") or [""])[0] for item in re.findall(_QUOTED, cell)]
    return parsed(cell)


def _labelled(label: str, text: str) -> str:
    is_labelled = not label or re.match(rf"\(?{re.escape(label)}[.):]", text)
    return text if is_labelled else f"{label}. {text}"


def _lists(prompt: Any, choice: str) -> bool:
    """Whether the prompt has this choice after a label, or at the start of a line."""
    return any(_holds(prompt, f"{lead}{choice}", strip=False) for lead in (". ", ") ", ": ", "\n"))


def _followed_by(prompt: Any, key: str, part: Any) -> Any:
    """Append a part to the prompt, or to the last user message of a chat."""
    turns = list(map(message_of, prompt)) if is_chat(prompt) else []
    if asked := [turn for turn in turns if turn["role"] == "user"]:
        asked[-1]["content"] = _followed_by(asked[-1]["content"], key, part)
        return turns
    if not isinstance(prompt, str) or type(part) not in (str, int, float):
        raise _mixes_kinds(key)
    return f"{prompt}\n\n{part}"


def _preceded_by(prompt: Any, key: str, part: Any) -> list[Message]:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if key in _SYSTEM_KEYS:
        before = [{"role": "system", "content": part}] if isinstance(part, str) else None
    else:
        before = _earlier_turns(parsed(part))
    if before is None or not is_chat(turns):
        raise _mixes_kinds(key)
    turns, before = (list(map(message_of, chat)) for chat in (turns, before))
    if turns[: len(before)] == before:
        return turns
    if before[-1:] == turns:  # The history ends with the question.
        return before
    system = turns[:1] if turns[0]["role"] == "system" and key not in _SYSTEM_KEYS else []
    return [*system, *before, *turns[len(system) :]]


def _earlier_turns(history: Any) -> list[Message] | None:
    """Parse a history given as messages, as pairs of question and answer, or as a flat list."""
    if is_chat(history):
        return history
    if not isinstance(history, list):
        return None
    texts = []
    for entry in history:
        if isinstance(entry, dict):
            asks = [key for key in entry if str(key).lower() in ("user", "human", *PROMPT_KEYS)]
            entry = [entry[key] for key in dict.fromkeys([*asks, *entry])] if len(asks) == 1 else []
        pair = list(entry) if isinstance(entry, list | tuple) else [entry]
        if len(pair) != 2 and not isinstance(entry, str):
            return None
        texts += pair
    if len(texts) % 2 or not all(isinstance(text, str) for text in texts):
        return None
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def _mixes_kinds(key: str) -> BadRow:
    return BadRow("mixes kinds", f"so its {key} cannot be joined to its prompt. Make both text.")
