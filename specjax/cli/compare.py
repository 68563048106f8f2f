"""`specjax compare`."""

import dataclasses
import itertools
import json
import logging
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from specjax.cli.flags import DECODING_FILES, Switch, flag, parse, spelled, take_reading
from specjax.cli.terminal import write
from specjax.data import BadRow, Reading, Row, Template, read_prompts
from specjax.errors import SpecjaxError, cause_of
from specjax.evaluation.engines import open_engine
from specjax.evaluation.rows import encode_rows, for_token_ids
from specjax.parity import request, save_reference
from specjax.parity.run import check_against, check_saved_for
from specjax.serving.model import TargetFiles
from specjax.serving.options import DEFAULT_TARGET
from specjax.settings import is_whole

logger = logging.getLogger(__name__)

_DESCRIPTION = (
    "The exit status is 1 on a difference that rounding does not explain. Greedy "
    f"replies have at most {request.MAX_NEW_TOKENS} tokens by default. The temperature, the "
    "filters and the penalties apply to the test of sampling. With --quantize, transformers gets "
    "the same rounded weights, and the divergence from the wide model is reported too."
)
_LIMIT = 20


@dataclasses.dataclass
class Flags:
    against: Annotated[str | None, flag("WHAT")] = None
    """transformers (the default), a file that --save wrote, or plain for plain decoding alone."""
    save: Annotated[str | None, flag("FILE")] = None
    """Only run transformers, and save its outputs for a later --against FILE."""
    prompts: Annotated[str | None, flag("FILE")] = None
    """A file, a folder or a hub data set of prompts. By default, four built-in ones."""
    limit: Annotated[int | None, flag("N")] = None
    """Use the first N of --prompts (default: 20); 0 uses all."""
    samples: Annotated[int | None, flag("N")] = None
    """Tokens to draw for the test of sampling (default: 1024); 0 leaves it out."""
    batch_size: Annotated[int | None, flag("N")] = None
    """The most sampled replies that decode together. By default, it follows from free memory."""
    torch_device: Annotated[str | None, flag("DEVICE")] = None
    """Where PyTorch runs, such as cuda:1 (default: cpu)."""
    json: Switch = False
    """Print JSON."""


def run(arguments: Sequence[str], summary: str) -> int:
    flags, given = parse("compare", f"{summary} {_DESCRIPTION}", arguments, Flags, DECODING_FILES)
    reading = take_reading(given, has_file=flags.prompts is not None)
    try:
        if flags.save is None:
            return _compare(flags, given, reading)
        return _save(flags, given, reading, flags.save)
    except Exception as error:  # Python would exit with 1, which here means a mismatch.
        if cause_of(error):
            raise
        traceback.print_exc()
        return 3


def _compare(flags: Flags, given: dict[str, Any], reading: Reading) -> int:
    against = check_against("transformers" if flags.against is None else flags.against)
    if isinstance(against, Path):
        check_saved_for(given.get("quantize"))
    rows = _rows(flags, reading)
    engine, options = open_engine(given)
    prompts = None if rows is None else list(encode_rows(engine, rows, options))
    comparison = engine.compare(
        against,
        prompts,
        samples=flags.samples,
        batch_size=flags.batch_size,
        torch_device=flags.torch_device,
        **(options if rows is None else for_token_ids(options)),
    )
    write((json.dumps(comparison.to_dict()) if flags.json else str(comparison)) + "\n")
    return 0 if comparison.passed else 1


def _save(flags: Flags, given: dict[str, Any], reading: Reading, path: str) -> int:
    target = given.pop("target", DEFAULT_TARGET)
    check_saved_for(given.get("quantize"))
    own = [name for name in ("against", "samples", "batch_size") if vars(flags)[name] is not None]
    if unused := [*sorted(given.keys() - {"max_new_tokens", "chat_template_kwargs"}), *own]:
        raise SpecjaxError(
            f"--save only runs transformers, so it has no use for {spelled(unused[0])}. "
            "Give that later, with --against FILE."
        )
    given, rows, prompts = request.check_given(given), _rows(flags, reading), None
    files = TargetFiles(target)
    if rows is not None:
        kwargs = given.pop("chat_template_kwargs", {})
        template = Template(files.tokenizer(), files.config.max_positions, kwargs).checked_early()
        prompts = [_encode(template, row) for row in rows]
    save_reference(files, path, prompts, torch_device=flags.torch_device, **given)
    logger.info("Saved. To compare: specjax compare --target %s --against %s", target, path)
    if flags.json:
        write(json.dumps({"saved": path}) + "\n")
    return 0


def _rows(flags: Flags, reading: Reading) -> Iterator[Row] | None:
    """Reads all the rows at once, so that a wrong file is refused before a model loads."""
    if flags.prompts is None:
        if flags.limit is not None:
            raise SpecjaxError("--limit applies to a file: --prompts FILE.")
        return None
    limit = _LIMIT if flags.limit is None else flags.limit
    if not is_whole(limit, 0, 2**31):
        raise SpecjaxError(f"--limit must be a whole number, or 0 for all, not {limit}.")
    rows = list(itertools.islice(read_prompts(flags.prompts, None, reading), limit or None))
    if len(rows) == limit and flags.limit is None:
        logger.info("Using the first %d prompts; see --limit.", limit)
    return iter(rows)


def _encode(template: Template, row: Row) -> list[int]:
    try:
        return template.prompt_ids(row)
    except BadRow as fault:
        raise fault.at(row.place) from None
