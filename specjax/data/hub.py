"""Data sets on the Hugging Face hub. Only data files are fetched, and no script of theirs runs."""

import fnmatch
import logging
import posixpath
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from specjax.data.names import is_data, split_of
from specjax.errors import SpecjaxError, first_line

logger = logging.getLogger(__name__)

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?(:[^:]+){0,2}")

_Splits = dict[str, list[str]]


def download(name: str) -> list[Path]:
    """The files of `owner/name[@revision][:config][:split]`, all from one commit."""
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
    except (AttributeError, KeyError, TypeError):
        raise SpecjaxError(
            f"The card of {repository} lists its files wrongly. Download them, and pass the folder."
        ) from None
    config, split = _choose(head, choices, configs, default)
    if not (chosen := configs[config][split]):
        raise SpecjaxError(f"{head}:{config}:{split} has no data files. Choose another split.")
    logger.info("Fetching %s:%s:%s (files: %d)", head, config, split, len(chosen))
    return _fetch(repository, chosen, info.sha)


def download_matching(repository: str, patterns: list[str]) -> list[Path]:
    """The data files whose paths match, whatever the card says."""
    info, files = _listing(repository, f"{repository} is needed, but")
    if not (chosen := _matching(files, "", patterns)):
        raise SpecjaxError(
            f"{repository} has no {' or '.join(patterns)} any more. Download it, and pass its file."
        )
    logger.info("Fetching %s (files: %d)", repository, len(chosen))
    return _fetch(repository, chosen, info.sha)


def _listing(name: str, subject: str) -> tuple[Any, list[str]]:
    """What the hub says of `owner/name[@revision]`, and its data files."""
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        info = huggingface_hub.dataset_info(repository, revision=revision or None)
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise _not_served(subject, error) from None
    return info, sorted(file.rfilename for file in info.siblings or () if is_data(file.rfilename))


def _fetch(repository: str, files: list[str], commit: str | None) -> list[Path]:
    import huggingface_hub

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
    """Each config's files by split, and the default config, as the card declares them."""
    if not declared:
        # Laid out as CONFIG/SPLIT/FILE or CONFIG/SPLIT.EXT, as the hub's conversions are.
        tops = sorted({file.partition("/")[0] for file in files})
        if all("/" in file and split_of(file.partition("/")[2]) for file in files):
            declared = [{"config_name": top, "data_dir": top} for top in tops]
    configs, default = {}, "default"
    for config in declared or [{}]:
        name = str(config.get("config_name", "default"))
        configs[name] = _splits(files, config)
        default = name if config.get("default") else default
    return configs, default


def _splits(files: list[str], config: Mapping[str, Any]) -> _Splits:
    folder, listed = config.get("data_dir") or "", config.get("data_files")
    if listed is None:
        splits: _Splits = {}
        for file in _matching(files, folder, "**"):
            splits.setdefault(split_of(file.removeprefix(folder)) or "", []).append(file)
        unnamed = splits.pop("", [])
        return splits if "train" in splits or not unnamed else splits | {"train": unnamed}
    if isinstance(listed, str) or all(isinstance(entry, str) for entry in listed):
        return {"train": _matching(files, folder, listed)}
    return {str(entry["split"]): _matching(files, folder, entry["path"]) for entry in listed}


def _matching(files: list[str], folder: str, patterns: str | list[str]) -> list[str]:
    def matches(file: str, pattern: str) -> bool:
        pattern = posixpath.normpath(posixpath.join(folder, pattern))
        # fnmatch lets a single star cross folders too.
        fits = "**" in pattern or file.count("/") == pattern.count("/")
        return fits and fnmatch.fnmatchcase(file, pattern.replace("**/", "*"))

    patterns = [patterns] if isinstance(patterns, str) else patterns
    return [file for file in files if any(matches(file, pattern) for pattern in patterns)]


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
