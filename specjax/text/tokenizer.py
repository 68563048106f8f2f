"""Prompts to token ids and ids to text, through the checkpoint's tokenizer and chat template."""

import functools
import logging
import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import numpy as np

from specjax.errors import SpecjaxError
from specjax.text import loading
from specjax.text.renderer import RENDERER, TemplateFailure, TemplateLimit
from specjax.text.tools import with_calls_spelled, with_tools_listed

if TYPE_CHECKING:  # A command starts the renderer before it imports JAX.
    import jax

logger = logging.getLogger(__name__)

Prompt = Union[str, Sequence[Mapping[str, Any]], Sequence[int], np.ndarray, "jax.Array"]

# A byte-level vocabulary writes each byte that has no glyph of its own as a character from 256 on.
_UNSEEN_BYTES = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNSEEN_BYTES.index(b) if b in _UNSEEN_BYTES else b): b for b in range(256)}

# Gemma 4 and many fine-tunes declare such marks special. Without them, thoughts and calls would run
# into the answer. The mark of a tool's result is not the model's to write, and ends Gemma's turn.
_SHOWN = re.compile(
    r"tool(?!.?(response|result|output))|function|think|thought|reason|channel|answer|solution"
    r'|python_tag|arg_(key|value)|^<\|"\|>$',
    re.IGNORECASE,
)
SHORTEN = "Shorten it, or raise max_length as far as the model allows."

