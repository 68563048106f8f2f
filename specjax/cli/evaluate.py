"""`specjax eval`."""

import dataclasses
import functools
import importlib.metadata
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import jax
import tyro

from specjax.cli.eval_plan import Plan, read_plan
from specjax.cli.flags import (
    DEFAULT_TARGET,
    PARSING,
    SharedFlags,
    drafter_argument,
    flag,
    open_engine,
)
from specjax.cli.prompt_sets import choose, later_turn, open_set
from specjax.cli.recipes import read_recipe
from specjax.cli.rows import for_token_ids
from specjax.cli.terminal import write
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation import sheets, store
from specjax.evaluation.breakdown import break_down
from specjax.evaluation.publish import FORMAT, publish
from specjax.evaluation.sharing import sharing_weights
from specjax.evaluation.sweep import Sweep
from specjax.evaluation.widths import memory_by_width
from specjax.machine import device_name

logger = logging.getLogger(__name__)

SUMMARY = "Measure tokens per round, and speed against plain decoding."
_Item = TypeVar("_Item")
_Several = tyro.conf.UseAppendAction[tuple[list[_Item], ...]]


@dataclasses.dataclass
class Flags(SharedFlags):
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    prompts: Annotated[_Several[str], flag("FILE ...")] = ()
    """Files, folders or hub data sets of prompts, each reported apart."""
    benchmarks: Annotated[_Several[str], flag("NAME[=PATH] ...")] = ()
    """In the papers' wording, from the hub or a local copy: gsm8k, math500, aime24, aime25,
    humaneval, mbpp, livecodebench, swe-bench, mt-bench, alpaca, longbench-v2."""
    limit: Annotated[int | None, flag("N")] = None
    """Use the first N usable prompts of each set (default: 20); 0 uses all."""
    shuffle: Annotated[bool, flag()] = False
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
    chimeras: Annotated[bool, flag()] = False
    """Also give the share of draft nodes that mix two futures, from a pass that is not timed."""
    lengths: Annotated[_Several[int], flag("N ...")] = ()
    """The upper ends of the groups of prompt lengths, in tokens (default: powers of two)."""
    average: Annotated[Literal["pooled", "replies"] | None, flag("pooled|replies")] = None
    """What the table of methods shows: ratios of sums (the default), or means over replies."""
    details: Annotated[bool, flag()] = False
    """Print every table: by set, category, turn, length and position."""
    out: Annotated[str | None, flag("DIR")] = None
    """Write JSON, CSV, Markdown and plots here. A second run measures only what is missing."""
    plots: Annotated[Literal["png", "svg", "pdf"] | None, flag("png|svg|pdf")] = None
    """The plots' format (default: png)."""

    def given(self) -> dict[str, Any]:
        given, shared = super().given(), vars(SharedFlags())
        for name in (name for name in SETTINGS if name not in shared):
            value = getattr(self, name)
            if isinstance(value, tuple) and [] in value:
                raise SpecjaxError(f"--{name.replace('_', '-')} needs one value or more.")
            if isinstance(value, tuple) and value:
                given[name] = list(itertools.chain(*value))
            elif value is not None and value is not False and value != ():
                given[name] = value
        return given


SETTINGS = [f.name for f in dataclasses.fields(Flags) if f.name not in ("recipe", "json")]


def run(arguments: Sequence[str]) -> None:
    description = f"{SUMMARY} By default: greedy, at most 128 new tokens, seed 0."
    flags = tyro.cli(
        Flags, prog="specjax eval", description=description, args=arguments, config=PARSING
    )
    if flags.recipe and flags.recipe.replace(".", "").isdigit():
        raise SpecjaxError(
            f"{flags.recipe} is left over. Several values go under --budgets, --temperatures or "
            "--batch-sizes."
        )
    recipe = {} if flags.recipe is None else read_recipe(flags.recipe, [*SETTINGS, "methods"])
    plan = read_plan(recipe, flags.given())
    report = measure(plan)
    # A single cell's figures also stand at the top.
    report |= report["cells"][0] if len(report["cells"]) == 1 else {}
    write(json.dumps(report) + "\n" if flags.json else sheets.as_text(report, plan.details))
    if plan.out and jax.process_index() == 0:
        publish(report, plan.out, plan.plots)


