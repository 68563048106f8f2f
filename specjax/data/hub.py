"""Data sets on the Hugging Face hub.

`datasets` decides which files form a split. It sees only the names of the repository's data files,
so it cannot run a loading script or unpickle anything. Our own reader parses the downloaded files.
"""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from specjax.data.names import is_data, split_of
from specjax.errors import SpecjaxError, first_line

logger = logging.getLogger(__name__)

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?(:[^:]+){0,2}")
# `datasets` would follow a URL, an absolute path or `..` in a card out of the repository.
_LEAVES_REPOSITORY = re.compile(r"^[/~]|[:\\]|(^|/)\.\.(/|$)")

_Splits = dict[str, list[str]]


def download(name: str) -> list[Path]:
    """Download `owner/name[@revision][:config][:split]`, with all files from one commit."""
    head, *choices = name.split(":")
    repository = head.partition("@")[0]
    info, files = _listing(head, f"{name} is not a file or a folder, and")
    if not files:
        raise SpecjaxError(
            f"{repository} has no JSON, CSV, text, Parquet or Arrow files, and a loading script is "
            f"never run. Try the hub's own conversion: {repository}@refs/convert/parquet."
        )
    try:
        configs, default = _configs(files, (info.card_data or {}).get("configs") or [])
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SpecjaxError(
            f"The card of {repository} lists its files wrongly. Download them, and pass the folder."
        ) from None
    config, split = _choose(head, choices, configs, default)
    if not (chosen := configs[config][split]):
        raise SpecjaxError(f"{head}:{config}:{split} has no data files. Choose another split.")
    return _fetch(repository, chosen, info.sha, f"{head}:{config}:{split}")


def download_matching(repository: str, patterns: list[str]) -> list[Path]:
    """Download the data files whose paths match, whatever the card says."""
    info, files = _listing(repository, f"{repository} is needed, but")
    chosen = [f for f in files if any(PurePosixPath("/", f).match(f"/{p}") for p in patterns)]
    if not chosen:
        raise SpecjaxError(
            f"{repository} has no {' or '.join(patterns)} any more. Download it, and pass its file."
        )
    return _fetch(repository, chosen, info.sha, repository)


def _listing(name: str, subject: str) -> tuple[Any, list[str]]:
    """Return the hub's record of `owner/name[@revision]`, and the names of its data files."""
    repository, _, revision = name.partition("@")
    try:
        info = huggingface_hub.dataset_info(repository, revision=revision or None)
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise _not_served(subject, error) from None
    return info, sorted(file.rfilename for file in info.siblings or () if is_data(file.rfilename))


def _fetch(repository: str, files: list[str], commit: str | None, title: str) -> list[Path]:
    logger.info("Fetching %s (files: %d)", title, len(files))
    paths = []
    for file in files:
        try:
            path = huggingface_hub.hf_hub_download(
                repository, file, repo_type="dataset", revision=commit
            )
        except Exception as error:
            raise _not_served(f"{repository} lists {file}, but", error) from None
        paths.append(Path(path))
    return paths


def _not_served(subject: str, error: Exception) -> SpecjaxError:
    cause = first_line(error)
    return SpecjaxError(
        f"{subject} the hub did not serve it ({cause}). Check the name and the connection; a gated "
        "data set needs `hf auth login`. Offline, pass the folder of a downloaded copy."
    )


def _configs(files: list[str], declared: list[Any]) -> tuple[dict[str, _Splits], str]:
    """Return each config's files by split, and the name of the default config."""
    if not declared and all(split_of(file.partition("/")[2]) for file in files):
        # The hub's Parquet conversions have no card, and a folder for each config.
        tops = sorted({file.partition("/")[0] for file in files})
        declared = [{"config_name": top, "data_dir": top} for top in tops]
    named = {str(config.get("config_name", "default")): config for config in declared or [{}]}
    default = next((name for name in named if named[name].get("default")), "default")
    with tempfile.TemporaryDirectory() as root:
        # Empty files stand in for the repository's, in lower case so that Train.csv is a split.
        for path in (Path(f"{root}/{file.lower()}") for file in files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return {name: _splits(files, config, root) for name, config in named.items()}, default


def _splits(files: list[str], config: Mapping[str, Any], root: str) -> _Splits:
    from datasets import data_files  # The import takes seconds.

    def inside(path: str) -> str:
        if _LEAVES_REPOSITORY.search(path):
            raise ValueError(path)
        return os.path.normpath(path.lower())

    def matching(patterns: list[str]) -> list[str]:
        found = set()
        for pattern in map(inside, patterns):
            with contextlib.suppress(FileNotFoundError):
                found.update(map(Path, data_files.resolve_pattern(pattern, folder)))
        return [file for file in files if Path(root, file.lower()) in found]

    folder = str(Path(root, inside(config.get("data_dir") or "")))
    if (listed := config.get("data_files")) is not None:
        return {name: matching(own) for name, own in data_files.sanitize_patterns(listed).items()}
    if not (everything := matching(["**"])):
        return {"train": []}
    splits = {str(k): matching(own) for k, own in data_files.get_data_patterns(folder).items()}
    # Files that name no split are the train split, unless others are named so.
    unnamed = sorted(set(everything).difference(*splits.values()))
    return ({"train": unnamed} if unnamed else {}) | splits


def _choose(
    head: str, choices: list[str], configs: dict[str, _Splits], default: str
) -> tuple[str, str]:
    def pick(kind: str, asked: str | None, usual: str, names: Collection[str]) -> str:
        name = asked or (next(iter(names)) if len(names) == 1 else usual)
        if name not in names:
            problem = f"has no {kind} {asked!r}" if asked else f"needs a {kind}"
            raise SpecjaxError(
                f"{head} {problem}. Write {head}:CONFIG:SPLIT, with a {kind} out of "
                f"{', '.join(names)}."
            )
        return name

    config, split = [*choices, None, None][:2]
    names_a_split = len(configs) == 1 or any(config in splits for splits in configs.values())
    if split is None and config not in configs and names_a_split:
        config, split = None, config
    config = pick("config", config, default, configs)
    return config, pick("split", split, "train", configs[config])
