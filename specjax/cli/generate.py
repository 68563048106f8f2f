"""`specjax generate`."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Annotated

import tyro

from specjax.cli.flags import PARSING, SharedFlags, flag, open_engine
from specjax.cli.rows import encode_rows, for_token_ids
from specjax.cli.terminal import progress_paused, write
from specjax.data import read_prompts
from specjax.errors import SpecjaxError
from specjax.reply import Reply

logger = logging.getLogger(__name__)

SUMMARY = "Answer a prompt, or each prompt of a file."


@dataclasses.dataclass
class Flags(SharedFlags):
    prompt: Annotated[tyro.conf.Positional[str | None], flag("PROMPT")] = None
    """One user turn."""
    prompts: Annotated[str | None, flag("FILE")] = None
    """A JSON, CSV, Parquet or .txt file, a folder of them, or a hub data set."""
    logprobs: Annotated[bool, flag()] = False
    """With --json, include each token's log-probability."""


def run(arguments: Sequence[str]) -> None:
    flags = tyro.cli(
        Flags, prog="specjax generate", description=SUMMARY, args=arguments, config=PARSING
    )
    if (flags.prompt is None) == (flags.prompts is None):
        raise SpecjaxError(
            'Give either a prompt or a file: generate "PROMPT", or --prompts FILE. A prompt must '
            "come before --stop and --eos-token-id, which take several values."
        )
    if flags.logprobs and not flags.json:
        raise SpecjaxError("Log-probabilities are only printed as JSON. Add --json.")
    rows = [] if flags.prompts is None else list(read_prompts(flags.prompts))
    engine, options = open_engine({**flags.given(), "logprobs": flags.logprobs})

    if flags.prompt is None:
        prompts = list(encode_rows(engine, rows, options))
        for reply in engine.generate_each(prompts, **for_token_ids(options)):
            write(_as_json(reply) if flags.json else reply.text + "\n\n")
    elif flags.json:
        write(_as_json(engine.generate(flags.prompt, **options)))
    else:
        stream = engine.stream(flags.prompt, **options)
        write(next(stream, ""))
        with progress_paused():  # It would land in the middle of the text.
            for piece in stream:
                write(piece)
        write("\n")
        if stream.reply:
            logger.info("%s", _figures(stream.reply))


def _as_json(reply: Reply) -> str:
    return json.dumps(dataclasses.asdict(reply)) + "\n"


def _figures(reply: Reply) -> str:
    cut = (
        " Cut at the token limit; see --max-new-tokens." if reply.finish_reason == "length" else ""
    )
    return (
        f"{len(reply.tokens)} tokens, {reply.tokens_per_round:.2f} per round, "
        f"{reply.tokens_per_second:.1f} per second. Prefill {reply.prefill_seconds:.2f} s, "
        f"compilation {reply.compile_seconds:.1f} s.{cut}"
    )
