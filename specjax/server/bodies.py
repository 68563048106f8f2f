"""The fields of a request's body, and the options of `generate` that they stand for."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from specjax.errors import suggestion
from specjax.server.errors import Refusal
from specjax.serving.options import Options

MAX_CHOICES, MAX_MESSAGES, MAX_STOPS = 128, 2048, 64
_MOST_FIELDS, _MOST_BIASES = 128, 4096
_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "logit_bias", "stop", "skip_special_tokens", "json_schema", "regex"),
)
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Stops = Annotated[
    _List[Annotated[str, Field(max_length=1024)]],
    Field(max_length=MAX_STOPS),
    pydantic.BeforeValidator(lambda x: [x] * bool(x) if isinstance(x, str) else x),
]
_Kind = TypeVar("_Kind", bound="Body")


class _Object(pydantic.BaseModel, strict=True, extra="forbid"):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_FIELDS:  # Each would get an error of its own.
            raise ValueError(f"an object has at most {_MOST_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Object):
    name: str = ""
    description: str = ""
    body: dict[str, Any] = Field(alias="schema")
    strict: bool = True


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class Function(_Object):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class Body(_Object):
    """The engine checks the values of the options that it shares."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=_MOST_BIASES)
    stop: _Stops | None = None
    stop_token_ids: _List[int] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    response_format: _Format | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    # These label a request, and ask nothing of the reply.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def options(self, defaults: Options) -> dict[str, Any]:
        """`defaults` are the model's."""
        if self.stream_options and not self.stream:
            raise Refusal(400, "stream_options needs stream to be true.", "stream_options")
        options = {name: getattr(self, name) for name in _SAME_NAMES}
        options |= {"max_new_tokens": self.max_tokens, "min_new_tokens": self.min_tokens}
        options["seed"] = self.seed and self.seed % 2**64
        options["top_k"] = 0 if self.top_k == -1 else self.top_k
        filters = options["top_k"] or self.min_p or self.top_p not in (None, 1)
        if filters and self.temperature is None and not defaults.temperature:
            options["temperature"] = 1.0  # OpenAI's default. Greedy decoding would ignore them.
        if self.ignore_eos or self.stop_token_ids:
            options["eos_token_id"] = [
                *defaults.eos_token_id * (not self.ignore_eos),
                *self.stop_token_ids,
            ]
        if (form := self.response_format) and (form.type != "text" or form.json_schema):
            if (form.type == "json_schema") != bool(form.json_schema) or self.json_schema:
                problem = "A response_format has one json_schema, if that is its type, or none."
                raise Refusal(400, problem, "response_format")
            options["json_schema"] = (
                form.json_schema.body if form.json_schema else {"type": "object"}
            )
        return {name: value for name, value in options.items() if value is not None}


class ChatBody(Body):
    messages: _List[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: _List[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: _List[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


class CompletionBody(Body):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


def parse(kind: type[_Kind], content: bytes) -> _Kind:
    try:
        return kind.model_validate_json(content)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(str(part)[:80] for part in first["loc"])
        problem = f"{place or 'The body'}: {first['msg']}."
        if place == "prompt.str":
            problem = "prompt must be a text, a list of token ids, or a list of either."
        if first["type"] == "extra_forbidden":
            hint = suggestion(place, kind.model_fields, "Leave it out.")
            problem = f"{place} is not a field that this server can honour. {hint}"
        raise Refusal(400, problem, place.partition(".")[0] or None) from None
