"""The files behind a name: a file, a folder, or a data set on the hub."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

from specjax.data import hub
from specjax.data.names import is_about_data, is_data, split_of, suffix_of
from specjax.errors import SpecjaxError, some_of

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 8


def data_files(source: str | os.PathLike[str]) -> list[Path]:
    """The local files, in reading order. Those of a hub data set are downloaded first."""
    name = os.fspath(source)
    if not name.strip() or "\0" in name:
        raise SpecjaxError(f"{name!r} is not a path.")
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return _folder_files(path)
    if os.path.exists(path):
        return [path]
    # A mistyped path must not be sent to the hub.
    is_local = not isinstance(source, str) or suffix_of(name) or os.path.isdir(path.parent)
    if not is_local and hub.NAME.fullmatch(name):
        return hub.download(name)
    raise SpecjaxError(
        f"{name} cannot be read: there is no such file or folder. Check the path. A data set on "
        "the hub is named OWNER/NAME, or OWNER/NAME:CONFIG:SPLIT."
    )


def check_apart(source: str | os.PathLike[str], written: Mapping[str, Path]) -> None:
    """Refuse output paths, given by their option's name, that lie in a folder read as data."""
    folder = Path(os.path.expanduser(source))
    for name, path in written.items():
        if os.path.isdir(folder) and Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
            raise SpecjaxError(
                f"{name} ({path}) lies in the data folder {source}, and would be read as data. "
                "Move it, or name the data's files."
            )


def _folder_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise SpecjaxError(f"{error.filename} cannot be read: {error.strerror}. Check the folder.")

    files: list[Path] = []
    skipped: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        # A link to a folder may lead back up.
        passed = [n for n in folders if is_about_data(n) or Path(parent, n).is_symlink()]
        outputs = _own_outputs(Path(parent), [*folders, *names])
        passed += [name for name in folders if name in outputs]
        folders[:] = [name for name in folders if name not in passed]
        skipped += [Path(parent, name) for name in passed]
        for name in names:
            is_read = is_data(name) and name not in outputs
            (files if is_read else skipped).append(Path(parent, name))
    names = [str(path.relative_to(folder)) for path in sorted(skipped)]
    listed = some_of(names, _NAMES_SHOWN)
    if not files:
        raise SpecjaxError(
            f"{folder} holds no data files{f', only {listed}' if names else ''}. They must end in "
            ".jsonl, .json, .csv, .tsv, .txt, .parquet or .arrow."
        )
    if skipped:
        logger.warning("Skipped in %s: %s.", folder, listed)
    if {"train", "test"} <= {split_of(path.relative_to(folder).as_posix()) for path in files}:
        raise SpecjaxError(f"{folder} holds both train and test files. Name those that you mean.")
    return sorted(files)


def _own_outputs(folder: Path, entries: list[str]) -> list[str]:
    """The entries that specjax wrote: all of a run or a store, and an evaluation's results."""
    markers = {"run.json", "metrics.jsonl"}, {"store.json", "examples.index"}
    if any(names.issubset(entries) for names in markers):
        return entries
    if "measurements" in entries and any(folder.glob("measurements/replies-*.json")):
        return ["measurements", "report.json", "report.csv"]
    return []
