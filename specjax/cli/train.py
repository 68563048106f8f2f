"""`specjax train`."""

import dataclasses
import json
import logging
import time
from collections.abc import Sequence
from typing import Annotated, Any

import psutil
import tyro

from specjax.cli.flags import flag, parse_json
from specjax.cli.process import keep_compiled_programs, prepare_for_training
from specjax.cli.progress import progress_bar
from specjax.cli.recipes import read_recipe
from specjax.cli.terminal import printable, write
from specjax.errors import SpecjaxError
from specjax.training.recipe import BUDGETS, Recipe, check_recipe, without_effect

logger = logging.getLogger(__name__)

SUMMARY = "Train a drafter for a target, from prompts."


@dataclasses.dataclass(frozen=True)
class Flags(Recipe):
    recipe: Annotated[tyro.conf.Positional[str | None], flag("RECIPE")] = None
    """A TOML file of these settings, under their Python names. Flags override it."""
    data: Annotated[tyro.conf.UseAppendAction[list[list[str]]], flag("FILE ...")] = (  # pyright: ignore[reportIncompatibleVariableOverride]
        dataclasses.field(default_factory=list)
    )
    """Files, folders or hub data sets of prompts."""
    chat_template_kwargs: Annotated[str | None, flag("JSON")] = None  # pyright: ignore[reportIncompatibleVariableOverride]
    """The template's mode, such as '{"enable_thinking": false}'. Decode with the same."""
    dry_run: Annotated[tyro.conf.FlagCreatePairsOff[bool], flag()] = False
    """Read the data, state the memory and the disk that training needs, and stop."""
    show_example: Annotated[int | None, flag("N")] = None
    """Print example N with the tokens that are trained on marked, and stop."""
    json: Annotated[tyro.conf.FlagCreatePairsOff[bool], flag()] = False
    """Print the result as JSON."""


def run(arguments: Sequence[str]) -> None:
    # Starting Python counts towards the minutes, unless this process has been at other things.
    age = time.time() - psutil.Process().create_time()
    began = time.monotonic() - (age if 0 < age < 15 else 0)
    flags = tyro.cli(
        Flags,
        prog="specjax train",
        description=f"{SUMMARY} What you leave out is sized from the target and the budget.",
        args=arguments,
        config=(tyro.conf.DisallowNone,),
    )
    known = [field.name for field in dataclasses.fields(Recipe)]
    given = {name: getattr(flags, name) for name in known} | {
        "data": [name for group in flags.data for name in group] or None,
        "chat_template_kwargs": parse_json("--chat-template-kwargs", flags.chat_template_kwargs),
    }
    given = {name: value for name, value in given.items() if value is not None}
    settings = {} if flags.recipe is None else read_recipe(flags.recipe, known)
    if given.keys() & BUDGETS:  # A budget on the command line replaces the recipe's.
        settings = {name: value for name, value in settings.items() if name not in BUDGETS}
    for name in without_effect(settings | given).keys() - without_effect(settings) - given.keys():
        logger.info("The flags supersede the recipe's %s", name)
        del settings[name]
    settings |= given
    if flags.dry_run and flags.show_example is not None:
        raise SpecjaxError("Choose one of --dry-run and --show-example.")
    check_recipe(settings)

    keep_compiled_programs()
    prepare_for_training()
    from specjax.training import run  # Orbax and optax take seconds to import.

    if flags.show_example is not None:
        _show(run.show_example(settings, flags.show_example), flags.json)
    elif flags.dry_run:
        write(json.dumps(run.dry_run(settings), indent=None if flags.json else 2) + "\n")
    else:
        with progress_bar() as progress:
            result = run.run_job(settings, progress, began)
        summary = (
            f"{settings['out']}: {result['tokens_per_round']:.2f} tokens per round at "
            f"{result['nodes']} nodes, after {result['steps']} steps."
        )
        write((json.dumps(result) if flags.json else printable(summary)) + "\n")


def _show(example: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return write(json.dumps(example) + "\n")
    for title, trained in (("Context", 0), ("Trained on", 1)):
        count = example["loss_mask"].count(trained)
        text = example["answer" if trained else "prompt"]
        write(f"--- {title}: {count} tokens ---\n{printable(text)}\n")
