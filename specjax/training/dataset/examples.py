"""Training examples from users' data: prompts for the target to answer, or whole exchanges."""

import array
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from specjax.data import BadRow, Reading, Row, Tally, Template, data_files
from specjax.data.reader import read_files
from specjax.data.replies import Replies, Turn
from specjax.data.rows import Layout
from specjax.errors import SpecjaxError
from specjax.text import Tokenizer

# The first token of a reply is an anchor, so a drafter needs a second to learn from.
_SHORTEST_REPLY = 2


class Example(NamedTuple):
    tokens: list[int]
    prompt_length: int


def read_examples(
    sources: Sequence[str],
    tokenizer: Tokenizer,
    tally: Tally,
    *,
    keep_answers: bool,
    max_prompt_tokens: int,
    max_new_tokens: int,
    template_kwargs: Mapping[str, Any],
    end_tokens: Sequence[int],
    reading: Reading | None = None,
) -> Iterator[Example]:
    """Stream the examples of files, folders and hub data sets. Rows of no use go in the tally.

    Without `keep_answers`, a row gives its prompt alone. With it, each assistant turn gives its
    prompt, its reply and the end-of-turn token. A reply that was cut has no end token. A missing
    source and wrong `template_kwargs` are refused by this call, before any row is read.
    """
    template = Template(tokenizer, max_prompt_tokens, template_kwargs).checked_early()
    paths = [path for source in sources for path in data_files(source)]

    def prompt_alone(row: Row) -> Iterator[Turn]:
        yield Turn(template.prompt_ids(row), [], None)

    turns = Replies(template, max_new_tokens, end_tokens).turns if keep_answers else prompt_alone
    shortest = _SHORTEST_REPLY if keep_answers else 0
    rows = read_files(paths, tally, Layout.of(reading or Reading()))
    return _examples(rows, turns, shortest, tally, ", ".join(map(str, sources)))


def _examples(
    rows: Iterable[Row],
    turns: Callable[[Row], Iterator[Turn | BadRow]],
    shortest: int,
    tally: Tally,
    name: str,
) -> Iterator[Example]:
    seen: set[int] = set()
    dropped_before = tally.dropped
    for row in rows:
        examples, faults = [], []
        try:
            for turn in turns(row):
                if isinstance(turn, BadRow):
                    faults.append(turn)
                elif len(turn.reply) < shortest:
                    faults.append(BadRow(f"has a reply of under {shortest} tokens"))
                elif (digest := _digest(turn)) in seen:
                    faults.append(BadRow("repeats an earlier row"))
                else:
                    seen.add(digest)
                    examples.append(Example(turn.prompt + turn.reply, len(turn.prompt)))
                    faults += [turn.loss] if turn.loss else []
        except BadRow as fault:
            faults.append(fault)
        if examples:
            tally.keep(row.place, next(iter(faults), None))
        else:
            unanswered = BadRow("has no answer", "so leave out --keep-answers to have one written.")
            tally.drop(row.place, next(iter(faults), unanswered))
        yield from examples
    if not seen and tally.dropped > dropped_before:
        raise tally.nothing_kept(name)
    if not seen:
        raise SpecjaxError(f"{name or 'The data'} holds no prompts. Write one on each line.")


def _digest(turn: Turn) -> int:
    """64 bits: among a hundred million rows, one false match has a chance of 1 in 3,000."""
    tokens = array.array("q", [len(turn.prompt), *turn.prompt, *turn.reply])
    return int.from_bytes(hashlib.blake2b(tokens, digest_size=8).digest())
