"""The flags that the commands share: `load`'s arguments and the generation options."""

import dataclasses
import inspect
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import tyro

from specjax.cli.process import keep_compiled_programs
from specjax.data import Reading
from specjax.engine import Engine, load
from specjax.errors import SpecjaxError
from specjax.serving.options import DEFAULT_TARGET, check_options

_LISTS = ("eos_token_id", "stop", "suppress_tokens", "begin_suppress_tokens", "ignore_settings")
PARSING = (tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff)


def flag(metavar: str | None = None) -> Any:
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="")


@dataclasses.dataclass
class SharedFlags:
    """None stands for a flag that was not given."""

    target: Annotated[str | None, flag("MODEL")] = None
    """A hub id or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct)."""
    drafter: Annotated[str | None, flag("DRAFTER")] = None
    """A hub id or a folder; mtp; lookup; none for plain decoding; or auto (the default)."""
    also: Annotated[tyro.conf.UseAppendAction[list[str]], flag("DRAFTER")] = dataclasses.field(
        default_factory=list
    )
    """Another drafter, for one tree from all."""
    dtype: Annotated[str | None, flag("TYPE")] = None
    """float32, bfloat16, or auto for the checkpoint's (the default)."""
    nodes: Annotated[int | Literal["auto"] | None, flag("N")] = None
    """Draft nodes verified per round, or auto (the default)."""
    width: Annotated[int | None, flag("N")] = None
    """Paths kept per depth; 1 gives a chain."""
    noise_aware: Annotated[Literal["on", "off"] | None, flag("on|off")] = None
    """When sampling, build trees with the sampler's own noise. The text is the same."""
    prior: Annotated[str | None, flag("PRIOR")] = None
    """Over an MFD drafter's modes: uniform (the default) or gate."""
    mode_switch: Annotated[int | None, flag("N")] = None
    """An MFD-D drafter runs without modes in batches of N rows or more."""
    sliding: Annotated[str | None, flag("RULE")] = None
    """What a drafter's sliding layers see: causal, window or full."""
    confidence: Annotated[float | None, flag("X")] = None
    """A token-by-token drafter stops drafting once no path is this likely."""
    mesh: Annotated[str | None, flag("AXES")] = None
    """Spread the models over devices, as in data=2,expert=2,model=4."""
    max_length: Annotated[int | None, flag("N")] = None
    """The most tokens that a request may hold."""
    max_new_tokens: Annotated[int | None, flag("N")] = None
    """This and the next options default to the checkpoint's generation_config.json."""
    min_new_tokens: Annotated[int | None, flag("N")] = None
    """No end token comes before this many."""
    temperature: Annotated[float | None, flag("X")] = None
    """0 is greedy."""
    top_k: Annotated[int | None, flag("N")] = None
    """Sample among the N likeliest tokens; 0 is off."""
    top_p: Annotated[float | None, flag("X")] = None
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: Annotated[float | None, flag("X")] = None
    """Leave out tokens less than this share as likely as the best."""
    repetition_penalty: Annotated[float | None, flag("X")] = None
    """Above 1, discourages the tokens of the prompt and the reply."""
    presence_penalty: Annotated[float | None, flag("X")] = None
    """Subtracted from the logits of the reply's tokens."""
    eos_token_id: Annotated[tyro.conf.UseAppendAction[list[list[int]]], flag("[ID ...]")] = (
        dataclasses.field(default_factory=list)
    )
    """The end tokens. With no id, the text never ends early."""
    stop: Annotated[tyro.conf.UseAppendAction[list[list[str]]], flag("TEXT ...")] = (
        dataclasses.field(default_factory=list)
    )
    """Strings that end the reply."""
    suppress_tokens: Annotated[tyro.conf.UseAppendAction[list[list[int]]], flag("[ID ...]")] = (
        dataclasses.field(default_factory=list)
    )
    """Tokens that are never chosen."""
    begin_suppress_tokens: Annotated[
        tyro.conf.UseAppendAction[list[list[int]]], flag("[ID ...]")
    ] = dataclasses.field(default_factory=list)
    """Tokens that cannot begin the reply."""
    skip_special_tokens: Annotated[Literal["on", "off"] | None, flag("on|off")] = None
    """off keeps every special token in the text."""
    ignore_settings: Annotated[tyro.conf.UseAppendAction[list[list[str]]], flag("NAME ...")] = (
        dataclasses.field(default_factory=list)
    )
    """Settings of generation_config.json that specjax does not implement, to decode without."""
    seed: Annotated[int | None, flag("N")] = None
    """One seed gives one text, whatever the drafter."""
    chat_template_kwargs: Annotated[str | None, flag("JSON")] = None
    """For the chat template, such as '{"enable_thinking": false}'."""
    json: Annotated[bool, flag()] = False
    """Print JSON."""

    def given(self) -> dict[str, Any]:
        """The shared flags that were given, under their Python names and in their Python types."""
        names = (field.name for field in dataclasses.fields(SharedFlags))
        values = {name: getattr(self, name) for name in names if name != "json"}
        values["also"] = self.also or None
        for name in ("noise_aware", "skip_special_tokens"):
            values[name] = values[name] and values[name] == "on"
        if [] in self.stop:
            raise SpecjaxError("--stop needs a text to stop at.")
        for name in _LISTS:
            values[name] = [x for group in values[name] for x in group] if values[name] else None
        values["chat_template_kwargs"] = parse_json(
            "--chat-template-kwargs", self.chat_template_kwargs
        )
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass
class ReadingFlags:
    prompt_column: Annotated[list[str] | None, flag("NAME ...")] = None
    """The file's column of prompts, or several to join. By default, a usual name."""
    encoding: Annotated[str | None, flag("NAME")] = None
    """The file's encoding, such as cp1250. By default, the likeliest."""
    data_format: Annotated[str | None, flag("lines|json|csv")] = None
    """How to read a text file, whatever its name and its first lines suggest."""

    def reading(self, *, has_file: bool) -> Reading:
        reading = Reading.of(vars(self))
        if not has_file and (given := reading.given()):
            raise SpecjaxError(
                f"--{min(given).replace('_', '-')} applies to a file: --prompts FILE."
            )
        return reading


def parse_json(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecjaxError(f"{name} must be JSON ({error}).") from None


def open_engine(settings: Mapping[str, Any]) -> tuple[Engine, dict[str, Any]]:
    """Load the engine that these settings describe. Also returns the rest, which are options."""
    parameters = inspect.signature(load).parameters
    arguments: dict[str, Any] = {"target": DEFAULT_TARGET} | {
        k: v for k, v in settings.items() if k in parameters
    }
    options = check_options({k: v for k, v in settings.items() if k not in (*parameters, "also")})
    arguments["drafter"] = drafter_argument(settings)
    keep_compiled_programs()
    return load(**arguments), options


def drafter_argument(settings: Mapping[str, Any]) -> list[Any]:
    return [None if name in ("none", "None") else name for name in drafter_names(settings)]


def drafter_names(settings: Mapping[str, Any]) -> list[Any]:
    given = settings.get("drafter", "auto"), settings.get("also", [])
    return [name for part in given for name in (part if isinstance(part, list) else [part])]
