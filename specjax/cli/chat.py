"""`specjax chat`."""

import contextlib
import dataclasses
import importlib
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

from specjax.cli.flags import DECODING, Reuse, flag, parse, spelled
from specjax.cli.generate import show_stream
from specjax.cli.terminal import write
from specjax.errors import SpecjaxError
from specjax.evaluation.engines import open_engine
from specjax.serving.options import template_arguments

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Flags:
    system: Annotated[str | None, flag("TEXT")] = None
    """The system's turn."""


def run(arguments: Sequence[str], summary: str) -> None:
    flags, given = parse("chat", summary, arguments, Flags, DECODING | {"reuse": Reuse})
    for name in filter(
        given.get, ("raw", "continue_final_message", "top_logprobs", "prompt_logprobs")
    ):
        raise SpecjaxError(f"{spelled(name)} has no use in a chat. Use specjax generate.")
    engine, options = open_engine({"split_special_tokens": True, **given})
    if not engine.model.tokenizer.has_template(template_arguments(options)):
        raise SpecjaxError("This model has no chat template. Use specjax generate.")
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    engine.encode([*opening, {"role": "user", "content": "?"}], **options)  # It checks the options.
    logger.info("Ctrl-C ends a reply, /clear begins a new chat, and /exit or Ctrl-D leaves.")
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked, pieces = [*messages, {"role": "user", "content": line}], []
        try:
            with contextlib.closing(engine.stream(asked, **options)) as stream:
                show_stream(stream, pieces)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            write("\n")
        except SpecjaxError as error:
            if not sys.stdin.isatty():
                raise
            logger.warning("%s /clear begins a new chat.", error)
        if pieces:
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It lets `input` edit and recall lines.
    with contextlib.suppress(EOFError):
        while (line := input("> " * is_typed).strip()) != "/exit":
            if line:
                yield line
