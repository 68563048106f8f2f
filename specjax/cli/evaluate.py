"""`specjax eval`."""

import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from specjax.cli.flags import DEFAULT_TARGET, PARSING, SharedFlags, drafter_names, flag, open_engine
from specjax.cli.recipes import read_recipe
from specjax.cli.rows import encode_rows, for_token_ids
from specjax.cli.terminal import printable, write
from specjax.data import Row, Tally, read_prompts
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation import chimeras, intervals
from specjax.evaluation.report import shown
from specjax.evaluation.speed import Pair, run_pairs, summarise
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
    chimeras: Annotated[bool, flag()] = False
    """Also give the share of draft nodes that mix two futures, from a pass that is not timed."""


def run(arguments: Sequence[str]) -> None:
    description = f"{SUMMARY} By default: greedy, at most 128 new tokens, seed 0."
    flags = tyro.cli(
        Flags, prog="specjax eval", description=description, args=arguments, config=PARSING
    )
    files = [name for group in flags.prompts for name in group]
    given = flags.given() | ({"prompts": files} if files else {})
    given |= {} if flags.limit is None else {"limit": flags.limit}
    given |= {"chimeras": True} if flags.chimeras else {}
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
    if not isinstance(counts_chimeras := settings.pop("chimeras", False), bool):
        raise SpecjaxError(f"chimeras must be true or false, not {counts_chimeras!r}.")
    streams = open_prompts(files)
    unused = settings.keys() & {"top_k", "top_p", "min_p", "noise_aware"}
    if settings["temperature"] == 0 and unused:
        logger.warning("Greedy decoding has no use for %s: set --temperature.", min(unused))
    if settings.get("mode_switch", 1) != 1:
        logger.warning("eval runs one request at a time, so a mode_switch above 1 has no effect.")
    engine, options = open_engine(settings)
    if counts_chimeras and not engine.nodes:
        raise SpecjaxError("Plain decoding drafts no chimeras. Name a drafter, or leave them out.")
    sets = first_prompts(engine, streams, options, limit)

    plain, pairs = engine.with_drafter(None), {}
    unseeded = {name: value for name, value in for_token_ids(options).items() if name != "seed"}
    for name, prompts in sets.items():
        logger.info("Measuring on %s", name)
        pairs[name] = run_pairs(engine, plain, prompts, options["seed"], unseeded)
    summaries = {name: _figures(found) for name, found in pairs.items()}
    total = _figures([pair for found in pairs.values() for pair in found])
    if counts_chimeras:
        counts = {}
        for name, prompts in sets.items():
            logger.info("Counting chimeras on %s", name)
            counts[name] = chimeras.Count.pooled(
                chimeras.in_answer(engine, prompt, reply.tokens, reply.seed, **unseeded)
                for prompt, (reply, _) in zip(prompts, pairs[name], strict=True)
            )
            summaries[name]["chimera_rate"] = counts[name].rate
        total["chimera_rate"] = chimeras.Count.pooled(counts.values()).rate

    setup = {
        "target": settings.get("target", DEFAULT_TARGET),
        "drafter": names if (names := drafter_names(settings))[1:] else names[0],
        "nodes": engine.nodes,
        "dtype": engine.dtype,
        "kernels": engine.kernels,
        "device": device_name(),
    }
    if flags.json:
        report = {**setup, "options": options, **total, "files": summaries}
        write(json.dumps(report) + "\n")
    else:
        lines = [", ".join(f"{name} {value}" for name, value in (setup | options).items())]
        rows = [(Path(name).name, summary) for name, summary in summaries.items()]
        lines += _table(rows + [("all", total)] * (len(rows) > 1))
        lines += [f"Compilation took {total['compile_seconds']:.1f} s and is not counted."]
        write(printable("\n".join(lines)) + "\n")


def open_prompts(files: Sequence[str]) -> dict[str, tuple[Iterator[Row], Tally]]:
    """Reads one row of each file, which refuses a wrong one before a model loads."""
    streams = {}
    for name in files:
        rows = read_prompts(name, tally := Tally())
        streams[name] = itertools.chain([next(rows)], rows), tally
    return streams


def first_prompts(
    engine: Engine,
    streams: Mapping[str, tuple[Iterator[Row], Tally]],
    options: Mapping[str, Any],
    limit: int,
) -> dict[str, list[list[int]]]:
    """The first `limit` usable prompts of each file, or all for 0, as token ids."""
    sets = {}
    for name, (rows, tally) in streams.items():
        sets[name] = list(
            itertools.islice(encode_rows(engine, rows, options, tally), limit or None)
        )
        if not tally.kept:
            raise tally.nothing_kept(name)
        if tally.dropped:
            logger.warning("%s", "\n".join([f"Some of {name} is left out.", *tally.lines()]))
    return sets


def _figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    estimate = intervals.tokens_per_round([pair.drafted.rounds for pair in pairs])
    return dataclasses.asdict(summarise(pairs)) | {"tokens_per_round_interval": estimate.interval}


def _table(rows: Sequence[tuple[str, Mapping[str, Any]]]) -> list[str]:
    titles = ["prompts", "tokens/round [95%]", "tokens/s", "plain", "speed-up", "with prefill"]
    has_chimeras = "chimera_rate" in rows[0][1]
    cells = [[*titles, "same text", *["chimeras"] * has_chimeras]]
    cells += [
        [
            name,
            shown(found["tokens_per_round"], ".2f", found["tokens_per_round_interval"]),
            shown(found["tokens_per_second"], ".1f"),
            shown(found["plain_tokens_per_second"], ".1f"),
            shown(found["speedup"], ".2f"),
            shown(found["end_to_end_speedup"], ".2f"),
            f"{found['same_as_plain']} of {found['prompts']}",
            *[shown(found.get("chimera_rate"), ".1%")] * has_chimeras,
        ]
        for name, found in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
