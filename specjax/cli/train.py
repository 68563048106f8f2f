"""`specjax train`."""

import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Annotated, Any

import psutil
import tyro

from specjax import cache
from specjax.cli.flags import Switch, flag, parse
from specjax.cli.process import prepare_for_training
from specjax.cli.progress import progress_bar
from specjax.cli.recipes import read_recipe
from specjax.cli.terminal import printable, write
from specjax.errors import SpecjaxError
from specjax.settings import ranges
from specjax.training import recipe

GROUPS = {
    "main": recipe.MainOptions,
    "file": recipe.FileOptions,
    "answer": recipe.AnswerOptions,
    "drafter": recipe.DrafterOptions,
    "learning": recipe.LearningOptions,
    "method": recipe.MethodOptions,
    "run": recipe.RunOptions,
}


@dataclasses.dataclass
class Flags:
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    dry_run: Switch = False
    """Read the data, state the memory and the disk that training needs, and stop."""
    show_example: Annotated[int | None, flag("N")] = None
    """Print example N with the tokens that are trained on marked, and stop."""
    json: Switch = False
    """Print the result as JSON."""


def run(arguments: Sequence[str], summary: str) -> None:
    # Starting Python counts towards the minutes, unless this process has been at other things.
    age = time.time() - psutil.Process().create_time()
    began = time.monotonic() - (age if 0 < age < 15 else 0)
    description = f"{summary} What you leave out is sized from the target and the budget."
    flags, given = parse("train", description, arguments, Flags, GROUPS)
    stored = {} if flags.recipe is None else read_recipe(flags.recipe, [*ranges(recipe.Recipe)])
    settings = recipe.override(stored, given)
    if flags.dry_run and flags.show_example is not None:
        raise SpecjaxError("Choose one of --dry-run and --show-example.")
    recipe.check_recipe(settings)

    cache.trim()
    prepare_for_training()
    from specjax.training import run, verdict  # Orbax and optax take seconds to import.

    if flags.show_example is not None:
        _show(run.show_example(settings, flags.show_example), flags.json)
    elif flags.dry_run:
        write(json.dumps(run.dry_run(settings), indent=None if flags.json else 2) + "\n")
    else:
        with progress_bar() as progress:
            result = run.run_job(settings, progress, began)
        outcome = (
            f"{settings['out']}: {result['tokens_per_round']:.2f} tokens per round at "
            f"{result['nodes']} nodes, after {result['steps']} steps."
        )
        if "speeds" in result:
            outcome += f"\n{verdict.sentence(result['speeds'], str(settings['out']))}"
        write((json.dumps(result) if flags.json else printable(outcome)) + "\n")


def _show(example: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return write(json.dumps(example) + "\n")
    for title, trained in (("Context", 0), ("Trained on", 1)):
        count = example["loss_mask"].count(trained)
        text = example["answer" if trained else "prompt"]
        write(f"--- {title}: {count} tokens ---\n{printable(text)}\n")
