"""The options with which a user says how to read an ambiguous file."""

import codecs
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from specjax.errors import SpecjaxError

FORMATS = ("lines", "json", "csv")


@dataclasses.dataclass(frozen=True)
class Reading:
    """Options that are not set are detected from the file."""

    prompt_column: tuple[str, ...] = ()
    encoding: str | None = None
    data_format: str | None = None

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Reading":
        """Take the reading options from a command's settings, and check them."""
        columns, encoding, form = (settings.get(name) for name in SETTINGS)
        columns = [columns] if isinstance(columns, str) else columns or ()
        if not isinstance(columns, list | tuple) or not all(
            isinstance(name, str) and name.strip() for name in columns
        ):
            raise SpecjaxError(f"prompt_column must name columns, not {reprlib.repr(columns)}.")
        if form is not None and form not in FORMATS:
            raise SpecjaxError(f"data_format must be {' or '.join(FORMATS)}, not {form!r}.")
        if encoding is not None:
            try:
                "".encode(encoding)  # Unlike a lookup, this refuses codecs that are not for text.
                encoding = codecs.lookup(encoding).name
            except (LookupError, TypeError, ValueError):
                raise SpecjaxError(
                    f"encoding must be one that Python knows, such as utf-8 or cp1250, not "
                    f"{reprlib.repr(encoding)}."
                ) from None
        return Reading(tuple(name.strip().lower() for name in columns), encoding, form)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}


SETTINGS = tuple(field.name for field in dataclasses.fields(Reading))
