"""Tokens per round, by really decoding with the drafter as it was saved."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.engine import Engine
from specjax.serving import memory
from specjax.serving.compilation import compiler
from specjax.serving.options import Options
from specjax.training.recipe import SAMPLING

MAX_NEW_TOKENS = 128


class Acceptance(NamedTuple):
    """`acceptance_by_position[d]` is the share of rounds that accepted more than `d` drafts."""

    tokens_per_round: float
    acceptance_by_position: list[float]

    def __str__(self) -> str:
        shares = " ".join(f"{share:.0%}" for share in self.acceptance_by_position)
        return f"{self.tokens_per_round:.2f} tokens per round; accepted by position: {shares}"


@contextlib.contextmanager
def quietly(*names: str) -> Iterator[None]:
    """Amid training's progress, these loggers' own would read as if the run had begun again."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
        yield


@quietly(compiler.logger.name, memory.logger.name)
def measure(
    plain: Engine,
    drafter: Path,
    prompts: Sequence[list[int]],
    options: Options,
    nodes: int,
    depth: int,
) -> Acceptance:
    """Decodes as the answers were written."""
    given: dict[str, Any] = {
        name: getattr(options, name) for name in (*SAMPLING, "ignore_settings")
    }
    replies = plain.with_drafter(drafter, nodes=nodes).generate_many(
        prompts,
        max_new_tokens=min(options.max_new_tokens, MAX_NEW_TOKENS),
        seed=0,
        batch_size=1,  # In a batch, MFD-D would run without its modes.
        **given,
    )
    return summarise([count for reply in replies for count in reply.rounds], depth)


def summarise(rounds: Sequence[int], depth: int) -> Acceptance:
    """A round's tokens are its accepted drafts and one of the target's own."""
    counts = np.array(rounds or [1])
    return Acceptance(float(counts.mean()), [float(np.mean(counts > d + 1)) for d in range(depth)])