def measure(plan: Plan) -> dict[str, Any]:
    folder = plan.out and plan.out / "measurements"
    opened = {
        name: open_set(path, benchmark) for name, (path, benchmark, _) in plan.sources.items()
    }
    if folder and jax.process_index() == 0:
        store.make_folder(folder)
    engines, options = _open_engines(plan)
    plain = engines[0].with_drafter(None)
    sets = {
        name: choose(engines[0], name, opened[name], options, source.limit, shuffle=plan.shuffle)
        for name, source in plan.sources.items()
    }
    for (name, prompts), batch in itertools.product(sets.items(), plan.batch_sizes):
        if len(prompts) < batch:
            logger.warning(
                "%s has %d prompts, which fill no batch of %d.", name, len(prompts), batch
            )
    report = _setup(plan, plain, options)
    report["sets"] = {
        name: {**source._asdict(), "prompts": len(sets[name]), "dropped": opened[name][1].dropped}
        for name, source in plan.sources.items()
    }

    arms = [(engine, arm.settings) for engine, arm in zip(engines, plan.arms, strict=True)]
    sweep, cells = Sweep(plain, arms, folder, counts_chimeras=plan.chimeras), []
    encode = functools.partial(later_turn, plain, options)
    for temperature, batch in itertools.product(plan.temperatures, plan.batch_sizes):
        own, found = for_token_ids(options) | {"temperature": temperature}, {}
        for name, prompts in sets.items():
            logger.info("Measuring on %s, temperature %g, batch %d", name, temperature, batch)
            found[name] = sweep.run(prompts, own, batch, encode)
        for index, (arm, engine) in enumerate(zip(plan.arms, engines, strict=True)):
            drafter, measured = arm.settings["drafter"], {k: v[index] for k, v in found.items()}
            setting = {
                "method": arm.method,
                "drafter": drafter if drafter[1:] else drafter[0],
                "budget": arm.settings["nodes"],
                "nodes": engine.nodes,
                "drafting": {
                    name: value for name, value in arm.drafting.items() if name != "nodes"
                },
                "temperature": temperature,
                "batch_size": batch,
            }
            cells.append(setting | break_down(measured, plan.lengths, chimeras=plan.chimeras))
    if sweep.reused:
        logger.info("Measured %d replies, and found %d in %s", sweep.measured, sweep.reused, folder)
    if plan.out:
        report["memory"] = memory_by_width(plain, [engine.nodes for engine in engines])
    return report | {"cells": cells}


def _open_engines(plan: Plan) -> tuple[list[Engine], dict[str, Any]]:
    """An engine for each arm, and the options."""
    first, *others = plan.arms
    engine, options = open_engine(
        plan.shared | first.settings | {"temperature": plan.temperatures[0]}
    )
    engines, first_of = [engine], {tuple(first.settings["drafter"]): engine}
    for arm in others:
        try:
            engine = engine.with_drafter(drafter_argument(arm.settings), **arm.drafting)
        except SpecjaxError as error:
            raise SpecjaxError(f"Method {arm.method}: {error}") from None
        earlier = first_of.setdefault(tuple(arm.settings["drafter"]), engine)
        if earlier is not engine and arm.settings["nodes"] != "auto":
            engine = sharing_weights(engine, earlier)
        engines.append(engine)
    if plan.chimeras and not all(engine.nodes for engine in engines):
        raise SpecjaxError("Plain decoding drafts no chimeras. Name a drafter, or leave them out.")
    for engine in engines:
        if engine._origin:
            engine._origin.check_mode(options.get("chat_template_kwargs", {}))
    return engines, options


def _setup(plan: Plan, plain: Engine, options: Mapping[str, Any]) -> dict[str, Any]:
    resolved, varied = plain._resolve(options), ["temperature"] * (len(plan.temperatures) > 1)
    # A checkpoint's own filters change a sampled result, so they are reported like given ones.
    filters = ("top_k", "top_p", "min_p") * any(plan.temperatures)
    options = {name: getattr(resolved, name) for name in filters} | dict(options)
    return {
        "format": FORMAT,
        "target": plan.shared.get("target", DEFAULT_TARGET),
        "dtype": plain.dtype,
        "kernels": plain.kernels,
        "device": device_name(),
        **({"mesh": _spelled(plain.mesh.shape)} if plain.mesh else {}),
        "thinking": plain._model.tokenizer.thinks(resolved.chat_template_kwargs),
        "options": {name: value for name, value in options.items() if name not in varied},
        "shuffle": plan.shuffle,
        "average": plan.average,
        "versions": {"specjax": importlib.metadata.version("specjax"), "jax": jax.__version__},
    }


def _spelled(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items())
