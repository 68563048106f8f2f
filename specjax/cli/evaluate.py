"""`specjax eval`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Annotated

import jax
import tyro

from specjax.cli.flags import DECODING_FILES, Switch, flag, parse
from specjax.cli.recipes import read_recipe
from specjax.cli.terminal import write
from specjax.drafters.options import BUDGET
from specjax.errors import SpecjaxError
from specjax.evaluation import sheets
from specjax.evaluation.measure import measure
from specjax.evaluation.plan import read_plan
from specjax.evaluation.publish import PLOT_FORMATS, publish
from specjax.serving.options import BATCH_SIZE, Options
from specjax.settings import SWITCH, list_of, named, one_of, ranges, whole

_TEMPERATURE = ranges(Options)["temperature"]


@dataclasses.dataclass
class Flags:
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    json: Switch = False
    """Print JSON."""


@dataclasses.dataclass(frozen=True)
class EvalOptions:
    """What to measure, and what to report."""

    prompts: Annotated[tuple[str, ...], list_of(named("FILE"), "names")] = ()
    """Files, folders or hub data sets of prompts, each reported apart."""
    benchmarks: Annotated[tuple[str, ...], list_of(named("NAME[=PATH]"), "names")] = ()
    """In the papers' wording, from the hub or a local copy: gsm8k, math500, aime24, aime25,
    humaneval, mbpp, livecodebench, swe-bench, mt-bench, alpaca, longbench-v2."""
    limit: Annotated[int | None, whole(0)] = None
    """Use the first N usable prompts of each set (default: 20); 0 uses all."""
    shuffle: Annotated[bool, SWITCH] = False
    """Take the prompts from the shuffle that the papers use."""
    drafters: Annotated[tuple[str, ...], list_of(named("DRAFTER"), "names")] = ()
    """Several drafters, each measured apart. A run has every combination of these four lists."""
    budgets: Annotated[tuple[int | str, ...], list_of(BUDGET, "values of nodes")] = ()
    """Several values of --nodes."""
    temperatures: Annotated[tuple[float, ...], list_of(_TEMPERATURE, "temperatures")] = ()
    """Several values of --temperature."""
    batch_sizes: Annotated[tuple[int, ...], list_of(BATCH_SIZE, "batch sizes")] = ()
    """Several values of --batch-size."""
    batch_size: Annotated[int | None, BATCH_SIZE] = None
    """Requests that decode together (default: 1)."""
    chimeras: Annotated[bool, SWITCH] = False
    """Also give the share of draft nodes that mix two futures, from a pass that is not timed."""
    lengths: Annotated[tuple[int, ...], list_of(whole(1), "whole numbers, at least 1")] = ()
    """The upper ends of the groups of prompt lengths, in tokens (default: powers of two)."""
    average: Annotated[str | None, one_of("pooled", "replies")] = None
    """What the table of methods shows: ratios of sums (the default), or means over replies."""
    details: Annotated[bool, SWITCH] = False
    """Print every table: by set, category, turn, length and position."""
    out: Annotated[str | None, named("DIR")] = None
    """Write JSON, CSV, Markdown and plots here. A second run measures only what is missing."""
    plots: Annotated[str | None, one_of(*PLOT_FORMATS)] = None
    """The plots' format (default: png)."""


GROUPS = {"evaluation": EvalOptions, **DECODING_FILES}
SETTINGS = [name for group in GROUPS.values() for name in ranges(group) if name != "logprobs"]


def run(arguments: Sequence[str], summary: str) -> None:
    description = f"{summary} By default: greedy, at most 128 new tokens, seed 0."
    flags, given = parse("eval", description, arguments, Flags, GROUPS)
    if flags.recipe and flags.recipe.replace(".", "").isdigit():
        raise SpecjaxError(
            f"{flags.recipe} is left over. Several values go under --budgets, --temperatures or "
            "--batch-sizes."
        )
    recipe = {} if flags.recipe is None else read_recipe(flags.recipe, [*SETTINGS, "methods"])
    plan = read_plan(recipe, given)
    report = measure(plan)
    write(json.dumps(report) + "\n" if flags.json else sheets.as_text(report, plan.details))
    if plan.out and jax.process_index() == 0:
        publish(report, plan.out, plan.plots)
