"""One folder or hub repository, and the files in it."""

import json
import os
from pathlib import Path

from specjax.checkpoints import gguf
from specjax.checkpoints.downloads import fetch, fetch_first, list_files
from specjax.errors import SpecjaxError
from specjax.settings import Settings

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


class Source:
    """A folder that exists is a folder. Any other name is a hub id, and may end in `@revision`.

    For a hub id, `repository` is the id alone and `revision` is the commit. A folder has neither.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name).strip():
            raise SpecjaxError(f"A model must be a hub id or a folder, not {name!r}.")
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))
        self.repository: str | None = None
        self.revision: str | None = None
        if os.path.isdir(self.folder):
            return
        gguf.refuse_file(self.name, self.folder)
        if os.path.isfile(self.folder):
            raise SpecjaxError(f"{self.name} is a file. Pass the folder that holds config.json.")
        repository, at, revision = self.name.partition("@")
        is_path = repository.startswith((".", "/", "~")) or repository.count("/") > 1
        if not isinstance(name, str) or is_path or not repository:
            raise SpecjaxError(f"The folder {self.name} does not exist. Check the path.")
        if at and not revision.strip():
            raise SpecjaxError(f"{name} names no revision. Add a branch, tag or commit.")
        # A snapshot's folder is named after its commit, which pins every later file.
        self.folder = fetch_first(repository, revision or None, CONFIG, ADAPTER_CONFIG).parent
        self.repository, self.revision = repository, self.folder.name

    def find(self, filename: str) -> Path | None:
        """The path of a file, downloaded if need be; None if there is no such file."""
        path = self.folder / filename
        if self.repository and not path.is_file():
            return fetch(self.repository, filename, self.folder)
        return path if path.is_file() else None

    def settings(self, filename: str) -> Settings | None:
        path, source = self.find(filename), f"{self.name.rstrip('/')}/{filename}"
        if path is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, OSError, RecursionError) as error:
            raise SpecjaxError(f"{source} is cut or not JSON ({error}). Restore it.") from None
        if not isinstance(values, dict):
            raise SpecjaxError(f"{source} must hold a JSON object. Restore it.")
        return Settings(values, source)

    def filenames(self) -> list[str]:
        """To explain why a file is missing. Empty if they cannot be listed."""
        if self.repository:
            return list_files(self.repository, self.revision)
        return sorted(path.name for path in self.folder.glob("*"))
