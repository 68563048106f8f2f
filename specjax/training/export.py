"""A trained drafter as files: its kind's released layout, specjax's sidecars and a model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from specjax import sidecars
from specjax.atomic import replacing
from specjax.drafters.kinds import KINDS, kind_of
from specjax.mesh import once, to_host
from specjax.settings import Settings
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
    write_text(folder / "README.md", _card(record))


def _card(record: Mapping[str, Any]) -> str:
    answers = "the data's own" if record["keep_answers"] else "written by the target"
    sampling = ", ".join(f"{name} {value}" for name, value in record["sampling"].items())
    mode = record["chat_template_kwargs"]
    prompts = "held-out prompts" if record["held_out"] else "training prompts, for want of others"
    positions = record["acceptance_by_position"]
    facts = {
        "Target": _code(record["target"]),
        "Data": ", ".join(map(_code, record["data"])),
        "Answers": f"{record['examples']:,}, {answers}, with {record['answer_tokens']:,} tokens",
        "Template mode": _code(json.dumps(mode)) if mode else "the template's default",
        "Parameters": f"{record['parameters']:,}",
        "Draft vocabulary": f"{record['draft_vocabulary']:,} tokens",
        "Training": f"{record['steps']:,} steps, {record['anchors']:,} anchors, "
        f"{record['seconds'] / 60:.1f} minutes on {_code(record['device'])}"
        + ("" if record["finished"] else "; not finished"),
        "Started from": _code(record["init"]) if record["init"] else "scratch",
    }
    if shares := record.get("mode_shares"):
        shown = ", ".join(f"{share:.0%}" for share in shares)
        facts["Modes in use"] = f"{record['effective_modes']:.1f} of {len(shares)} ({shown})"
    return "\n".join(
        [
            "---",
            "library_name: specjax",
            f"tags: [speculative-decoding, {record['kind'].replace('+', ', ')}]",
            "---",
            f"# {KINDS[record['kind']].title} drafter for {_code(record['target'])}",
            "",
            "Load it with `specjax.load(target, drafter=folder)`. It changes the speed of "
            "decoding, and never the text.",
            "",
            *(f"- {name}: {value}" for name, value in facts.items()),
            "",
            "## Measured acceptance",
            "",
            f"{record['tokens_per_round']:.2f} tokens per round at {record['nodes']} nodes, "
            f"decoding {record['prompts']} {prompts} ({sampling}).",
            "",
            "| Position | " + " | ".join(str(d + 1) for d in range(len(positions))) + " |",
            "| --- " * (len(positions) + 1) + "|",
            "| Rounds that accept it | " + " | ".join(f"{p:.0%}" for p in positions) + " |",
            "",
            f"`{sidecars.RECORD}` holds these facts and every setting of the run.",
            "",
        ]
    )


def _code(text: str) -> str:
    """A code span, in which a user's text cannot turn into markup."""
    text = "".join(c if c.isprintable() else " " for c in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
