"""`specjax eval`."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import jax
import tyro

from specjax.cli.flags import DECODING_FILES, Switch, flag, parse, spelled
from specjax.cli.process import keep_compiled_programs
from specjax.cli.recipes import read_recipe
from specjax.cli.terminal import write
from specjax.errors import SpecjaxError
from specjax.evaluation import sheets
from specjax.evaluation.measure import measure
from specjax.evaluation.plan import read_plan
from specjax.evaluation.publish import publish
from specjax.settings import ranges

SUMMARY = "Measure tokens per round, and speed against plain decoding."
_Item = TypeVar("_Item")
_Several = tyro.conf.UseAppendAction[tuple[list[_Item], ...]]


@dataclasses.dataclass
class Flags:
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    prompts: Annotated[_Several[str], flag("FILE ...")] = ()
    """Files, folders or hub data sets of prompts, each reported apart."""
    benchmarks: Annotated[_Several[str], flag("NAME[=PATH] ...")] = ()
    """In the papers' wording, from the hub or a local copy: gsm8k, math500, aime24, aime25,
    humaneval, mbpp, livecodebench, swe-bench, mt-bench, alpaca, longbench-v2."""
    limit: Annotated[int | None, flag("N")] = None
    """Use the first N usable prompts of each set (default: 20); 0 uses all."""
    shuffle: Switch = False
    """Take them from the shuffle that the papers use."""
    drafters: Annotated[_Several[str], flag("DRAFTER ...")] = ()
    """Several drafters, each measured apart. A run has every combination of these four lists."""
    budgets: Annotated[_Several[int | Literal["auto"]], flag("N ...")] = ()
    """Several values of --nodes."""
    temperatures: Annotated[_Several[float], flag("X ...")] = ()
    """Several values of --temperature."""
    batch_sizes: Annotated[_Several[int], flag("N ...")] = ()
    """Several values of --batch-size."""
    batch_size: Annotated[int | None, flag("N")] = None
    """Requests that decode together (default: 1)."""
    chimeras: Switch = False
    """Also give the share of draft nodes that mix two futures, from a pass that is not timed."""
    lengths: Annotated[_Several[int], flag("N ...")] = ()
    """The upper ends of the groups of prompt lengths, in tokens (default: powers of two)."""
    average: Annotated[Literal["pooled", "replies"] | None, flag("pooled|replies")] = None
    """What the table of methods shows: ratios of sums (the default), or means over replies."""
    details: Switch = False
    """Print every table: by set, category, turn, length and position."""
    out: Annotated[str | None, flag("DIR")] = None
    """Write JSON, CSV, Markdown and plots here. A second run measures only what is missing."""
    plots: Annotated[Literal["png", "svg", "pdf"] | None, flag("png|svg|pdf")] = None
    """The plots' format (default: png)."""
    json: Switch = False
    """Print JSON."""

    def given(self) -> dict[str, Any]:
        given = {}
        for name in _OWN:
            value = getattr(self, name)
            if isinstance(value, tuple) and [] in value:
                raise SpecjaxError(f"{spelled(name)} needs one value or more.")
            if isinstance(value, tuple) and value:
                given[name] = list(itertools.chain(*value))
            elif value is not None and value is not False and value != ():
                given[name] = value
        return given


_OWN = [f.name for f in dataclasses.fields(Flags) if f.name not in ("recipe", "json")]
_SHARED = [name for group in DECODING_FILES.values() for name in ranges(group)]
SETTINGS = [name for name in (*_SHARED, *_OWN) if name != "logprobs"]


def run(arguments: Sequence[str]) -> None:
    description = f"{SUMMARY} By default: greedy, at most 128 new tokens, seed 0."
    flags, given = parse("eval", description, arguments, Flags, DECODING_FILES)
    if flags.recipe and flags.recipe.replace(".", "").isdigit():
        raise SpecjaxError(
            f"{flags.recipe} is left over. Several values go under --budgets, --temperatures or "
            "--batch-sizes."
        )
    recipe = {} if flags.recipe is None else read_recipe(flags.recipe, [*SETTINGS, "methods"])
    plan = read_plan(recipe, given | flags.given())
    keep_compiled_programs()
    report = measure(plan)
    # A single cell's figures also stand at the top.
    report |= report["cells"][0] if len(report["cells"]) == 1 else {}
    write(json.dumps(report) + "\n" if flags.json else sheets.as_text(report, plan.details))
    if plan.out and jax.process_index() == 0:
        publish(report, plan.out, plan.plots)
