"""Generation options and their ranges."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from specjax.core.sampling import Sampler, Stop
from specjax.errors import SpecjaxError, suggestion
from specjax.settings import is_real, is_whole

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_NEW_TOKENS = 512
MAX_BATCH = 2**14
# Settings of transformers that change the text, each with the value that turns it off.
NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "frequency_penalty", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers", "top_h"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), None),
}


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
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    skip_special_tokens: bool = True
    ignore_settings: tuple[str, ...] = ()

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
            suppress_tokens=self.suppress_tokens,
            begin_suppress_tokens=self.begin_suppress_tokens,
        )
        return sampler, stop


def several(name: str, value: Any) -> list[Any]:
    """A setting that takes one value or a list of distinct ones."""
    values = value if isinstance(value, list) else [value]
    if not values or any(each in values[:index] for index, each in enumerate(values)):
        raise SpecjaxError(f"{name} needs one value or more, each once, not {values}.")
    return values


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
    **dict.fromkeys(
        ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
        (
            lambda v: all(is_whole(token, 0, 2**31 - 1) for token in _listed(v)),
            "a token id or a list of them",
            lambda v: tuple(map(int, _listed(v))),
        ),
    ),
    "seed": (lambda v: is_whole(v, 0, 2**64 - 1), "a whole number from 0 to 2**64 - 1", int),
    "stop": (
        lambda v: all(isinstance(text, str) and text for text in _listed(v)),
        "a string or a list of them, none empty",
        _listed,
    ),
    **dict.fromkeys(
        ("logprobs", "skip_special_tokens"), (lambda v: isinstance(v, bool), "True or False", bool)
    ),
    "ignore_settings": (
        lambda v: all(isinstance(name, str) and name in NOT_IMPLEMENTED for name in _listed(v)),
        f"a list out of {', '.join(NOT_IMPLEMENTED)}",
        _listed,
    ),
    "chat_template_kwargs": (
        lambda v: isinstance(v, Mapping) and all(isinstance(key, str) for key in v),
        "a dictionary with strings as keys",
        dict,
    ),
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
