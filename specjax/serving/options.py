"""Generation options and their ranges."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from specjax.core.sampling import Sampler, Stop
from specjax.data import Template
from specjax.errors import SpecjaxError, suggestion
from specjax.settings import KEYWORDS, ON_OFF, SWITCH, Range, list_of, one_of, ranges, real, whole
from specjax.text import Tokenizer

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_NEW_TOKENS = 512
MAX_BATCH, MAX_TOP_LOGPROBS, MAX_GRAMMAR = 2**14, 20, 2**18
BATCH_SIZE = whole(1, MAX_BATCH)
# Settings of transformers that change the text, each with the value that turns it off.
NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "constraints", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "dola_layers", "top_h"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), None),
}
_TOKENS = list_of(whole(0), "a token id or a list of them", is_set=True)
_STOPS = list_of(
    Range("a text", str, str, "TEXT", bool), "a string or a list of them, none empty", is_set=True
)
_IGNORED = list_of(
    dataclasses.replace(one_of(*NOT_IMPLEMENTED), metavar="NAME"),
    f"a list out of {', '.join(NOT_IMPLEMENTED)}",
    is_set=True,
)


def _with_whole_keys(given: Any) -> Any:
    """JSON spells its keys as strings, and a library may hand out NumPy's numbers."""
    if not isinstance(given, Mapping):
        return given
    pairs = ([getattr(x, "item", lambda x=x: x)() for x in pair] for pair in given.items())
    return {int(k) if isinstance(k, str) and k.isdecimal() else k: v for k, v in pairs}


def _as_schema(given: Any) -> Any:
    """A pydantic model stands for its schema, and a text for the JSON that it holds."""
    given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        return json.loads(text) if len(text) <= MAX_GRAMMAR else None
    except (TypeError, RecursionError):
        return None


