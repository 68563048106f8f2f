"""`specjax draft`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from specjax.atomic import replacing
from specjax.cli.flags import DECODING, Switch, flag, parse
from specjax.cli.terminal import show, write
from specjax.errors import SpecjaxError
from specjax.evaluation.engines import open_engine
from specjax.pictures.tree_svg import is_tree_file


@dataclasses.dataclass
class Flags:
    prompt: Annotated[tyro.conf.Positional[str | None], flag("PROMPT")] = None
    """One user turn."""
    round: Annotated[int, flag("N")] = 0
    """The round to draw, counted from 0 (the default)."""
    svg: Annotated[str | None, flag("FILE")] = None
    """Also write the picture to this .svg file."""
    json: Switch = False
    """Print JSON."""


def run(arguments: Sequence[str], summary: str) -> None:
    flags, given = parse("draft", summary, arguments, Flags, DECODING)
    if flags.prompt is None:
        raise SpecjaxError(
            'Give a prompt: draft "PROMPT". It must come before --stop and --eos-token-id, which '
            "take several values."
        )
    path = None if flags.svg is None else Path(flags.svg)
    if path and not (path.suffix.lower() == ".svg" and path.parent.is_dir()):
        raise SpecjaxError(f"--svg must name a .svg file in a folder that exists, not {flags.svg}.")
    if path and path.exists() and not (path.is_file() and is_tree_file(path.read_bytes())):
        raise SpecjaxError(f"{path} exists, and is not a tree that specjax drew. Name another.")
    engine, options = open_engine(given)
    draft = engine.draft(flags.prompt, round=flags.round, **options)
    if flags.json:
        nodes = [node._asdict() for node in draft.nodes]
        write(json.dumps({**vars(draft), "nodes": nodes, "tokens": draft.tokens}) + "\n")
    else:
        show(draft)
    try:
        if path:
            with replacing(path) as partial:
                partial.write_text(draft.svg(), "utf-8")
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be written: {error.strerror}. Name another.") from None
