"""The prompts that a measurement runs on: opened before a model loads, and chosen after."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from specjax.data import Reading, Row, Tally, read_prompts
from specjax.data.benchmarks import read_benchmark
from specjax.engine import Engine
from specjax.evaluation.rows import encode_rows, with_ids

logger = logging.getLogger(__name__)

Opened = tuple[Iterator[Row], Tally]


def open_set(
    path: str | None, benchmark: str | None = None, reading: Reading | None = None
) -> Opened:
    """Reads one row, which refuses a wrong file before a model loads."""
    tally = Tally()
    if benchmark:
        rows = read_benchmark(benchmark, path, tally)
    else:
        rows = read_prompts(path or "", tally, reading)
    return itertools.chain([next(rows)], rows), tally


def open_prompts(files: Sequence[str]) -> dict[str, Opened]:
    return {name: open_set(name) for name in files}


def choose(
    engine: Engine,
    name: str,
    opened: Opened,
    options: Mapping[str, Any],
    limit: int,
    *,
    shuffle: bool = False,
) -> list[tuple[Row, list[int]]]:
    """The first `limit` usable rows, or all for 0, with their ids."""
    rows, tally = opened
    encoded = with_ids(engine, _shuffled(rows) if shuffle else rows, options, tally)
    # A first turn's text is only needed again in a second turn, and it may take megabytes.
    chosen = [
        (row if row.follow_ups else row._replace(prompt=""), ids)
        for row, ids in itertools.islice(encoded, limit or None)
    ]
    if not tally.kept:
        raise tally.nothing_kept(name)
    if tally.dropped:
        logger.warning("%s", "\n".join([f"Some of {name} is left out.", *tally.lines()]))
    return chosen


def first_prompts(
    engine: Engine, streams: Mapping[str, Opened], options: Mapping[str, Any], limit: int
) -> dict[str, list[list[int]]]:
    """The first `limit` usable prompts of each file, or all for 0, as token ids."""
    return {
        name: [ids for _, ids in choose(engine, name, opened, options, limit)]
        for name, opened in streams.items()
    }


def later_turn(engine: Engine, options: Mapping[str, Any], row: Row) -> list[int] | None:
    """Tokenize a later turn. Warns and returns None if the answers so far leave it no room."""
    ids = next(encode_rows(engine, [row], options, tally := Tally()), None)
    if ids is None:
        logger.warning("A later turn is left out.%s", tally.lines()[1].partition(":")[2])
    return ids


def _shuffled(rows: Iterable[Row]) -> list[Row]:
    """Shuffle as `datasets` does with seed 0, from which the papers take their subsets."""
    rows = list(rows)
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
