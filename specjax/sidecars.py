"""The files that specjax keeps beside a drafter's weights, which other tools pass over."""

from typing import Any

import numpy as np
from jaxtyping import Int

from specjax.checkpoint import Checkpoint
from specjax.settings import Settings

VOCABULARY, RECORD = "draft_vocabulary.json", "training.json"
FORMAT = 1


def read_vocabulary(checkpoint: Checkpoint, vocab_size: int) -> Int[np.ndarray, " draft"] | None:
    """The tokens that the drafter may propose, in rising order; None for all."""
    settings = _read(checkpoint, VOCABULARY)
    if settings is None:
        return None
    tokens = sorted(set(settings.sequence("token_ids", int)))
    if not tokens or tokens[0] < 0 or tokens[-1] >= vocab_size:
        raise settings.error(f"token_ids must list ids from 0 to {vocab_size - 1}. Restore it.")
    return np.array(tokens, np.int32)


def read_template_mode(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The `chat_template_kwargs` that the drafter was trained with, if it says."""
    settings = _read(checkpoint, RECORD)
    return None if settings is None else dict(settings.section("chat_template_kwargs").values)


def _read(checkpoint: Checkpoint, filename: str) -> Settings | None:
    settings = checkpoint.settings(filename)
    if settings is not None and settings.integer("format") != FORMAT:
        raise settings.error(f"its format is {settings.get('format')}. Upgrade specjax to read it.")
    return settings
