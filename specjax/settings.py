"""Checked settings: the options that a user gives, and the keys of a checkpoint's JSON files.

An option is declared once, as a dataclass field with a `Range` and a docstring:

    top_k: Annotated[int, whole(0)] = 0
    "Sample among this many of the likeliest tokens."

Its check, its flag, its help and its row in the manual all come from that declaration.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
import reprlib
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic

from specjax.errors import SpecjaxError

_MAX_INT32 = 2**31 - 1


def is_whole(value: Any, least: int, most: int) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    )


@dataclasses.dataclass(frozen=True)
class Range:
    """The values that an option takes."""

    words: str  # completes "x must be ..."
    schema: Any  # a type, which pydantic checks strictly
    flag_type: Any  # what the command line parses: see `cli.flags`
    metavar: str | None = None
    test: Callable[[Any], Any] = lambda _: True  # for what the schema cannot say
    advice: str = ""

    def check(self, name: str, value: Any) -> Any:
        """Return the value in plain Python types, or raise an error that names the option."""
        try:
            checked = self._adapter.validate_python(value := _plain(value), strict=True)
            if self.test(checked):
                return checked
        except pydantic.ValidationError:
            pass
        raise SpecjaxError(f"{name} must be {self.words}, not {reprlib.repr(value)}.{self.advice}")

    @functools.cached_property
    def _adapter(self) -> pydantic.TypeAdapter[Any]:
        return pydantic.TypeAdapter(self.schema)


def whole(least: int, most: int = _MAX_INT32) -> Range:
    schema = Annotated[int, pydantic.Field(ge=least, le=most)]
    bounds = f", at least {least}" if most == _MAX_INT32 else f" from {least} to {most}"
    return Range(f"a whole number{bounds}", schema, int, "N")


def real(least: float, most: float) -> Range:
    schema = Annotated[float, pydantic.Field(ge=least, le=most, allow_inf_nan=False)]
    words = f"a number from {least:g} to {most:g}".replace("e+0", "e").replace("e-0", "e-")
    return Range(words, schema, float, "X")


def one_of(*choices: str) -> Range:
    return Range(" or ".join(choices), str, str, "|".join(choices), choices.__contains__)


def named(metavar: str) -> Range:
    """A name or a path."""
    return Range("a name", str, str, metavar, lambda text: text.strip() and "\0" not in text)


def list_of(item: Range, words: str, *, is_set: bool = False, appends: bool = True) -> Range:
    """One item or several, as a tuple. Only a set may be empty. A repeated flag `appends`."""

    def listed(value: Any) -> tuple[Any, ...]:
        is_many = isinstance(value, (list, tuple, set, frozenset) if is_set else (list, tuple))
        return tuple(map(_plain, value)) if is_many else (value,)

    return Range(
        words,
        Annotated[tuple[item.schema, ...], pydantic.BeforeValidator(listed)],
        list[list[item.flag_type]] if appends else tuple[item.flag_type, ...],
        f"{item.metavar} ...",
        lambda values: (values or is_set) and all(map(item.test, values)),
    )


GIGABYTES = dataclasses.replace(real(0, 1e6), metavar="GB")
SWITCH = Range("True or False", bool, bool)
ON_OFF = dataclasses.replace(SWITCH, flag_type=Literal["on", "off"], metavar="on|off")
_AS_DICT = pydantic.BeforeValidator(lambda x: dict(x) if isinstance(x, Mapping) else x)
KEYWORDS = Range(
    "a dictionary with strings as keys", Annotated[dict[str, Any], _AS_DICT], dict, "JSON"
)


class Option(NamedTuple):
    name: str
    help: str
    range: str


@functools.cache
def ranges(declared: type) -> dict[str, Range]:
    """The range of each option of a dataclass, by name."""
    fields: Any = dataclasses.fields(declared)
    return {field.name: field.type.__metadata__[0] for field in fields}


def describe(declared: type) -> list[Option]:
    """The options of a dataclass, for `--help` and the manual's tables."""
    helps = {}
    for owner in reversed(declared.__mro__[:-1]):
        source: Any = ast.parse(inspect.getsource(owner)).body[0]
        for field, after in itertools.pairwise(source.body):
            match field, after:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    helps[name] = " ".join(docstring.split())
    return [Option(name, helps[name], each.words) for name, each in ranges(declared).items()]


def _plain(value: Any) -> Any:
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@dataclasses.dataclass(frozen=True)
class Settings:
    """A JSON object and the name of its file. A key set to null counts as absent.

    A getter without a default demands its key.
    """

    values: Mapping[str, Any]
    source: str

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def error(self, problem: str) -> SpecjaxError:
        return SpecjaxError(f"{self.source}: {problem}")

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, limit: int | None = None
    ) -> int:
        value = self._present(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 2**31:
            raise self._wrong(key, f"a whole number, at least {least}")
        if limit is not None and value > limit:
            raise self.error(f"{key} is {value}; the limit is {limit}.")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._present(key, default)
        if (
            type(value) not in (int, float) or not 1e-30 <= value <= 1e30
        ):  # what float32 can compute with
            raise self._wrong(key, "a positive number, from 1e-30 to 1e30")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self._wrong(key, "true or false")
        return value

    def sequence(self, key: str, of: type) -> tuple[Any, ...]:
        """A list whose entries all have the type `of`; empty if the key is absent."""
        value = self.get(key, [])
        if not isinstance(value, list | tuple) or any(type(entry) is not of for entry in value):
            raise self._wrong(key, f"a list of {of.__name__}")
        return tuple(value)

    def section(self, key: str) -> "Settings":
        """A nested object; empty if the key is absent."""
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self._wrong(key, "an object")
        return Settings(value, self.source)

    def others(self, known: Collection[str]) -> str:
        """The keys that are present and not `known`, listed for a message."""
        return ", ".join(sorted(key for key in self.values if key in self and key not in known))

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """These take the place of its own."""
        return Settings({**self.values, **values}, self.source)

    def without(self, *keys: str) -> "Settings":
        return Settings({k: v for k, v in self.values.items() if k not in keys}, self.source)

    def merged(self, other: "Settings") -> "Settings":
        """The keys of both. Two copies of a key must agree."""
        present = {key: value for key, value in other.values.items() if value is not None}
        for key, value in present.items():
            if key in self and self.values[key] != value:
                raise self.error(
                    f"{key} is given twice, as {self.values[key]!r} and {value!r}. Remove one."
                )
        return self.with_values(present)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        present = {key: value for key, value in self.values.items() if value is not None}
        return Settings({**defaults, **present}, self.source)

    def with_aliases(self, aliases: Mapping[str, str]) -> "Settings":
        """Each alias also stands under the key that it maps to. The two must agree."""
        renamed = {key: self.get(alias) for alias, key in aliases.items()}
        return self.merged(Settings(renamed, self.source))

    def require(self, key: str, *supported: Any) -> None:
        """Refuse a setting that would change the arithmetic in a way that is not implemented."""
        if key in self and self.values[key] not in supported:
            choices = " or ".join(map(repr, supported))
            found = reprlib.repr(self.values[key])
            raise self.error(f"{key} = {found} is not supported, only {choices}.")

    def _present(self, key: str, default: Any) -> Any:
        if key not in self and default is None:
            raise self.error(f"{key} is missing. Restore the file from the original checkpoint.")
        return self.get(key, default)

    def _wrong(self, key: str, expected: str) -> SpecjaxError:
        return self.error(f"{key} must be {expected}, not {reprlib.repr(self.get(key))}.")
