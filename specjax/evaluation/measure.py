"""Runs the plan of `specjax eval`: loads the engines and prompts, and measures every cell."""

import functools
import importlib.metadata
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import jax

from specjax.data import Tally
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation import store, verdict
from specjax.evaluation.breakdown import break_down
from specjax.evaluation.engines import drafter_argument, open_engine, undisturbed
from specjax.evaluation.paired import add_differences
from specjax.evaluation.plan import Arm, EvalPlan
from specjax.evaluation.prompt_sets import choose, later_turn, open_set
from specjax.evaluation.publish import FORMAT, MEASUREMENTS, check_folder
from specjax.evaluation.rows import check_template_mode, for_token_ids
from specjax.evaluation.sweep import Sweep
from specjax.evaluation.widths import memory_by_width
from specjax.machine import device_name
from specjax.serving.options import DEFAULT_TARGET, check_options

logger = logging.getLogger(__name__)


def measure(plan: EvalPlan) -> dict[str, Any]:
    folder = plan.out and plan.out / MEASUREMENTS
    opened = {
        name: open_set(path, benchmark, plan.reading)
        if path or benchmark
        else (iter(plan.listed), Tally())
        for name, (path, benchmark, _) in plan.sources.items()
    }
    if plan.out and folder and jax.process_index() == 0:
        check_folder(plan.out, plan.plots)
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

    arms = list(zip(engines, plan.arms, strict=True))
    keyed = [(engine, arm.settings if arm.given is None else None) for engine, arm in arms]
    sweep, cells, verdicts = Sweep(plain, keyed, folder, counts_chimeras=plan.chimeras), [], []
    encode = functools.partial(later_turn, plain, options)
    for temperature, batch in itertools.product(plan.temperatures, plan.batch_sizes):
        own, found = for_token_ids(options) | {"temperature": temperature}, {}
        for name, prompts in sets.items():
            logger.info("Measuring on %s, temperature %g, batch %d", name, temperature, batch)
            found[name] = sweep.run(prompts, own, batch, encode)
        measured = [{name: each[at] for name, each in found.items()} for at in range(len(arms))]
        block = [
            _setting(engine, arm)
            | {"temperature": temperature, "batch_size": batch}
            | break_down(of_arm, plan.lengths, chimeras=plan.chimeras)
            for (engine, arm), of_arm in zip(arms, measured, strict=True)
        ]
        add_differences(block, measured)
        verdicts.append(verdict.verdict(block, measured))
        cells += block
    if sweep.reused:
        logger.info("Measured %d replies, and found %d in %s", sweep.measured, sweep.reused, folder)
    if plan.out:
        report["memory"] = memory_by_width(plain, [engine.nodes for engine in engines])
    report |= {"verdict": verdict.as_lines(verdicts), "verdicts": verdicts, "cells": cells}
    return report | (cells[0] if len(cells) == 1 else {})  # A single cell also stands at the top.


def _setting(engine: Engine, arm: Arm) -> dict[str, Any]:
    drafter, adapts = arm.settings["drafter"], engine.scheduler.controller or not engine.nodes
    return {
        "method": arm.method,
        "drafter": drafter if drafter[1:] else drafter[0],
        **({} if arm.given is None else {"is_object": True}),
        "budget": arm.settings.get("nodes", "auto" if adapts else engine.nodes),
        "nodes": engine.nodes,
        "drafting": {name: value for name, value in arm.drafting.items() if name != "nodes"},
    }


def _open_engines(plan: EvalPlan) -> tuple[list[Engine], dict[str, Any]]:
    """An engine for each arm, and the options."""
    first, shared = plan.arms[0], plan.shared | {"temperature": plan.temperatures[0]}
    loads_first = not plan.engine and first.given is None
    if plan.engine:
        base, options = plan.engine, check_options({k: shared[k] for k in shared if k != "target"})
    else:
        base, options = open_engine(shared | (first.settings if loads_first else {"drafter": None}))
    base, engines, first_of = undisturbed(base), [], {}
    for arm in plan.arms:
        engine = base if loads_first and arm is first else _with_arm(base, arm)
        if arm.given is None:
            earlier = first_of.setdefault(tuple(arm.settings["drafter"]), engine)
            if earlier is not engine and arm.settings["nodes"] != "auto":
                engine = sharing_weights(engine, earlier)
        engines.append(engine)
    if plan.chimeras and not all(engine.nodes for engine in engines):
        raise SpecjaxError("Plain decoding drafts no chimeras. Name a drafter, or leave them out.")
    for engine in engines:
        check_template_mode(engine, options)
    return engines, options


def _with_arm(base: Engine, arm: Arm) -> Engine:
    if isinstance(arm.given, Engine):
        return undisturbed(arm.given)
    drafter = drafter_argument(arm.settings) if arm.given is None else arm.given
    try:
        return base.with_drafter(drafter, **arm.drafting)
    except SpecjaxError as error:
        raise SpecjaxError(f"Method {arm.method}: {error}") from None


def sharing_weights(engine: Engine, earlier: Engine) -> Engine:
    """Reuse the equal arrays of an earlier drafter, so that its budgets hold one copy of them."""
    (own, structure), theirs = jax.tree.flatten(engine.drafter), jax.tree.leaves(earlier.drafter)
    if not own or len(own) != len(theirs):
        return engine
    leaves = [
        old if jax.typeof(old) == jax.typeof(new) and (old == new).all() else new
        for old, new in zip(theirs, own, strict=True)
    ]
    return Engine(engine.model, jax.tree.unflatten(structure, leaves), engine.origin)


def _setup(plan: EvalPlan, plain: Engine, options: Mapping[str, Any]) -> dict[str, Any]:
    resolved, varied = plain.resolve(options), ["temperature"] * (len(plan.temperatures) > 1)
    # A checkpoint's own filters change a sampled result, so they are reported like given ones.
    filters = ("top_k", "top_p", "min_p") * any(plan.temperatures)
    options = {name: getattr(resolved, name) for name in filters} | dict(options)
    mesh = plain.mesh and ",".join(f"{axis}={size}" for axis, size in plain.mesh.shape.items())
    return {
        "format": FORMAT,
        "target": plan.shared.get("target", DEFAULT_TARGET),
        "dtype": plain.dtype,
        **({"quantize": plain.model.quantize} if plain.model.quantize else {}),
        "kernels": plain.kernels,
        "device": device_name(),
        **({"mesh": mesh} if mesh else {}),
        "thinking": plain.model.tokenizer.thinks(resolved.chat_template_kwargs),
        "options": {name: value for name, value in options.items() if name not in varied},
        "shuffle": plan.shuffle,
        "average": plan.average,
        "versions": {"specjax": importlib.metadata.version("specjax"), "jax": jax.__version__},
    }
