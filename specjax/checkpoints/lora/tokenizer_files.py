"""Chooses an adapter's tokenizer files: its own where it has them, and else its base's."""

import atexit
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from specjax.checkpoints.sources import CONFIG, Source

_SETTINGS, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def tokenizer_folder(adapter: Source, base: Source, older: Sequence[str]) -> Path:
    """A folder with the vocabulary, the settings and the chat template, each whole from one side.

    `older` are the files that stand in for a `tokenizer.json`. A folder that mixes both sides
    lasts until the process ends.
    """
    words = adapter if any(map(adapter.find, _VOCABULARIES)) else base
    settings = adapter if adapter.find(_SETTINGS) else base
    template = adapter if adapter.find(_TEMPLATE) or _inline_template(adapter) else base
    special = adapter if adapter.find(_SPECIAL) else settings
    owners = dict.fromkeys(["tokenizer.json"] if words.find("tokenizer.json") else older, words)
    owners |= {_SETTINGS: settings, _SPECIAL: special, _TEMPLATE: template}
    paths = {name: path for name, owner in owners.items() if (path := owner.find(name))}
    if len(set(owners.values())) == 1:
        return words.folder

    folder = Path(tempfile.mkdtemp(prefix="specjax-tokenizer-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, path in {**paths, CONFIG: base.folder / CONFIG}.items():
        shutil.copyfile(path, folder / name)
    if (template.folder / _MORE_TEMPLATES).is_dir():
        shutil.copytree(template.folder / _MORE_TEMPLATES, folder / _MORE_TEMPLATES)
    inline = _inline_template(template)
    if _TEMPLATE not in paths and template is not settings and isinstance(inline, str):
        (folder / _TEMPLATE).write_text(inline, encoding="utf-8")
    return folder


def _inline_template(source: Source) -> object:
    settings = source.settings(_SETTINGS)
    return settings and settings.get("chat_template")
