"""Turns declared options into flags, and parses a command's arguments with tyro."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_origin

import tyro

from specjax.checkpoints.weights import QUANTIZE
from specjax.data import Reading
from specjax.drafters.options import Drafting
from specjax.errors import SpecjaxError
from specjax.serving.options import DEFAULT_TARGET, Options
from specjax.settings import GIGABYTES, ON_OFF, Range, describe, list_of, named, ranges, whole
from specjax.training.recipe import DTYPE, MESH, FileOptions

_Flags = TypeVar("_Flags")
_MORE_DRAFTERS = dataclasses.replace(
    list_of(named("DRAFTER"), "drafters"), flag_type=list[tuple[str]], metavar="DRAFTER"
)


@dataclasses.dataclass(frozen=True)
class Loading:
    """The target and the drafter to load."""

    target: Annotated[str, named("MODEL")] = DEFAULT_TARGET
    """A hub id or a folder (default: HuggingFaceTB/SmolLM2-135M-Instruct)."""
    drafter: Annotated[str, named("DRAFTER")] = "auto"
    """A hub id or a folder; mtp; lookup; none for plain decoding; or auto (the default)."""
    also: Annotated[tuple[str, ...], _MORE_DRAFTERS] = ()
    """Another drafter, for one tree from all."""
    dtype: Annotated[str, DTYPE] = "auto"
    """The type to compute in. The default, auto, is the checkpoint's."""
    quantize: Annotated[str | None, QUANTIZE] = None
    """Round the target's weights to so many bits as they are read."""
    mesh: Annotated[str | None, MESH] = None
    """Spread the models over devices, as in data=2,expert=2,model=4."""
    max_length: Annotated[int | None, whole(2)] = None
    """The most tokens that a request may hold."""


@dataclasses.dataclass(frozen=True)
class Reuse:
    """What later prompts may continue from."""

    prefix_cache_gb: Annotated[float | None, GIGABYTES] = None
    """The most memory for earlier requests (default: a tenth of what is free); 0 is off."""


DECODING = {"model": Loading, "drafting": Drafting, "generation": Options}
DECODING_FILES = DECODING | {"file": FileOptions}


def flag(metavar: str | None = None, **more: Any) -> Any:
    """Annotates a flag of one command. Its help states its default, so tyro's hint is off."""
    return tyro.conf.arg(metavar=metavar, help_behavior_hint="", **more)


Switch = Annotated[tyro.conf.FlagCreatePairsOff[bool], flag()]


def parse(
    command: str,
    description: str,
    arguments: Sequence[str],
    own: type[_Flags],
    groups: Mapping[str, type],
) -> tuple[_Flags, dict[str, Any]]:
    """Parse the command's `own` flags and the declared options of `groups`, by their titles.

    Also returns the options that were given, in Python's names and types and not yet checked.
    """
    sections = [(title, _section(declared)) for title, declared in groups.items()]
    parsed = tyro.cli(
        dataclasses.make_dataclass("Flags", sections, bases=(own,), kw_only=True),
        prog=f"specjax {command}",
        description=description,
        args=arguments,
        config=(tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes),
    )
    given = {
        name: _from_flag(name, value, ranges(declared)[name])
        for title, declared in groups.items()
        for name, value in vars(getattr(parsed, title)).items()
        if value is not None and value != []
    }
    return parsed, {name: value for name, value in given.items() if value is not None}


def take_reading(given: dict[str, Any], *, has_file: bool) -> Reading:
    """Remove the `FileOptions` from `given`, and check them."""
    reading = Reading.of({name: given.pop(name, None) for name in ranges(FileOptions)})
    if not has_file and (names := reading.given()):
        raise SpecjaxError(f"{spelled(min(names))} applies to a file: --prompts FILE.")
    return reading


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _section(declared: type) -> type:
    """A dataclass for tyro, in which a flag that is not given is None or an empty list."""
    fields = []
    for name, text, words in describe(declared):
        allowed = ranges(declared)[name]
        kind = str if allowed.flag_type is dict else allowed.flag_type
        text += f" [{words}]" if kind in (int, float) else ""
        if get_origin(kind) is list:
            kind, default = tyro.conf.UseAppendAction[kind], dataclasses.field(default_factory=list)
        else:
            kind, default = kind | None, None
        if name != "logprobs":  # Only `generate` prints them, and it has its own flag.
            fields.append((name, Annotated[kind, flag(allowed.metavar, help=text)], default))
    return dataclasses.make_dataclass("Section", fields, namespace={"__doc__": declared.__doc__})


def _from_flag(name: str, value: Any, allowed: Range) -> Any:
    if allowed is ON_OFF:
        return value == "on"
    if allowed.flag_type is dict:
        try:
            if (parsed := json.loads(value)) is None:
                raise ValueError("null gives nothing")
            return parsed
        except (ValueError, RecursionError) as error:
            raise SpecjaxError(f"{spelled(name)} must be JSON ({error}).") from None
    if get_origin(allowed.flag_type) is list:  # one list for each time that the flag was given
        if [] in value and (name == "stop" or not allowed.test(())):
            raise SpecjaxError(f"{spelled(name)} needs one value or more.")
        return [item for items in value for item in items]
    return value
