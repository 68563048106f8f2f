"""`specjax generate`."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import tyro

from specjax.cli.flags import DECODING_FILES, Reuse, Switch, flag, parse, take_reading
from specjax.cli.progress import progress_paused
from specjax.cli.terminal import show, write
from specjax.data import BadRow, Tally, read_prompts
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation.engines import open_engine
from specjax.evaluation.rows import encode_rows, for_token_ids
from specjax.serving.reply import Reply, Stream

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Flags:
    prompt: Annotated[tyro.conf.Positional[str | None], flag("PROMPT")] = None
    """One user turn."""
    system: Annotated[str | None, flag("TEXT")] = None
    """The system's turn, before each prompt."""
    prompts: Annotated[str | None, flag("FILE")] = None
    """A JSON, CSV, Parquet or .txt file, a folder of them, or a hub data set."""
    batch_size: Annotated[int | None, flag("N")] = None
    """The most prompts that decode together. By default, it follows from free memory."""
    keep_going: Switch = False
    """Answer the good rows of a file, and name each bad one in its place."""
    logprobs: Switch = False
    """With --json, include each token's log-probability."""
    by_round: Switch = False
    """Print the text at the end, coloured by round. Without colours, a bar parts the rounds."""
    json: Switch = False
    """Print JSON."""


def run(arguments: Sequence[str], summary: str) -> None:
    flags, given = parse("generate", summary, arguments, Flags, DECODING_FILES | {"reuse": Reuse})
    if (flags.prompt is None) == (flags.prompts is None):
        raise SpecjaxError(
            'Give either a prompt or a file: generate "PROMPT", or --prompts FILE. A prompt must '
            "come before --stop and --eos-token-id, which take several values."
        )
    if (
        flags.logprobs or given.get("top_logprobs") or given.get("prompt_logprobs")
    ) and not flags.json:
        raise SpecjaxError("Log-probabilities are only printed as JSON. Add --json.")
    if flags.by_round and (flags.json or flags.prompts is not None):
        raise SpecjaxError("--by-round shows one prompt's text. Leave out --json and --prompts.")
    if flags.prompts is None and (flags.keep_going or flags.batch_size is not None):
        raise SpecjaxError("--batch-size and --keep-going apply to a file: --prompts FILE.")
    if flags.system is not None and given.get("raw"):
        raise SpecjaxError("--raw uses no template, and so has no place for --system.")
    faults = _Faults() if flags.keep_going else None
    reading = take_reading(given, has_file=flags.prompts is not None)
    rows = read_prompts(flags.prompts, faults, reading) if flags.prompts is not None else iter(())
    # A wrong file is refused before a model loads. Faults must be noted in the order of the rows.
    rows = itertools.chain(list(itertools.islice(rows, 1 if faults else None)), rows)
    engine, options = open_engine({**given, "logprobs": flags.logprobs})

    if flags.prompt is None:
        prompts = list(encode_rows(engine, rows, options, faults, flags.system))
        _answer_file(
            engine, prompts, faults.rows if faults else [None] * len(prompts), options, flags
        )
        return
    prompt: Any = flags.prompt
    if flags.system is not None:
        prompt = [{"role": "system", "content": flags.system}, {"role": "user", "content": prompt}]
    if flags.json:
        write(_as_json(engine.generate(prompt, **options)))
    elif flags.by_round:
        show(reply := engine.generate(prompt, **options))
        logger.info("%s", _figures(reply))
    else:
        show_stream(engine.stream(prompt, **options), [])


def show_stream(stream: Stream, pieces: list[str]) -> None:
    """Print a reply as it comes, and then its figures. `pieces` gets what has been printed."""
    with contextlib.ExitStack() as stack:
        for piece in stream:
            if not pieces:  # A line of the log would land in the middle of the text.
                stack.enter_context(progress_paused())
            pieces.append(piece)
            write(piece)
    write("\n")
    if stream.reply:
        logger.info("%s", _figures(stream.reply))


class _Faults(Tally):
    """Keeps each row's error, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[SpecjaxError | None] = []

    def keep(self, place: str, loss: BadRow | None = None) -> None:
        super().keep(place, loss)
        self.rows.append(None)

    def drop(self, place: str, fault: BadRow) -> None:
        super().drop(place, fault)
        self.rows.append(fault.at(place))


def _answer_file(
    engine: Engine,
    prompts: Sequence[list[int]],
    faults: Sequence[SpecjaxError | None],
    options: Mapping[str, Any],
    flags: Flags,
) -> None:
    """`prompts` are the rows without a fault. The others are sent as empty, to use up a seed."""
    good = iter(prompts)
    replies = engine.generate_each(
        [[] if fault else next(good) for fault in faults],
        batch_size=flags.batch_size,
        return_errors=flags.keep_going,
        **for_token_ids(options),
    )
    failed = 0
    for fault, reply in zip(faults, replies, strict=True):
        if isinstance(reply, Reply):
            write(_as_json(reply) if flags.json else reply.text + "\n\n")
        else:
            failed += 1
            logger.warning("%s", fault or reply)
            write(json.dumps({"error": str(fault or reply)}) + "\n" if flags.json else "\n\n")
    if failed:
        raise SpecjaxError(f"{failed} of {len(faults)} rows have no answer. They are named above.")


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
