"""The rows of a file as requests that an engine will accept."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from specjax.data import BadRow, Row, Tally
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.serving.options import TEMPLATE_OPTIONS, template_arguments, template_for


def encode_rows(
    engine: Engine,
    rows: Iterable[Row],
    options: Mapping[str, Any],
    tally: Tally | None = None,
    system: str | None = None,
) -> Iterator[list[int]]:
    """Each row's prompt as token ids. A bad row is an error, unless there is a tally."""
    return (ids for _, ids in with_ids(engine, rows, options, tally, system))


def with_ids(
    engine: Engine,
    rows: Iterable[Row],
    options: Mapping[str, Any],
    tally: Tally | None = None,
    system: str | None = None,
) -> Iterator[tuple[Row, list[int]]]:
    template = template_for(engine.model.tokenizer, engine.max_length, options).checked_early()
    check_template_mode(engine, options)
    # With one token, only the options can be at fault, and no row should take the blame.
    engine.encode([0], **for_token_ids(options))
    for row in rows:
        try:
            asked = row if system is None else template.with_system(row, system)
            ids = _fitted(engine, template.prompt_ids(asked), options)
        except BadRow as fault:
            if tally is None:
                raise fault.at(row.place) from None
            tally.drop(row.place, fault)
            continue
        if tally:
            tally.keep(row.place)
        yield row, ids


def check_template_mode(engine: Engine, options: Mapping[str, Any]) -> None:
    """Warn if the drafter was trained in another template mode, which token ids do not show."""
    if engine.origin:
        engine.origin.check_mode(template_arguments(options))


def for_token_ids(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are left once the template has been applied."""
    return {name: value for name, value in options.items() if name not in TEMPLATE_OPTIONS}


def _fitted(engine: Engine, ids: list[int], options: Mapping[str, Any]) -> list[int]:
    try:
        return engine.encode(ids, **for_token_ids(options))
    except SpecjaxError as error:
        raise BadRow("leaves no room for the reply", f"as follows. {error}") from None
