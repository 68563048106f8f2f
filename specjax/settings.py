"""Checked access to settings, such as those of a checkpoint's JSON files."""

import dataclasses
import reprlib
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from specjax.errors import SpecjaxError


def is_whole(value: Any, least: int, most: int) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
    )


def is_real(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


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
