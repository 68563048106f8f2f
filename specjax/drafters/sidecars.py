"""The files that specjax keeps beside a drafter's weights, which other tools ignore."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.checkpoints.files import Checkpoint

logger = logging.getLogger(__name__)

VOCABULARY, RECORD = "draft_vocabulary.json", "training.json"
FORMAT = 1
# Released drafters have no record. These were trained without thinking, which is on by default.
_PUBLISHED_MODES = {
    f"z-lab/qwen3-{size}-dflash-b16": {"enable_thinking": False} for size in ("4b", "8b")
}
_NOT_MODES = (
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)


def read_vocabulary(checkpoint: Checkpoint, vocab_size: int) -> Int[np.ndarray, " draft"] | None:
    """The tokens that the drafter may propose, in rising order; None for all."""
    settings = checkpoint.settings(VOCABULARY)
    if settings is None:
        return None
    if settings.integer("format") != FORMAT:
        raise settings.error(f"its format is {settings.get('format')}. Upgrade specjax to read it.")
    # The target may have been resized since.
    tokens = sorted({token for token in settings.sequence("token_ids", int) if token < vocab_size})
    if not tokens or tokens[0] < 0:
        raise settings.error(f"token_ids must list ids from 0 to {vocab_size - 1}. Restore it.")
    return np.array(tokens, np.int32)


class Origin(NamedTuple):
    """What a drafter was trained for: a target, by its fingerprint, and a template's mode."""

    fingerprint: str | None
    template_kwargs: Mapping[str, Any]

    def check_mode(self, template_kwargs: Mapping[str, Any]) -> None:
        then, now = (
            {key: value for key, value in kwargs.items() if key not in _NOT_MODES}
            for kwargs in (self.template_kwargs, template_kwargs)
        )
        if then != now:
            logger.warning(
                "The drafter was trained with chat_template_kwargs %s, and this request has %s. "
                "The text is unaffected, but fewer drafts may be accepted.",
                *(then, now),
            )


def read_origin(checkpoint: Checkpoint) -> Origin | None:
    """None if the checkpoint does not record what the drafter was trained for."""
    if mode := _PUBLISHED_MODES.get((checkpoint.repository or checkpoint.name).lower()):
        return Origin(None, mode)
    record = checkpoint.settings(RECORD)
    if record is None or record.get("format") != FORMAT or "target_fingerprint" not in record:
        return None
    return Origin(record.get("target_fingerprint"), record.section("chat_template_kwargs").values)
