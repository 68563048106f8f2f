"""The facts of `training.json`, for people."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specjax.drafters import sidecars
from specjax.drafters.kinds import KINDS
from specjax.pictures.glyphs import code_span

# A record keeps only the last part of a folder's path, so a name with an owner is a hub id.
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(@.+)?", re.ASCII)


def model_card(record: Mapping[str, Any], *, hub_keys: bool = True) -> str:
    """Without `hub_keys`, it is the card that earlier releases wrote for the same record."""
    answers = "the data's own" if record["keep_answers"] else "written by the target"
    sampling = ", ".join(f"{name} {value}" for name, value in record["sampling"].items())
    mode = record["chat_template_kwargs"]
    prompts = "held-out prompts" if record["held_out"] else "training prompts, for want of others"
    positions = record["acceptance_by_position"]
    facts = {
        "Target": code_span(record["target"])
        + (f", quantised to {code_span(record['quantize'])}" if record.get("quantize") else ""),
        "Data": _data(record),
        "Answers": f"{record['examples']:,}, {answers}, with {record['answer_tokens']:,} tokens",
        "Template mode": code_span(json.dumps(mode)) if mode else "the template's default",
        "Parameters": f"{record['parameters']:,}",
        "Draft vocabulary": f"{record['draft_vocabulary']:,} tokens",
        "Training": f"{record['steps']:,} steps, {record['anchors']:,} anchors, "
        f"{record['seconds'] / 60:.1f} minutes on {code_span(record['device'])}"
        + ("" if record["finished"] else "; not finished"),
        "Started from": code_span(record["init"]) if record["init"] else "scratch",
    }
    if shares := record.get("mode_shares"):
        shown = ", ".join(f"{share:.0%}" for share in shares)
        facts["Modes in use"] = f"{record['effective_modes']:.1f} of {len(shares)} ({shown})"
    return "\n".join(
        [
            "---",
            "library_name: specjax",
            *(_hub_keys(record["target"]) if hub_keys else ()),
            f"tags: [speculative-decoding, {record['kind'].replace('+', ', ')}]",
            "---",
            f"# {KINDS[record['kind']].title} drafter for {code_span(record['target'])}",
            "",
            "Load it with `specjax.load(target, drafter=folder)`. It changes the speed of "
            "decoding, and never the text.",
            "",
            *(f"- {name}: {value}" for name, value in facts.items()),
            "",
            "## Measured acceptance",
            "",
            *([code_span(verdict), ""] if (verdict := record.get("verdict")) else ()),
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


def _hub_keys(target: str) -> list[str]:
    """The hub lists the drafter under its target, and does not offer it as a model by itself."""
    hub_id = _HUB_ID.fullmatch(target)
    return [*([f"base_model: {hub_id[1]}"] if hub_id else ()), "inference: false"]


def _data(record: Mapping[str, Any]) -> str:
    sources = list(map(code_span, record["data"]))
    if count := record.get("written_prompts"):
        sources.append(f"{count:,} prompt{'s' * (count > 1)} that the target wrote itself")
    return ", ".join(sources)
