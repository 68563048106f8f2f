"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever read."""

import json
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from specjax.errors import SpecjaxError
from specjax.settings import Settings
from specjax.weights import Precision, Shape, Weights

logger = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")


class Checkpoint:
    """Files are fetched as they are asked for, so a wrong model is refused before its weights."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name).strip():
            raise SpecjaxError(f"A model must be a hub id or a folder, not {name!r}.")
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))
        self._revision = None
        if os.path.isfile(self.folder):
            raise SpecjaxError(f"{self.name} is a file. Pass the folder that holds config.json.")
        if not os.path.isdir(self.folder):
            if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise SpecjaxError(f"The folder {self.name} does not exist. Check the path.")
            # A snapshot's folder is named after its commit, which pins every later file.
            self.folder = _fetch_config(self.name).parent
            self._revision = self.folder.name
        config = self.settings("config.json")
        if config is None:
            raise SpecjaxError(f"{self.name} has no config.json. Pass a model's own folder.")
        self.config = config

    def find(self, filename: str) -> Path | None:
        """The path of a file, downloaded if need be; None if the checkpoint has no such file."""
        path = self.folder / filename
        if self._revision and not path.is_file():
            return _fetch(self.name, filename, self._revision)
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

    def tensors(self) -> dict[str, "Tensor"]:
        """Every tensor of the weight files. Reads their headers only."""
        filenames = [_WEIGHTS]
        if self.find(_WEIGHTS) is None:
            index = self.settings(_INDEX)
            if index is None:
                raise SpecjaxError(
                    f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Download the weights; "
                    "pickled ones (.bin, .pt) are never read and must be converted to safetensors."
                )
            filenames = sorted(set(map(str, index.section("weight_map").values.values())))
            if outside := [name for name in filenames if Path(name).name != name]:
                raise index.error(f"the shard {outside[0]} is not a file of this folder.")
        found: dict[str, Tensor] = {}
        for filename in filenames:
            path = self.find(filename)
            if path is None:
                raise SpecjaxError(f"{self.name} lacks the shard {filename}. Download it again.")
            for tensor in _list_tensors(path):
                if found.setdefault(tensor.name, tensor) is not tensor:
                    raise SpecjaxError(f"{self.name}: two shards hold {tensor.name}. Remove one.")
        return found


class Tensor(NamedTuple):
    path: Path
    name: str
    shape: Shape
    dtype: str

    def read(self) -> np.ndarray:
        # A memory map would keep the whole file resident beside the loaded weights.
        with safe_open(self.path, "numpy", backend="pread") as file:
            return file.get_tensor(self.name)


class StoredWeights(Weights):
    """The weights of a checkpoint, read a tensor at a time."""

    def __init__(self, precision: Precision, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(precision)
        self._tensors = tensors

    def read(self, name: str, shape: Shape) -> np.ndarray:
        return self._tensors[name].read()

    def names(self) -> Collection[str]:
        return self._tensors


def check_tensors(name: str, tensors: Mapping[str, Tensor], wanted: Mapping[str, Shape]) -> None:
    """Refuse a checkpoint unless it holds exactly the wanted tensors."""

    def listed(names: Iterable[str]) -> str:
        names = sorted(names)
        return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

    both = {key: tensors[key] for key in wanted.keys() & tensors.keys()}
    problems = {
        "Missing tensors": wanted.keys() - tensors.keys(),
        "Unexpected tensors": tensors.keys() - wanted.keys(),
        "Wrong shapes": [
            f"{t.name} is {list(t.shape)}, not {list(wanted[key])}"
            for key, t in both.items()
            if t.shape != wanted[key]
        ],
        "Quantised tensors": [
            f"{t.name} is {t.dtype}" for t in both.values() if t.dtype not in _FLOATS
        ],
    }
    if found := [f"{kind}: {listed(names)}." for kind, names in problems.items() if names]:
        raise SpecjaxError(
            f"The weights of {name} do not fit its config.json. {' '.join(found)} "
            "Use a complete, unquantised checkpoint of a supported model."
        )


def _list_tensors(path: Path) -> list[Tensor]:
    try:
        with safe_open(path, "numpy", backend="pread") as file:
            views: dict[str, Any] = {name: file.get_slice(name) for name in file.offset_keys()}
            return [Tensor(path, k, tuple(v.get_shape()), v.get_dtype()) for k, v in views.items()]
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read ({error}). Check its permissions.") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise SpecjaxError(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from None
        raise SpecjaxError(f"{path} is cut or damaged ({error}). Download it again.") from None


def _fetch_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "config.json"))
    except Exception as error:  # The hub's errors and its HTTP client's share no narrower base.
        raise SpecjaxError(
            f"{repository} is not a folder, and the hub did not serve it ({_summary(error)}). "
            "Check the name and the connection; a gated model needs `hf auth login`."
        ) from None


def _fetch(repository: str, filename: str, revision: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(repository, filename, revision=revision) is not None:
        return None  # The file is not in the snapshot, and the cache knows that the hub lacks it.
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # A mirror's plain 404 arrives as this error too.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        logger.warning(
            "The hub is out of reach and %s is not cached. Going on as if %s had no such file.",
            filename,
            repository,
        )
        return None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise SpecjaxError(
            f"{repository}/{filename} could not be downloaded ({_summary(error)}). Try again."
        ) from None


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
