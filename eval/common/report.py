"""What every benchmark prints: tables, verdicts and errors."""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import tyro

from specjax import SpecjaxError
from specjax.cli.terminal import printable

Row = dict[str, Any]
"""A row of a table: each cell under its column's title."""


def print_table(rows: Iterable[Row]) -> None:
    """Print each row as soon as it is measured. The first row sets the titles and the widths."""
    widths: list[int] = []
    for row in rows:
        cells = [str(cell) for cell in row.values()]
        if not widths:
            widths = [max(len(title), len(str(cell)), 9) for title, cell in row.items()]
            print(*map(str.rjust, row, widths), sep="  ")
        print(*map(str.rjust, cells, widths), sep="  ", flush=True)


def verdict(name: str, error: float, limit: float) -> bool:
    """Print whether an error against a reference is within its limit. NaN is not."""
    passed = error <= limit
    print(f"{'ok' if passed else 'MISMATCH':8} {error:8.2g} (limit {limit:g})  {name}", flush=True)
    return passed


def run(main: Callable[..., Any] | dict[str, Any], description: str | None) -> NoReturn:
    """Call `main`, or one of several subcommands, with the command line, and exit as it says."""
    parse: Any = tyro.extras.subcommand_cli_from_dict if isinstance(main, dict) else tyro.cli
    try:
        sys.exit(parse(main, description=description))
    except SpecjaxError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