_BIAS = Range(
    "a dictionary from token ids to numbers from -100 to 100",
    Annotated[dict[whole(0).schema, real(-100, 100).schema], BeforeValidator(_with_whole_keys)],
    dict,
    "JSON",
)
_SCHEMA = Range(
    f"a JSON schema of at most {MAX_GRAMMAR} characters",
    Annotated[dict[str, Any], BeforeValidator(_as_schema)],
    dict,
    "JSON",
)
_REGEX = Range(
    f"a regular expression, as a text of 1 to {MAX_GRAMMAR} characters",
    str,
    str,
    "REGEX",
    lambda text: 0 < len(text) <= MAX_GRAMMAR and not re.search("[\ud800-\udfff]", text),
)
_TOOLS = dataclasses.replace(
    list_of(
        Range("", Any, dict, test=lambda x: callable(x) or isinstance(x, Mapping)), "", is_set=True
    ),
    words="a list of JSON schemas or functions",
    flag_type=dict,
    metavar="JSON",
)
# These came after the first formats. They are part of a stored result's name only where set.
_LATER = (
    *("frequency_penalty", "logit_bias", "top_logprobs", "prompt_logprobs", "json_schema", "regex"),
    *("tools", "continue_final_message", "raw", "split_special_tokens"),
)
TEMPLATE_OPTIONS = (
    "chat_template_kwargs",
    *("tools", "continue_final_message", "raw", "split_special_tokens"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of a request. They default to the checkpoint's generation_config.json."""

    max_new_tokens: Annotated[int, whole(1)] = DEFAULT_MAX_NEW_TOKENS
    """The most tokens in the reply."""
    min_new_tokens: Annotated[int, whole(0)] = 0
    """No end token comes before this many."""
    temperature: Annotated[float, real(0, 1e6)] = 0.0
    """Divides the logits; 0 is greedy."""
    top_k: Annotated[int, whole(0)] = 0
    """Sample among this many of the likeliest tokens; 0 is off."""
    top_p: Annotated[float, real(0, 1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability; 1 is off."""
    min_p: Annotated[float, real(0, 1)] = 0.0
    """Leave out tokens less than this share as likely as the best; 0 is off."""
    repetition_penalty: Annotated[float, real(1e-6, 1e6)] = 1.0
    """Above 1, discourages the tokens of the prompt and the reply."""
    presence_penalty: Annotated[float, real(-1e6, 1e6)] = 0.0
    """Subtracted from the logits of the reply's tokens."""
    eos_token_id: Annotated[tuple[int, ...], _TOKENS] = ()
    """The ids of the end tokens. With no id, the text never ends early."""
    seed: Annotated[int, whole(0, 2**64 - 1)] = 0
    """One seed gives one text, whatever the drafter."""
    stop: Annotated[tuple[str, ...], _STOPS] = ()
    """Strings that end the reply."""
    logprobs: Annotated[bool, SWITCH] = False
    """Include each token's log-probability in the reply."""
    chat_template_kwargs: Annotated[Mapping[str, Any], KEYWORDS] = dataclasses.field(
        default_factory=dict
    )
    """Arguments of the chat template, such as '{"enable_thinking": false}'."""
    suppress_tokens: Annotated[tuple[int, ...], _TOKENS] = ()
    """The ids of tokens that are never chosen."""
    begin_suppress_tokens: Annotated[tuple[int, ...], _TOKENS] = ()
    """The ids of tokens that cannot begin the reply."""
    skip_special_tokens: Annotated[bool, ON_OFF] = True
    """Leave special tokens out of the text."""
    ignore_settings: Annotated[tuple[str, ...], _IGNORED] = ()
    """Settings of generation_config.json that specjax does not implement, to decode without."""
    frequency_penalty: Annotated[float, real(-1e6, 1e6)] = 0.0
    """Subtracted from a token's logit for each time that the reply holds it."""
    logit_bias: Annotated[Mapping[int, float] | None, _BIAS] = None
    """Added to the logits of these tokens."""
    top_logprobs: Annotated[int, whole(0, MAX_TOP_LOGPROBS)] = 0
    """Include so many of the likeliest tokens at each position, and logprobs too."""
    prompt_logprobs: Annotated[bool, SWITCH] = False
    """Include the log-probabilities of the prompt's tokens, which are then all prefilled."""
    json_schema: Annotated[Mapping[str, Any] | None, _SCHEMA] = None
    """The reply is JSON that fits this schema, or this pydantic model."""
    regex: Annotated[str | None, _REGEX] = None
    """The whole reply matches this."""
    tools: Annotated[tuple[Any, ...], _TOOLS] = ()
    """The tools that the model may call, for the chat template."""
    continue_final_message: Annotated[bool, SWITCH] = False
    """The reply continues the last message, and starts no new turn."""
    raw: Annotated[bool, SWITCH] = False
    """The prompt is text to continue, with no chat template."""
    split_special_tokens: Annotated[bool, SWITCH] = False
    """A special token that is spelled in a message stays text. Set it for strangers' messages."""

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def key(self) -> dict[str, Any]:
        """For the name of a stored result."""
        values = dataclasses.asdict(self).items()
        return {k: v for k, v in values if k not in _LATER or v != getattr(Options, k)}

    def for_loop(
        self, seeds: Sequence[int], vocab_size: int, barred_at_first: Any = ()
    ) -> tuple[Sampler, Stop]:
        """The sampler and the stopping rule of a batch with one row for each seed."""
        sampler = Sampler.create(
            seeds,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            logprobs=self.logprobs,
            frequency_penalty=self.frequency_penalty,
        )
        stop = Stop.create(
            vocab_size,
            self.max_new_tokens,
            eos_token_id=self.eos_token_id,
            min_new_tokens=self.min_new_tokens,
            batch=len(seeds),
            suppress_tokens=self.suppress_tokens,
            begin_suppress_tokens=np.r_[self.begin_suppress_tokens, barred_at_first].astype(int),
            logit_bias=self.logit_bias,
        )
        return sampler, stop


def template_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """`chat_template_kwargs`, with the options that are shorthands for two of them."""
    arguments = dict(options.get("chat_template_kwargs") or {})
    for name in filter(options.get, ("tools", "continue_final_message")):
        if name in arguments:
            raise SpecjaxError(f"{name} is also given in chat_template_kwargs. Leave one out.")
        arguments[name] = list(options[name]) if name == "tools" else options[name]
    return arguments


def template_for(tokenizer: Tokenizer, limit: int, options: Mapping[str, Any]) -> Template:
    arguments, raw = template_arguments(options), bool(options.get("raw"))
    if raw and arguments:
        raise SpecjaxError(f"raw uses no template, so {min(arguments)} would have no effect.")
    literal = bool(options.get("split_special_tokens"))
    return Template(tokenizer, limit, arguments, raw=raw, literal=literal)


def several(name: str, value: Any) -> list[Any]:
    """A setting that takes one value or a list of distinct ones."""
    values = value if isinstance(value, list) else [value]
    if not values or any(each in values[:index] for index, each in enumerate(values)):
        raise SpecjaxError(f"{name} needs one value or more, each once, not {values}.")
    return values


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options in their plain types, without those that are None."""
    known = ranges(Options)
    for name in given:
        if name not in known:
            hint = suggestion(str(name), known)
            if name == "do_sample":
                hint = "Set temperature instead: 0 is greedy, and above 0 samples."
            raise SpecjaxError(f"Unknown option {name}. {hint}")
    return {name: known[name].check(name, x) for name, x in given.items() if x is not None}


def check_batch_size(batch_size: Any) -> None:
    if batch_size is not None:
        BATCH_SIZE.check("batch_size", batch_size)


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
