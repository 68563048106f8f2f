"""Generation options: their ranges, and their defaults from a checkpoint."""

import dataclasses
import logging
import reprlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from specjax.errors import SpecjaxError, suggestion
from specjax.sampling import Sampler, Stop
from specjax.settings import Settings

logger = logging.getLogger(__name__)

DEFAULT_MAX_NEW_TOKENS = 512
MAX_BATCH = 2**14


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked options of one request."""

    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    eos_token_id: tuple[int, ...] = ()
    seed: int = 0
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def for_loop(self, seeds: Sequence[int], vocab_size: int) -> tuple[Sampler, Stop]:
        """What the loop takes, with a batch row for each seed."""
        sampler = Sampler.create(
            seeds,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            logprobs=self.logprobs,
        )
        stop = Stop.create(
            vocab_size,
            self.max_new_tokens,
            eos_token_id=self.eos_token_id,
            min_new_tokens=self.min_new_tokens,
            batch=len(seeds),
        )
        return sampler, stop


def several(name: str, value: Any) -> list[Any]:
    """A setting that takes one value or a list of distinct ones."""
    values = value if isinstance(value, list) else [value]
    if not values or any(each in values[:index] for index, each in enumerate(values)):
        raise SpecjaxError(f"{name} needs one value or more, each once, not {values}.")
    return values


def is_whole(value: Any, least: int, most: int) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    )


def is_real(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


# Each option's test, its range in words, and its conversion.
_RULES: dict[str, tuple[Callable[[Any], bool], str, Callable[[Any], Any]]] = {
    "max_new_tokens": (lambda v: is_whole(v, 1, 2**31 - 1), "a whole number, at least 1", int),
    "min_new_tokens": (lambda v: is_whole(v, 0, 2**31 - 1), "a whole number, at least 0", int),
    "temperature": (lambda v: is_real(v, 0, 1e6), "a number from 0 (greedy) to 1e6", float),
    "top_k": (lambda v: is_whole(v, 0, 2**31 - 1), "a whole number, at least 0 (off)", int),
    "top_p": (lambda v: is_real(v, 0, 1), "a number from 0 to 1 (off)", float),
    "min_p": (lambda v: is_real(v, 0, 1), "a number from 0 (off) to 1", float),
    "repetition_penalty": (lambda v: is_real(v, 1e-6, 1e6), "a number from 1e-6 to 1e6", float),
    "presence_penalty": (lambda v: is_real(v, -1e6, 1e6), "a number from -1e6 to 1e6", float),
    "eos_token_id": (
        lambda v: all(is_whole(token, 0, 2**31 - 1) for token in _listed(v)),
        "a token id or a list of them",
        lambda v: tuple(map(int, _listed(v))),
    ),
    "seed": (lambda v: is_whole(v, 0, 2**64 - 1), "a whole number from 0 to 2**64 - 1", int),
    "stop": (
        lambda v: all(isinstance(text, str) and text for text in _listed(v)),
        "a string or a list of them, none empty",
        _listed,
    ),
    "logprobs": (lambda v: isinstance(v, bool), "True or False", bool),
    "chat_template_kwargs": (
        lambda v: isinstance(v, Mapping) and all(isinstance(key, str) for key in v),
        "a dictionary with strings as keys",
        dict,
    ),
}
_FROM_CHECKPOINT = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "eos_token_id"),
)
# Settings of transformers that change the text and are not implemented, with their neutral values.
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("penalty_alpha", "frequency_penalty", "max_length", "max_time"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), ()),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "top_h"), ()),
}


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options in their plain types, without those that are None."""
    checked = {}
    for name, value in given.items():
        if name not in _RULES:
            hint = suggestion(str(name), _RULES)
            if name == "do_sample":
                hint = "Set temperature instead: 0 is greedy, and above 0 samples."
            raise SpecjaxError(f"Unknown option {name}. {hint}")
        if value is not None:
            value = np.asarray(value).tolist() if hasattr(value, "__array__") else value
            is_valid, expected, convert = _RULES[name]
            if not is_valid(value):
                raise SpecjaxError(f"{name} must be {expected}, not {reprlib.repr(value)}.")
            checked[name] = convert(value)
    return checked


def check_batch_size(batch_size: Any) -> None:
    if batch_size is not None and not is_whole(batch_size, 1, MAX_BATCH):
        raise SpecjaxError(
            f"batch_size must be a whole number from 1 to {MAX_BATCH}, not {batch_size!r}."
        )


def read_defaults(generation: Settings | None, config: Settings, vocab_size: int) -> Options:
    """The defaults of `generation_config.json`, or of `config.json` if there is no such file."""
    settings = generation or config
    values = {name: settings.get(name) for name in _FROM_CHECKPOINT}
    text_config = config.section("text_config")
    values["eos_token_id"] = settings.get(
        "eos_token_id", config.get("eos_token_id", text_config.get("eos_token_id"))
    )
    values["stop"] = settings.get("stop_strings")
    samples = settings.flag("do_sample", False)
    values["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    if values["top_k"] == -1:  # vLLM's spelling of "off"
        values["top_k"] = 0
    try:
        defaults = Options(**check_options(values))
    except SpecjaxError as error:
        raise settings.error(str(error)) from None
    for name, neutral in _NOT_IMPLEMENTED.items():
        if settings.get(name, neutral) not in (neutral, []):
            logger.warning("%s sets %s, which specjax does not apply.", settings.source, name)
    # An end token that the model has no row for can never be chosen.
    ends = tuple(token for token in defaults.eos_token_id if token < vocab_size)
    return dataclasses.replace(defaults, eos_token_id=ends)


def resolve_options(defaults: Options, given: Mapping[str, Any], vocab_size: int) -> Options:
    """The given options over the defaults. Without a seed, each call draws a new one."""
    checked = check_options(given)
    options = dataclasses.replace(defaults, **{"seed": secrets.randbits(32), **checked})
    if outside := [token for token in options.eos_token_id if token >= vocab_size]:
        raise SpecjaxError(f"eos_token_id {outside[0]} is not among the ids 0 to {vocab_size - 1}.")
    if "max_new_tokens" in checked and checked.get("min_new_tokens", 0) > checked["max_new_tokens"]:
        raise SpecjaxError(
            f"min_new_tokens ({options.min_new_tokens}) is above max_new_tokens "
            f"({options.max_new_tokens}). Lower the one or raise the other."
        )
    filters = [name for name in ("top_k", "top_p", "min_p") if name in checked]
    if filters and options.temperature == 0 and "temperature" not in checked:
        logger.warning("This model is greedy by default: set a temperature for %s.", filters[0])
    return options


def fit_length(options: Options, prompt_length: int, limit: int, *, explicit: bool) -> Options:
    """Refuse a request that asks for more than `limit` tokens in all; cut a mere default to fit."""
    room = limit - prompt_length
    needed = options.max_new_tokens if explicit else max(options.min_new_tokens, 1)
    if needed > room:
        raise SpecjaxError(
            f"The prompt's {prompt_length} tokens and {needed} new ones are past the limit of "
            f"{limit} tokens. Shorten the prompt, ask for fewer new tokens (max_new_tokens), or "
            "raise max_length as far as the model allows."
        )
    return dataclasses.replace(
        options, max_new_tokens=min(max(options.max_new_tokens, needed), room)
    )


def check_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise SpecjaxError("prompts must be a list of prompts. Put a single one in a list.")
    return list(prompts)


def of_prompt(index: int, error: SpecjaxError) -> SpecjaxError:
    return SpecjaxError(f"Prompt {index} (counting from 0): {error}")
