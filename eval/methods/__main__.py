"""Train the drafters of a recipe, and compare its methods in one table.

A second run in the same folder does only what is missing.
"""

import dataclasses
import itertools
import sys
from pathlib import Path
from typing import Any, Literal

import tyro

import specjax
from eval.methods.gains import plot_gains
from eval.methods.mfd_ubtree import MFDUBTree
from specjax.cli.process import prepare_for_training
from specjax.cli.progress import progress_bar, progress_on_stderr
from specjax.cli.recipes import read_recipe
from specjax.cli.terminal import printable, write
from specjax.drafters.kinds import add_trainable
from specjax.evaluation import report, store
from specjax.evaluation.comparison import Grid, MethodStudy, write_table
from specjax.evaluation.experiment import SECTIONS, read_experiment
from specjax.evaluation.prompt_sets import first_prompts, open_prompts
from specjax.machine import device_name
from specjax.training.recipe import check_recipe


@dataclasses.dataclass
class Flags:
    recipe: tyro.conf.Positional[Path]
    """A TOML file with [train], [drafters.NAME] and [[rows]]."""
    out: Path
    """The folder for drafters, recordings, results, table.json and gains.svg."""
    grid: tyro.conf.OmitArgPrefixes[Grid]
    data: tuple[str, ...] = ()
    """The prompts to train on."""
    prompts: tuple[str, ...] = ()
    """The files of prompts to measure on."""
    only: Literal["train", "rounds"] | None = None
    """Stop after training, or after tokens per round."""


def train(**settings: Any) -> dict[str, Any]:
    from specjax import training  # Orbax and optax take seconds to import.

    with progress_bar() as progress:
        return training.train(progress=progress, **settings)


def compare(flags: Flags) -> dict[str, Any]:
    add_trainable(MFDUBTree)
    grid, recipe = flags.grid, read_recipe(str(flags.recipe), SECTIONS)
    grid.check()
    study = read_experiment(
        recipe, flags.recipe.parent, flags.data, flags.out, grid.temperatures, check_recipe
    )
    if not flags.prompts and flags.only != "train":
        raise specjax.SpecjaxError("Name the files of prompts to measure on: --prompts FILE.")
    files = open_prompts(flags.prompts)
    store.make_folder(flags.out)

    if study.trainings:
        prepare_for_training()
    trainings = {name: report.training_figures(run) for name, run in study.train(train).items()}
    if flags.only == "train":
        return {"trainings": trainings, "cells": []}

    loading = {name: study.common[name] for name in ("dtype", "quantize") if name in study.common}
    plain = specjax.load(study.common["target"], None, **loading)
    options = {k: v for k, v in study.common.items() if k == "chat_template_kwargs"}
    sets = first_prompts(plain, files, options | grid.options(0), grid.limit)
    prompts = list(itertools.chain(*sets.values()))
    comparison = MethodStudy(study, grid, plain, prompts)
    if flags.only != "rounds":
        comparison.count_chimeras()
        comparison.time()
    setup = dataclasses.asdict(grid) | {
        "target": study.common["target"],
        "dtype": " with ".join(filter(None, (plain.dtype, plain.model.quantize))),
        "kernels": plain.kernels,
        "device": device_name(),
        "prompts": len(prompts),
        "files": [Path(name).name for name in sets],
    }
    return {"setup": setup, "trainings": trainings, "cells": comparison.figures()}


def main(arguments: list[str]) -> int:
    flags = tyro.cli(Flags, description=__doc__, args=arguments)
    try:
        with progress_on_stderr():
            table = compare(flags)
        write_table(flags.out, table)
        plot_gains(table["cells"], flags.out / "gains.svg")
    except specjax.SpecjaxError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    write(report.markdown(table))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
