"""Recognises llama.cpp's GGUF files, only to say why they do not load."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from specjax.errors import SpecjaxError

_SUFFIX, _MAGIC = ".gguf", b"GGUF"
_REMEDY = (
    "specjax reads only safetensors, so pass the hub id or folder of the model that the GGUF was "
    "converted from. Its model card names that as the base model."
)


def refuse_file(name: str, path: Path) -> None:
    """By its suffix or, since Ollama's files have none, by its first bytes."""
    is_gguf = name.partition("@")[0].lower().endswith(_SUFFIX) or path.suffix.lower() == _SUFFIX
    if not is_gguf and os.path.isfile(path):
        with contextlib.suppress(OSError), path.open("rb") as file:
            is_gguf = file.read(len(_MAGIC)) == _MAGIC
    if is_gguf:
        raise SpecjaxError(f"{name} is a GGUF file. {_REMEDY}")


def refuse_among(name: str, filenames: Collection[str]) -> None:
    """Refuse a folder or repository whose only weights are GGUF."""
    suffixes = {Path(filename).suffix.lower() for filename in filenames}
    if _SUFFIX in suffixes and ".safetensors" not in suffixes:
        raise SpecjaxError(f"{name} holds its weights only as GGUF. {_REMEDY}")