_TEMPLATE_ARGUMENTS = {"add_generation_prompt", "continue_final_message", "chat_template", "tools"}
_TOKENIZING_ARGUMENTS = {
    *("conversation", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


class TemplateRefusal(SpecjaxError):
    """The template does not take these messages, and may take others."""


class Tokenizer:
    """A checkpoint's tokenizer. Without tokenizer files, it handles token ids only.

    A `class_name` from transformers overrules the one that the files declare.
    """

    def __init__(
        self, name: str, folder: Path, vocab_size: int, class_name: str | None = None
    ) -> None:
        self._name, self._vocab_size = name, vocab_size
        vocabularies = ("tokenizer.json", "vocab.json", "tokenizer.model")
        self.present = any((folder / filename).is_file() for filename in vocabularies)
        self._backend: Any = None
        self._bytes: dict[int, bytes] = {}
        self._source = name, folder, class_name
        if self.present:
            RENDERER.start()
            self._backend = loading.load(name, folder, class_name)
        elif (folder / "tokenizer_config.json").is_file():
            raise SpecjaxError(f"{name} lacks tokenizer.json. Copy it from the original model.")
        else:
            logger.warning(
                "%s has no tokenizer.json: prompts are ids and replies have no text.", name
            )

    def require(self, purpose: str) -> None:
        if not self.present:
            raise SpecjaxError(
                f"{self._name} has no tokenizer.json, which {purpose} needs. "
                "Copy the tokenizer's files from the original model."
            )

    @functools.cached_property
    def of_transformers(self) -> Any:
        """A tokenizer of its own for the user, or None."""
        return loading.from_transformers(*self._source) if self.present else None

    def pipeline(self, purpose: str) -> Any:
        """The tokenizer of the tokenizers library."""
        self.require(purpose)
        if not hasattr(self._backend, "backend_tokenizer"):
            raise SpecjaxError(f"{self._name} has no fast tokenizer, which {purpose} needs.")
        return self._backend.backend_tokenizer

    @functools.cached_property
    def special_tokens(self) -> dict[str, bool]:
        """Each special token's spelling, and whether replies show it."""
        added = self._backend.added_tokens_decoder.items()
        return {token.content: id_ not in self._hidden for id_, token in added if token.special}

    def check_ids(self, ids: Sequence[Any], limit: int) -> list[int]:
        """A prompt's ids, checked against the vocabulary and the length limit."""
        if not ids:
            raise SpecjaxError("The prompt is empty. It needs at least one token.")
        if len(ids) > limit:
            raise SpecjaxError(
                f"The prompt has {len(ids)} tokens, past the limit of {limit} tokens. {SHORTEN}"
            )
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise SpecjaxError(
                    f"The prompt holds {reprlib.repr(token)}, which is not a token id. "
                    "For several prompts, use generate_many."
                )
            if not 0 <= int(token) < self._vocab_size:
                raise SpecjaxError(
                    f"The prompt holds token id {token}, but the model's ids go from 0 to "
                    f"{self._vocab_size - 1}. Use the model's own tokenizer."
                )
        return [int(token) for token in ids]

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        """Decode ids. Tool and reasoning tags always stay, and unknown ids are skipped."""
        if not self.present:
            return ""
        return self.spell([token for token in ids if not skip_special or token not in self._hidden])

    @functools.cached_property
    def _hidden(self) -> set[int]:
        added = self._backend.added_tokens_decoder.items()
        return {id_ for id_, token in added if token.special and not _SHOWN.search(token.content)}

    def spell(self, ids: Sequence[int]) -> str:
        """Decode ids with their special tokens. Without a tokenizer, list the ids."""
        if not self.present:
            return " ".join(map(str, ids))
        return self._backend.decode(list(ids), clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        """One token's text, even a special one's. Bytes of a split character read as `\\xe4`."""
        return self.bytes_of(token).decode(errors="backslashreplace")

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        name = self._backend.convert_ids_to_tokens(token) if self.present else None
        if name is None:
            return b""
        lead = self.tokenize("a")  # Some decoders drop a space that begins the text.
        text = self.spell([*lead, token]).removeprefix(self.spell(lead))
        if "\ufffd" not in text:
            return text.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else text.encode()

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """The special tokens that are spelled like one of these texts."""
        added = self._backend.added_tokens_decoder if texts else {}
        return {id_ for id_, token in added.items() if token.special and token.content in texts}

    def added_ids(self, texts: Sequence[str]) -> set[int]:
        """As `special_ids`, among all added tokens that the model has a row for."""
        added = self._backend.added_tokens_decoder.items() if texts else ()
        return {id_ for id_, token in added if token.content in texts and id_ < self._vocab_size}

    @property
    def bos(self) -> str:
        """The text of the BOS token. Empty if there is none."""
        return str(self._backend.bos_token or "") if self.present else ""

    @property
    def end_ids(self) -> set[int]:
        """The tokens that end a text and a turn, if they are special ones."""
        ends = [getattr(self._backend, name, None) for name in ("eos_token", "eot_token")]
        found = self.special_ids([str(end) for end in ends if end])
        return {token for token in found if token < self._vocab_size}

    @functools.cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""
        return max(map(len, self._backend.get_vocab()))

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether it has more than `limit` tokens. Tokenizing megabytes would take long."""
        return len(text) > 16 * limit and len(text) > limit * self.longest_token

    def has_template(self, template_kwargs: Mapping[str, Any]) -> bool:
        given = template_kwargs.get("chat_template")
        return self.present and bool(given or self._backend.chat_template)

    def thinks(self, template_kwargs: Mapping[str, Any]) -> bool | None:
        """Whether these arguments turn thinking on. None if the template has no such switch."""
        if not self.has_template(template_kwargs):
            return None
        template = str(template_kwargs.get("chat_template") or self._backend.chat_template)
        if "enable_thinking" not in template:
            return None
        off = self.render("?", {**template_kwargs, "enable_thinking": False})
        return self.render("?", template_kwargs) != off

    def render(self, prompt: Any, template_kwargs: Mapping[str, Any]) -> str:
        """The text for a string or a list of messages."""
        self.require("a text prompt")
        if self.has_template(template_kwargs):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return self._render(messages, template_kwargs)
        if isinstance(prompt, str) and not template_kwargs:
            return prompt
        raise TemplateRefusal(
            f"{self._name} has no chat template, so it takes neither messages nor "
            "chat_template_kwargs. Pass plain text."
        )

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text as it stands, with no template."""
        self.require("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecjaxError(f"The prompt is not valid Unicode ({error}). Use UTF-8.") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def _render(self, messages: Sequence[Any], template_kwargs: Mapping[str, Any]) -> str:
        for number, message in enumerate(messages, 1):
            has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
            if not has_role or not (
                isinstance(content := message.get("content"), str)
                or ("tool_calls" in message and content is None)
            ):
                raise TemplateRefusal(
                    f'Message {number} must have a "role" and a "content", both strings, '
                    f"but is {reprlib.repr(message)}."
                )
        if refused := _TOKENIZING_ARGUMENTS & template_kwargs.keys():
            raise SpecjaxError(f"chat_template_kwargs cannot set {min(refused)}. Leave it out.")
        arguments = {"add_generation_prompt": not template_kwargs.get("continue_final_message")}
        arguments |= {**self._backend.special_tokens_map, **template_kwargs}
        try:
            tools = [*map(_tool_schema, template_kwargs.get("tools") or ())] or None
            template = self._backend.get_chat_template(template_kwargs.get("chat_template"), tools)
        except Exception as error:  # transformers has its own errors for a tool's docstring.
            raise SpecjaxError(f"chat_template_kwargs cannot be used: {error}") from None
        self._check_used(template, template_kwargs)
        if "tool_calls" not in template:
            messages = list(map(with_calls_spelled, messages))
        if tools and "tools" not in _names_in(template):
            messages = with_tools_listed(messages, tools)
        if arguments["add_generation_prompt"] and arguments.get("continue_final_message"):
            raise SpecjaxError("continue_final_message and add_generation_prompt contradict.")
        arguments |= {"conversations": [messages], "chat_template": template, "tools": tools}
        try:
            return RENDERER.render(arguments, _plain)
        except (TemplateFailure, TypeError, ValueError, RecursionError) as error:
            raise TemplateRefusal(f"The chat template refused these messages: {error}") from None
        except TemplateLimit as error:
            raise SpecjaxError(
                f"The chat template of {self._name} {error}, which is the limit. Restore it from "
                "the original model."
            ) from None

    def _check_used(self, template: Any, template_kwargs: Mapping[str, Any]) -> None:
        if not isinstance(template, str):
            raise SpecjaxError(f"A chat template must be a text, not {reprlib.repr(template)}.")
        for key in template_kwargs.keys() - _TEMPLATE_ARGUMENTS:
            # A model that never thinks does what this asks.
            is_met = (key, template_kwargs[key]) == ("enable_thinking", False)
            if key not in _names_in(template) and not (is_met and "think" not in template):
                raise SpecjaxError(
                    f"The chat template of {self._name} does not use {key!r}, which would have no "
                    "effect. Correct chat_template_kwargs, or leave it out."
                )


def is_token_ids(prompt: Any) -> bool:
    """Whether a valid prompt is token ids, and not text or messages."""
    return not isinstance(prompt, str) and not isinstance(prompt[0], Mapping)


@functools.lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    """The names of a template's variables and attributes, without the words of its text."""
    import jinja2

    try:
        return frozenset(
            word for _, kind, word in jinja2.Environment().lex(template) if kind == "name"
        )
    except jinja2.TemplateError as error:
        raise TemplateRefusal(f"The chat template refused to be read: {error}") from None


def _tool_schema(tool: Any) -> Any:
    """As in transformers, a tool may be a Python function with type hints and a docstring."""
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(tool) if callable(tool) else tool


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # as the messages of OpenAI's client have
        return value.model_dump()
    return value.tolist() if hasattr(value, "tolist") else str(value)
