"""What a checkpoint's `generation_config.json` asks of a request that does not say otherwise."""

import dataclasses
import logging
import reprlib
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.errors import SpecjaxError
from specjax.serving.options import NOT_IMPLEMENTED, Options, check_options, fit_length
from specjax.settings import Settings

logger = logging.getLogger(__name__)

_SAME_NAMES = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "suppress_tokens", "begin_suppress_tokens"),
    "frequency_penalty",
)
_TOKEN_LISTS = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
_WHEN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
_OLD_MAX_LENGTH = 20  # transformers' own default, which it used to write into every config


class Defaults(NamedTuple):
    """`min_length` and `max_length` count the prompt too. 0 is no bound.

    `unsupported` has the settings that would change the text and are not implemented.
    """

    options: Options = Options()
    min_length: int = 0
    max_length: int = 0
    unsupported: Mapping[str, Any] = {}
    source: str = ""
    never_ends: bool = False  # whether its list of end tokens is empty on purpose

    def ending_at(self, tokens: set[int]) -> "Defaults":
        """These defaults with more end tokens."""
        if self.never_ends:
            return self
        ends = tuple(dict.fromkeys([*self.options.eos_token_id, *sorted(tokens)]))
        return self._replace(options=dataclasses.replace(self.options, eos_token_id=ends))

    def resolve(self, given: Mapping[str, Any], vocab_size: int) -> Options:
        """The given options over the defaults. Without a seed, each call draws a new one."""
        checked = check_options(given)
        options = dataclasses.replace(self.options, **{"seed": secrets.randbits(32), **checked})
        if options.top_logprobs:
            options = dataclasses.replace(options, logprobs=True)
        if options.has_grammar:
            _check_grammar(checked)
            options = dataclasses.replace(options, min_new_tokens=0)
        for name in (*_TOKEN_LISTS, "logit_bias"):
            if outside := [token for token in getattr(options, name) or () if token >= vocab_size]:
                raise SpecjaxError(
                    f"{name} {outside[0]} is not among the ids 0 to {vocab_size - 1}."
                )
        barred = {*options.suppress_tokens, *options.begin_suppress_tokens}
        if len(barred.union(options.eos_token_id * bool(options.min_new_tokens))) >= vocab_size:
            raise SpecjaxError("suppress_tokens leaves no token to choose. List fewer.")
        if checked.get("min_new_tokens", 0) > checked.get("max_new_tokens", 2**31):
            raise SpecjaxError(
                f"min_new_tokens ({options.min_new_tokens}) is above max_new_tokens "
                f"({options.max_new_tokens}). Lower the one or raise the other."
            )
        self._check_supported(options)
        filters = [name for name in ("top_k", "top_p", "min_p") if name in checked]
        if filters and options.temperature == 0 and "temperature" not in checked:
            logger.warning("This model is greedy by default: set a temperature for %s.", filters[0])
        return options

    def fit(self, options: Options, given: Mapping[str, Any], prompt: int, limit: int) -> Options:
        """Fit the bounds on new tokens to a prompt of `prompt` tokens, and `limit` in all."""
        is_free = not options.has_grammar
        if given.get("min_new_tokens") is None and self.min_length > prompt and is_free:
            options = dataclasses.replace(options, min_new_tokens=self.min_length - prompt)
        explicit = given.get("max_new_tokens") is not None
        if self.max_length and not explicit:
            if prompt >= self.max_length:
                raise SpecjaxError(
                    f"The prompt has {prompt} tokens, and {self.source} sets a max_length of "
                    f"{self.max_length}. Give max_new_tokens to overrule that."
                )
            most = min(options.max_new_tokens, self.max_length - prompt)
            options = dataclasses.replace(options, max_new_tokens=most)
        return fit_length(options, prompt, limit, explicit=explicit)

    def _check_supported(self, options: Options) -> None:
        idle = (*options.ignore_settings, *(() if options.temperature else _WHEN_SAMPLING))
        if names := [name for name in self.unsupported if name not in idle]:
            found = ", ".join(f"{name} = {reprlib.repr(self.unsupported[name])}" for name in names)
            raise SpecjaxError(
                f"{self.source} sets {found}, which would change the text and is not implemented. "
                f"To decode without, pass ignore_settings={names} or --ignore-settings "
                f"{' '.join(names)}."
            )


def _check_grammar(given: Mapping[str, Any]) -> None:
    if {"json_schema", "regex"} <= given.keys():
        raise SpecjaxError("Give json_schema or regex, not both.")
    if given.get("min_new_tokens") or given.get("eos_token_id") == ():
        raise SpecjaxError(
            "A reply ends where its json_schema or regex does, so it needs an end token and can "
            "have no min_new_tokens. Put any least length into the grammar."
        )


def read_defaults(generation: Settings | None, config: Settings, vocab_size: int) -> Defaults:
    """Read the defaults from `generation_config.json` or, without that file, `config.json`."""
    settings = generation or config
    values = {name: settings.get(name) for name in _SAME_NAMES}
    stated_ends = config.get("eos_token_id", config.section("text_config").get("eos_token_id"))
    values["eos_token_id"] = settings.get("eos_token_id", stated_ends)
    values["stop"] = settings.get("stop_strings")
    samples = settings.flag("do_sample", False)
    values["temperature"] = settings.get("temperature", 1.0) if samples else 0.0
    if values["top_k"] == -1:  # vLLM's spelling of "off"
        values["top_k"] = 0
    unsupported = {
        name: settings.get(name)
        for name, neutral in NOT_IMPLEMENTED.items()
        if settings.get(name, neutral) not in (neutral, [], {})
    }
    words = settings.sequence("bad_words_ids", list)
    if all(len(word) == 1 for word in words):
        unsupported.pop("bad_words_ids", None)
    try:
        options = Options(**check_options(values))
        single = check_options({"suppress_tokens": [word[0] for word in words if len(word) == 1]})
    except SpecjaxError as error:
        raise settings.error(str(error)) from None
    # As in transformers, an end token is no bad word.
    banned = (token for token in single["suppress_tokens"] if token not in options.eos_token_id)
    options = dataclasses.replace(options, suppress_tokens=(*options.suppress_tokens, *banned))
    # A token that the model has no row for can never be chosen.
    known = {n: tuple(t for t in getattr(options, n) if t < vocab_size) for n in _TOKEN_LISTS}
    least, most = (
        0 if f"{bound}_new_tokens" in settings else settings.integer(f"{bound}_length", 0, least=0)
        for bound in ("min", "max")
    )
    return Defaults(
        dataclasses.replace(options, **known),
        least,
        0 if most == _OLD_MAX_LENGTH else most,
        unsupported,
        settings.source,
        never_ends=generation is not None and generation.get("eos_token_id") == [],
    )
