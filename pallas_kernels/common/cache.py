"""The cache folder, which keeps compiled code, measured costs and training data between runs."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder(name: str = "") -> Path:
    """A folder under `SPECJAX_CACHE` or the user's cache. It may be missing or read-only."""
    root = os.environ.get("SPECJAX_CACHE") or platformdirs.user_cache_path("specjax")
    return Path(root).expanduser().absolute() / name


def make_writable(folder: Path) -> Path:
    """Create the folder, and raise `OSError` unless files can be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return folder
