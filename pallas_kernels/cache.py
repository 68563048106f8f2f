"""Where compiled code, measured costs and training's store are kept between runs."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import platformdirs

logger = logging.getLogger(__name__)


def cache_folder(name: str) -> Path:
    """A folder under `SPECJAX_CACHE` or the user's cache; a temporary one if that is unusable."""
    root = os.environ.get("SPECJAX_CACHE") or platformdirs.user_cache_path("specjax")
    folder = Path(root).expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        logger.warning("Compiled code cannot be cached (%s). Set SPECJAX_CACHE to a folder.", error)
        return Path(_private_folder().name)
    return folder


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="specjax-")
