"""A trained drafter as files: its kind's released layout, specjax's sidecars and a model card."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from specjax.atomic import replacing
from specjax.drafters import sidecars
from specjax.drafters.kinds import kind_of
from specjax.settings import Settings
from specjax.sharding.hosts import once
from specjax.sharding.mesh import to_host
from specjax.training.files import write_json, write_text
from specjax.training.outputs.card import model_card
from specjax.training.outputs.portable import portable
from specjax.training.step import TrainState, scaled

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"


def write_drafter(
    folder: Path,
    config: Mapping[str, Any],
    state: TrainState,
    vocab_size: int,
    mesh: Mesh | None = None,
    *,
    only_missing: bool = False,
) -> None:
    weights = scaled(state.parameters, state.scales)
    # PyTorch keeps indices in 64 bits.
    tensors = {
        name: np.asarray(x, "i8") if x.dtype == jnp.int32 else to_host(x.astype(jnp.bfloat16))
        for name, x in weights.items()
    }
    tokens = state.vocabulary.tolist() if len(state.vocabulary) < vocab_size else None
    once(lambda: _write_files(folder, config, tensors, tokens, only_missing), mesh)


def _write_files(
    folder: Path,
    config: Mapping[str, Any],
    tensors: dict[str, Any],
    tokens: list[int] | None,
    only_missing: bool,
) -> None:
    def is_due(name: str) -> bool:
        return not (only_missing and (folder / name).exists())

    tensors = kind_of(Settings(config, "config.json")).stored(config, tensors)
    if is_due(WEIGHTS):
        with replacing(folder / WEIGHTS) as partial:
            partial.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    if tokens is not None and is_due(sidecars.VOCABULARY):
        vocabulary = {"format": sidecars.FORMAT, "token_ids": tokens}
        write_text(folder / sidecars.VOCABULARY, json.dumps(vocabulary) + "\n")
    if is_due("config.json"):
        # Last, as it is what makes the folder load.
        write_json(folder / "config.json", portable(config))


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    """`training.json`, and the same facts for people in `README.md`, unless that was edited."""
    card = folder / "README.md"
    if _is_unedited(card, folder / sidecars.RECORD):
        card.unlink()  # After a kill, it would no longer follow from the record.
    write_json(folder / sidecars.RECORD, {"format": sidecars.FORMAT, **record})
    if card.exists():
        logger.info("%s was edited, and stays as it is. %s has the figures.", card, sidecars.RECORD)
    else:
        write_text(card, model_card(record))


def _is_unedited(card: Path, record: Path) -> bool:
    try:
        facts = json.loads(record.read_bytes())
        cards = (model_card(facts, hub_keys=hub_keys) for hub_keys in (True, False))
        written = (text.encode("utf-8", "backslashreplace").decode() for text in cards)
        return card.read_text("utf-8") in written
    except (OSError, ValueError, KeyError, TypeError):
        return False
