"""Recipes: a command's settings in a TOML file."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.errors import SpecjaxError, check_format

FORMAT = 1


def read_recipe(name: str, known: Sequence[str]) -> dict[str, Any]:
    """The settings under their Python names. A recipe that states no `format` has the first."""
    try:
        recipe = tomllib.loads(Path(name).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SpecjaxError(f"The recipe {name} cannot be read as TOML: {error}.") from None
    check_format(name, recipe.pop("format", FORMAT), FORMAT)
    recipe = {key.replace("-", "_"): value for key, value in recipe.items()}
    if unknown := recipe.keys() - set(known):
        raise SpecjaxError(
            f"{name}: unknown setting {min(unknown)}. Choose from {', '.join(known)}."
        )
    return recipe
