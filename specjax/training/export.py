"""A trained drafter as files: its kind's released layout, specjax's sidecars and a model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from specjax import sidecars
from specjax.atomic import replacing
from specjax.drafters.kinds import kind_of
from specjax.mesh import to_host
from specjax.processes import once
from specjax.settings import Settings
from specjax.training.card import model_card
from specjax.training.files import write_json, write_text
from specjax.training.step import TrainState, scaled


def write_drafter(
    folder: Path,
    config: Mapping[str, Any],
    state: TrainState,
    vocab_size: int,
    mesh: Mesh | None = None,
) -> None:
    weights = scaled(state.parameters, state.scales)
    # PyTorch keeps indices in 64 bits.
    tensors = {
        name: np.asarray(x, "i8") if x.dtype == jnp.int32 else to_host(x.astype(jnp.bfloat16))
        for name, x in weights.items()
    }
    tokens = state.vocabulary.tolist() if len(state.vocabulary) < vocab_size else None
    once(lambda: _write_files(folder, config, tensors, tokens), mesh)


def _write_files(
    folder: Path, config: Mapping[str, Any], tensors: dict[str, Any], tokens: list[int] | None
) -> None:
    tensors = kind_of(Settings(config, "config.json")).stored(config, tensors)
    with replacing(folder / "model.safetensors") as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    if tokens is not None:
        vocabulary = {"format": sidecars.FORMAT, "token_ids": tokens}
        write_text(folder / sidecars.VOCABULARY, json.dumps(vocabulary) + "\n")
    write_json(folder / "config.json", config)  # Last, as it is what makes the folder load.


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    """`training.json`, and the same facts for people in `README.md`."""
    write_json(folder / sidecars.RECORD, {"format": sidecars.FORMAT, **record})
    write_text(folder / "README.md", model_card(record))
