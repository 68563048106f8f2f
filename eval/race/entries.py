"""Who takes part in the race, and the settings that each may choose from."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eval.common.decoding import with_lookup
from specjax import SpecjaxError
from specjax.checkpoints.files import Checkpoint

Settings = dict[str, Any]
PLAIN = "specjax, plain"
GGUF_TYPES = {16: ("bf16", "f16"), 8: ("q8_0",), 4: ("q4_0",)}
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # specjax asks for them itself.


class Brief(list[Settings]):
    """A heat whose changes are as fast on any text, and so need only one prompt."""


class Entry(NamedTuple):
    """A contestant. It starts from the settings that its `parent` ended with, and adds its own.

    Each of its `heats` is a list of changes, of which the fastest stays.
    """

    name: str
    settings: Settings
    heats: Sequence[Sequence[Settings]] = ()
    parent: str | None = None


def specjax_entries(target: str, drafter: str, threads: int, bits: int) -> list[Entry]:
    settings = {"library": "specjax", "threads": threads, "target": target, "drafter": None}
    settings |= {"quantize": f"int{bits}"} if bits < 16 else {}
    return [Entry(PLAIN, settings), Entry("specjax", with_lookup(drafter), parent=PLAIN)]


def transformers_entries(target: str, assistant: str | None, threads: int) -> list[Entry]:
    settings = {"library": "transformers", "threads": threads, "target": target}
    types = [{"dtype": "bfloat16"}, {"dtype": "float16"}]
    heats = [
        [{}, {"attention": "eager"}, {"compiled": "static"}],
        types,
        # Inductor's freezing is not tried: it takes the first answer's cache for a constant.
        [{}, {"TORCHINDUCTOR_CPP_WRAPPER": 1}],
        [{}, {"THP_MEM_ALLOC_ENABLE": 1, **_HUGE_PAGES}],
    ]
    lookups = [
        {"prompt_lookup_num_tokens": count, "max_matching_ngram_size": match}
        for count, match in ((3, 2), (6, 3), (10, 3))
    ]
    # Drafts differ in length, so one compiled shape does not serve them.
    plain, ways = "transformers, plain", [{"compiled": None}, {"compiled": "dynamic"}]
    # Several rows take other kernels than one, so the type is chosen again, before any compiling.
    entries = [
        Entry(plain, settings, heats),
        Entry("transformers, lookup", lookups[1] | ways[0], [types, ways, lookups], plain),
    ]
    if assistant:
        drafts = [
            {"num_assistant_tokens": count, "assistant_confidence_threshold": least}
            for count, least in ((1, 0.4), (2, 0.4), (4, 0.6), (10, 0.4), (10, 0.8))
        ]
        own = {"assistant": assistant} | ways[0]
        entries.append(Entry("transformers, assisted", own, [types, ways, drafts], plain))
    return entries


def llama_entries(
    source: Path,
    target: str,
    assistant: str | None,
    threads: int,
    longest: int,
    folder: Path,
    *,
    bits: int,
    samples: bool,
) -> list[Entry]:
    """`source` has been built. The models are converted into `folder`.

    `longest` counts the tokens of a prompt with its answer.
    """
    program, room = llama_program(source, "llama-server"), 2048 * (1 + longest // 2048)
    settings = {"program": program, "threads": threads, "ctx-size": room, "cache-ram": 0}
    attention = Brief([{"flash-attn": "on"}, {"flash-attn": "off"}])
    memory = Brief([{"load-mode": "mmap"}, {"load-mode": "none", **_HUGE_PAGES}])
    speculations = [
        *(
            {"spec-type": kind, f"spec-{kind}-size-n": match, f"spec-{kind}-size-m": count}
            for kind in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
            for match, count in ((2, 3), (3, 3), (3, 7), (5, 11))
        ),
        *(
            {"spec-type": "ngram-mod", "spec-ngram-mod-n-min": 1}
            | {"spec-ngram-mod-n-match": match, "spec-ngram-mod-n-max": count}
            for match, count in ((3, 3), (4, 7))
        ),
        {"spec-type": "ngram-cache"},
    ]
    models = Brief({"model": gguf(source, target, kind, folder)} for kind in GGUF_TYPES[bits])
    plain = Entry("llama.cpp, plain", settings, [models, attention, memory])
    own, heats = speculations[2], [speculations]
    if assistant:
        drafters = [gguf(source, assistant, kind, folder) for kind in ("q8_0", "q4_0")]
        heats = _draft_heats(drafters, speculations[1:3], samples=samples)
        own = heats[0][0] | heats[1][2]
    # Several rows take other kernels than one, so the type and the attention are chosen again.
    return [plain, Entry("llama.cpp, speculative", own, [models, attention, *heats], plain.name)]


def _draft_heats(
    models: Sequence[str], alone: Sequence[Settings], *, samples: bool
) -> list[list[Settings]]:
    """The text is the target's, however few bits its assistant has. N-grams also run `alone`."""
    ngrams = {"spec-ngram-simple-size-n": 3, "spec-ngram-simple-size-m": 7}
    return [
        [{"spec-type": "draft-simple", "model-draft": model} for model in models],
        [
            {"spec-draft-n-max": count, "spec-draft-p-min": least}
            for count, least in ((1, 0), (2, 0), (3, 0), (3, 0.6), (7, 0.6), (7, 0.8))
        ],
        [{}, *[{"spec-draft-sampling": "probabilistic", "spec-draft-p-min": 0}] * samples],
        [
            {},
            {"spec-type": "ngram-simple,draft-simple", **ngrams},
            *({**settings, "model-draft": None} for settings in alone),
        ],
    ]


def llama_program(source: Path, name: str) -> str:
    if not (path := source / "build/bin" / name).is_file():
        raise SpecjaxError(f"{path} does not exist. docs/results.md says how to build it.")
    return str(path)


def gguf(source: Path, model: str, kind: str, folder: Path) -> str:
    path = folder.resolve() / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return str(path)
    partial = path.with_suffix(".partial")
    if kind not in GGUF_TYPES[16]:
        whole = gguf(source, model, "f16", folder)
        command = [llama_program(source, "llama-quantize"), whole, partial, kind]
    else:
        checkpoint, options = Checkpoint(model), ("--outtype", kind, "--outfile", partial)
        checkpoint.tensors()  # It downloads the weights, and refuses pickled ones.
        for name in ("tokenizer.json", "tokenizer_config.json"):
            checkpoint.find(name)
        command = [sys.executable, source / "convert_hf_to_gguf.py", checkpoint.folder, *options]
    if (done := subprocess.run(command, capture_output=True, errors="replace")).returncode:
        raise SpecjaxError(f"llama.cpp could not convert {model}:\n{done.stderr[-1500:]}")
    return str(partial.rename(path))
