"""Who takes part in `race.py`, and the settings that each may choose from."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoint import Checkpoint

Settings = dict[str, Any]
PLAIN = "specjax, plain"


class Entry(NamedTuple):
    """It starts from the settings that its `parent` ended with, overridden by its own.

    Each of its `heats` is a list of changes, of which the fastest stays.
    """

    name: str
    settings: Settings
    heats: Sequence[Sequence[Settings]] = ()
    parent: str | None = None
    is_exact: bool = True


def specjax_entries(target: str, drafter: str, threads: int) -> list[Entry]:
    """With its defaults."""
    settings = {"library": "specjax", "threads": threads, "target": target, "drafter": None}
    return [Entry(PLAIN, settings), Entry("specjax", {"drafter": drafter}, parent=PLAIN)]


def transformers_entries(target: str, assistant: str | None, threads: int) -> list[Entry]:
    settings = {"library": "transformers", "threads": threads, "target": target}
    plain, eager = "transformers, plain", {"compiled": False}
    lookups = [
        {"prompt_lookup_num_tokens": count, "max_matching_ngram_size": match}
        for count, match in ((3, 2), (6, 3), (10, 3))
    ]
    entries = [
        Entry(plain, settings, [[{}, {"attention": "eager"}, {"compiled": True}]]),
        Entry("transformers, lookup", eager, [lookups], plain),  # It needs a cache that grows.
    ]
    if assistant:
        drafts = [{}, *({"num_assistant_tokens": count} for count in (2, 4))]
        own = eager | {"assistant": assistant}
        entries.append(Entry("transformers, assisted", own, [drafts], plain))
    return entries


def llama_entries(
    source: Path, target: str, assistant: str | None, threads: int, folder: Path
) -> list[Entry]:
    """`source` has been built. The models are converted into `folder`."""
    if not (program := source / "build/bin/llama-server").is_file():
        raise SystemExit(f"{program} does not exist. docs/results.md says how to build it.")
    settings = {"program": str(program), "threads": threads, "ctx-size": 2048, "cache-ram": 0}
    switches = [
        [{"flash-attn": "on"}, {"flash-attn": "off"}],
        [{"load-mode": "mmap"}, {"load-mode": "none"}],
    ]
    speculations = [
        *(
            {"spec-type": kind, f"spec-{kind}-size-n": match, f"spec-{kind}-size-m": count}
            for kind in ("ngram-simple", "ngram-map-k")
            for match, count in ((2, 3), (3, 7), (5, 11))
        ),
        *(
            {"spec-type": "ngram-mod", "spec-ngram-mod-n-min": 1}
            | {"spec-ngram-mod-n-match": match, "spec-ngram-mod-n-max": count}
            for match, count in ((3, 3), (4, 7))
        ),
    ]
    if assistant:
        model = {
            "spec-type": "draft-simple",
            "model-draft": _gguf(source, assistant, "q8_0", folder),
        }
        speculations += [model | {"spec-draft-n-max": count} for count in (2, 4)]
    entries = []
    for bits, types in ((16, ("bf16", "f16")), (8, ("q8_0",))):
        models = [{"model": _gguf(source, target, kind, folder)} for kind in types]
        name, is_exact = f"llama.cpp, {bits} bits", bits == 16
        entries += [
            Entry(f"{name}, plain", settings, [models, *switches], None, is_exact),
            Entry(f"{name}, speculative", {}, [speculations], f"{name}, plain", is_exact),
        ]
    return entries


def _gguf(source: Path, model: str, kind: str, folder: Path) -> str:
    path = folder.resolve() / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        script, partial = source / "convert_hf_to_gguf.py", path.with_suffix(".partial")
        checkpoint, options = Checkpoint(model), ("--outtype", kind, "--outfile", partial)
        checkpoint.tensors()  # It downloads the weights, and refuses pickled ones.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            checkpoint.find(name)
        command = [sys.executable, script, checkpoint.folder, *options]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"llama.cpp could not convert {model}:\n{done.stderr[-1500:]}")
        partial.rename(path)
    return str(path)
