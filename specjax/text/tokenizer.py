"""Prompts to token ids and ids to text, through the checkpoint's tokenizer and chat template."""

import functools
import json
import logging
import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.errors import SpecjaxError
from specjax.text.renderer import Renderer, TemplateFailure, TemplateLimit
from specjax.text.tools import with_calls_spelled, with_tools_listed

logger = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray | jax.Array

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
OLDER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model")

# What AutoTokenizer would choose for these. Asking it imports PyTorch, which takes seconds.
DIRECT_CLASSES = {
    **dict.fromkeys(("GPT2Tokenizer", "GPT2TokenizerFast"), "GPT2Tokenizer"),
    **dict.fromkeys(("GemmaTokenizer", "GemmaTokenizerFast"), "GemmaTokenizer"),
    **dict.fromkeys(("Qwen2Tokenizer", "Qwen2TokenizerFast"), "Qwen2Tokenizer"),
    **dict.fromkeys(("PreTrainedTokenizerFast", "TokenizersBackend"), "TokenizersBackend"),
}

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
_RENDERER = Renderer()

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
        if self.present:
            _RENDERER.start()
            self._backend = _load(name, folder, class_name)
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
        name = self._backend.convert_ids_to_tokens(token) if self.present else None
        if name is None:
            return ""
        lead = self.tokenize("a")  # Some decoders drop a space that begins the text.
        text = self.spell([*lead, token]).removeprefix(self.spell(lead))
        if "\ufffd" not in text:
            return text
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return f"\\x{byte[1].lower()}"
        if set(name) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, name)).decode(errors="backslashreplace")
        return text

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
                isinstance(message.get("content"), str) or "tool_calls" in message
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
            return _RENDERER.render(arguments, _plain)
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


def _load(name: str, folder: Path, class_name: str | None) -> Any:
    def not_about_pytorch(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logging.getLogger("transformers").addFilter(not_about_pytorch)
    try:
        import transformers  # The import takes a second.
    finally:
        logging.getLogger("transformers").removeFilter(not_about_pytorch)
    try:
        path = folder / "tokenizer_config.json"
        declared = json.loads(path.read_bytes()).get("tokenizer_class") if path.is_file() else None
        chosen = class_name or DIRECT_CLASSES.get(declared or "", "AutoTokenizer")
        # A transformers too old to have the class can still follow tokenizer.json.
        loader = getattr(transformers, chosen, transformers.TokenizersBackend)
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception.
        raise SpecjaxError(
            f"The tokenizer of {name} cannot be read ({error}). Download tokenizer.json and "
            "tokenizer_config.json again."
        ) from None
