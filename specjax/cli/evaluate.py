"""`specjax eval`."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from specjax.cli.flags import DEFAULT_TARGET, PARSING, SharedFlags, flag, open_engine
from specjax.cli.recipes import read_recipe
from specjax.cli.rows import encode_rows, for_token_ids
from specjax.cli.terminal import printable, write
from specjax.data import Tally, read_prompts
from specjax.errors import SpecjaxError
from specjax.evaluation.speed import Summary, run_pairs, summarise
from specjax.machine import device_name
from specjax.options import is_whole

logger = logging.getLogger(__name__)

SUMMARY = "Measure tokens per round, and speed against plain decoding."
_DEFAULTS: dict[str, Any] = {"limit": 20, "max_new_tokens": 128, "temperature": 0.0, "seed": 0}


@dataclasses.dataclass
class Flags(SharedFlags):
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    prompts: Annotated[
        tyro.conf.UseAppendAction[list[list[str]]],
        flag("FILE ..."),
    ] = dataclasses.field(default_factory=list)
    """Files, folders or hub data sets of prompts, each reported apart."""
    limit: Annotated[int | None, flag("N")] = None
    """Use the first N usable prompts of each file (default: 20); 0 uses all."""


def run(arguments: Sequence[str]) -> None:
    description = f"{SUMMARY} By default: greedy, at most 128 new tokens, seed 0."
    flags = tyro.cli(
        Flags, prog="specjax eval", description=description, args=arguments, config=PARSING
    )
    files = [name for group in flags.prompts for name in group]
    given = flags.given() | ({"prompts": files} if files else {})
    given |= {} if flags.limit is None else {"limit": flags.limit}
    known = [f.name for f in dataclasses.fields(Flags) if f.name not in ("recipe", "json")]
    settings: dict[str, Any] = (
        _DEFAULTS | ({} if flags.recipe is None else read_recipe(flags.recipe, known)) | given
    )

    files, limit = settings.pop("prompts", []), settings.pop("limit")
    files = [files] if isinstance(files, str) else files
    if not files or not isinstance(files, list) or not all(isinstance(f, str) for f in files):
        raise SpecjaxError("Name the files of prompts to measure on: --prompts FILE.")
    if not is_whole(limit, 0, 2**31):
        raise SpecjaxError(f"limit must be a whole number, or 0 for all, not {limit!r}.")
    tallies = {name: Tally() for name in files}
    streams = {name: read_prompts(name, tally) for name, tally in tallies.items()}
    # Reading one row of each refuses a wrong file before the model loads.
    streams = {name: itertools.chain([next(rows)], rows) for name, rows in streams.items()}
    if settings["temperature"] == 0 and (unused := settings.keys() & {"top_k", "top_p", "min_p"}):
        logger.warning("Greedy decoding has no use for %s: set --temperature.", min(unused))
    engine, options = open_engine(settings)
    sets = {}
    for name, tally in tallies.items():
        prompts = encode_rows(engine, streams[name], options, tally)
        sets[name] = list(itertools.islice(prompts, limit or None))
        if not tally.kept:
            raise tally.nothing_kept(name)
        if tally.dropped:
            logger.warning("%s", "\n".join([f"Some of {name} is left out.", *tally.lines()]))

    plain, pairs = engine.with_drafter(None), {}
    unseeded = {name: value for name, value in for_token_ids(options).items() if name != "seed"}
    for name, prompts in sets.items():
        logger.info("Measuring on %s", name)
        pairs[name] = run_pairs(engine, plain, prompts, options["seed"], unseeded)
    summaries = {name: summarise(found) for name, found in pairs.items()}
    total = summarise([pair for found in pairs.values() for pair in found])

    setup = {
        "target": settings.get("target", DEFAULT_TARGET),
        "drafter": settings.get("drafter", "auto"),
        "nodes": engine.nodes,
        "dtype": engine.dtype,
        "kernels": engine.kernels,
        "device": device_name(),
    }
    if flags.json:
        by_file = {name: dataclasses.asdict(summary) for name, summary in summaries.items()}
        report = {**setup, "options": options, **dataclasses.asdict(total), "files": by_file}
        write(json.dumps(report) + "\n")
    else:
        lines = [", ".join(f"{name} {value}" for name, value in (setup | options).items())]
        rows = [(Path(name).name, summary) for name, summary in summaries.items()]
        lines += _table(rows + [("all", total)] * (len(rows) > 1))
        lines += [f"Compilation took {total.compile_seconds:.1f} s and is not counted."]
        write(printable("\n".join(lines)) + "\n")


def _table(rows: Sequence[tuple[str, Summary]]) -> list[str]:
    def shown(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    cells = [
        ("prompts", "tokens/round", "tokens/s", "plain", "speed-up", "with prefill", "same text")
    ]
    cells += [
        (
            name,
            shown(summary.tokens_per_round, 2),
            shown(summary.tokens_per_second, 1),
            shown(summary.plain_tokens_per_second, 1),
            shown(summary.speedup, 2),
            shown(summary.end_to_end_speedup, 2),
            f"{summary.same_as_plain} of {summary.prompts}",
        )
        for name, summary in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
