"""Pre-tokenized rows, and the loss masks that say which of their tokens are replies."""

import itertools
import reprlib
from typing import Any

from specjax.data.messages import parsed
from specjax.data.tally import BadRow

_REPLY_KEYS = ("loss_mask", "assistant_masks", "completion_mask")
MASK_KEYS = (*_REPLY_KEYS, "labels", "attention_mask")
_IGNORED = -100


def tokens_and_mask(ids: list[Any], fields: dict[str, Any]) -> tuple[list[int], list[bool] | None]:
    """Return the ids without padding, and the reply mask aligned with them, if there is one."""
    if not all(type(token) is int for token in ids):
        raise BadRow(
            "has a list that is neither messages nor token ids", f"namely {reprlib.repr(ids)}."
        )
    mask = None
    if key := next((key for key in _REPLY_KEYS if key in fields), None):
        mask = _marks(parsed(fields[key]), key, len(ids))
    elif isinstance(labels := parsed(fields.get("labels")), list):  # One label is a class.
        mask = _labelled(ids, labels)
    if "attention_mask" in fields:
        real = _marks(parsed(fields["attention_mask"]), "attention_mask", len(ids))
        ids = list(itertools.compress(ids, real))
        mask = mask and list(itertools.compress(mask, real))
    # Training on every token says nothing of where the replies are.
    return ids, None if mask is None or (all(mask[1:-1]) and mask[0]) else mask


def spans(mask: list[bool]) -> list[tuple[int, int]]:
    """The start and the end of each run of true values."""
    edges = [i for i, (a, b) in enumerate(itertools.pairwise([False, *mask, False])) if a != b]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _marks(values: Any, key: str, length: int) -> list[bool]:
    # A mask that is one shorter than the ids has been shifted for next-token prediction.
    lengths = (length,) if key == "attention_mask" else (length, length - 1)
    if not (
        isinstance(values, list) and len(values) in lengths and all(v in (0, 1) for v in values)
    ):
        raise BadRow(
            "has a mask that does not fit", f"as its {key} must be {length} zeros and ones."
        )
    return [False] * (length - len(values)) + list(map(bool, values))


def _labelled(ids: list[int], labels: list[Any]) -> list[bool]:
    if len(ids) - len(labels) in (0, 1):
        for shift in (0, 1) if len(ids) == len(labels) else (1,):
            moved = ([_IGNORED] * shift + labels)[: len(ids)]
            if all(label in (_IGNORED, token) for label, token in zip(moved, ids, strict=True)):
                return [label != _IGNORED for label in moved]
    raise BadRow("has labels that do not fit", "as each must be -100, its token or the next one.")
