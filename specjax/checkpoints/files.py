"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever read."""

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from specjax.checkpoints import gguf
from specjax.checkpoints.lora.adapter import Adapter
from specjax.checkpoints.lora.config import AdapterConfig
from specjax.checkpoints.quantization import (
    Scheme,
    check_quantization,
    gather,
    holds_codes,
    read_sidecar,
)
from specjax.checkpoints.sources import ADAPTER_CONFIG, CONFIG, Source
from specjax.checkpoints.tensors import FLOATS, Tensor, list_tensors, unwrapped
from specjax.checkpoints.weights import Shape
from specjax.errors import SpecjaxError, some_of
from specjax.settings import Settings

logger = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """Files are fetched as they are asked for, so a wrong model is refused before its weights.

    For a LoRA `adapter`, `config` and `tensors` are those of its `base` with the adapter merged
    in, while `name`, `folder`, `repository` and `revision` are the adapter's own.
    """

    def __init__(self, name: str | os.PathLike[str], *, is_base: bool = False) -> None:
        self.source = source = Source(name)
        self.name, self.folder = source.name, source.folder
        self.repository, self.revision = source.repository, source.revision
        self.base: Checkpoint | None = None
        self.adapter: Adapter | None = None
        if settings := _adapter_settings(source):
            if is_base:
                raise SpecjaxError(f"{self.name} is an adapter too, and adapters do not stack.")
            lora = AdapterConfig(settings)
            self.base = _open_base(source, lora)
            self.adapter = Adapter(source, lora)
            self.config: Settings = self.adapter.resize(self.base.config)
        elif config := source.settings(CONFIG):
            self.config = config
        else:
            gguf.refuse_among(self.name, source.filenames())
            raise SpecjaxError(f"{self.name} has no config.json. Pass a model's own folder.")

    def find(self, filename: str) -> Path | None:
        """The path of a file, downloaded if need be; None if the checkpoint has no such file.

        An adapter's own file comes before its base's.
        """
        return self.source.find(filename) or (self.base.find(filename) if self.base else None)

    def settings(self, filename: str) -> Settings | None:
        return self.source.settings(filename) or (self.base and self.base.settings(filename))

    @functools.cached_property
    def scheme(self) -> Scheme | None:
        """How the release is quantised, as far as is known. See `find_scheme`."""
        return self.base.scheme if self.base else check_quantization(self.config)

    def find_scheme(self) -> Scheme | None:
        """Also look beside `config.json`. That asks the hub, so it waits for a reason."""
        if self.scheme is None:
            self.scheme = self.base.find_scheme() if self.base else read_sidecar(self.settings)
        return self.scheme

    def tensors(self, filename: str = _WEIGHTS) -> dict[str, "Tensor"]:
        """Every tensor of this weight file, or else of the shards. Reads their headers only.

        A quantised matrix and its scales count as one tensor. Names lose trainers' wrapper
        prefixes. An adapter's changes are merged into a tensor when that is read.
        """
        if self.base and self.adapter:
            stored = self.base.tensors(filename)
            return self.adapter.apply(stored, self.config) if filename == _WEIGHTS else stored
        found: dict[str, Tensor] = {}
        for shard in self._shards(filename):
            path = self.find(shard)
            if path is None:
                raise SpecjaxError(f"{self.name} lacks the shard {shard}. Download it again.")
            for tensor in list_tensors(path):
                if found.setdefault(unwrapped(tensor.name), tensor) is not tensor:
                    raise SpecjaxError(f"{self.name}: two shards hold {tensor.name}. Remove one.")
        if any(holds_codes(name, tensor.dtype) for name, tensor in found.items()):
            is_packed = any(map(holds_codes, found))
            return gather(found, self.find_scheme() if is_packed else self.scheme)
        return found

    def _shards(self, filename: str) -> list[str]:
        is_sharded = filename == _WEIGHTS and (self.folder / _INDEX).is_file()
        # With an index at hand, the hub need not be asked for a single file.
        if (self.folder / filename).is_file() if is_sharded else self.find(filename):
            return [filename]
        index = self.settings(_INDEX)
        if index is None:
            gguf.refuse_among(self.name, self.source.filenames())
            if (scheme := self.find_scheme()) and scheme.filename and self.find(scheme.filename):
                return [scheme.filename]
            raise SpecjaxError(
                f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Download the weights; "
                "pickled ones (.bin, .pt) are never read and must be converted to safetensors."
            )
        places = index.section("weight_map").values
        if any(map(holds_codes, places)):
            self.find_scheme()  # which refuses what it cannot read before a shard is fetched
        filenames = sorted(set(map(str, places.values())))
        if outside := [name for name in filenames if Path(name).name != name]:
            raise index.error(f"the shard {outside[0]} is not a file of this folder.")
        return filenames


def check_tensors(
    name: str,
    tensors: Mapping[str, Tensor],
    wanted: Mapping[str, Shape],
    indices: Collection[str] = (),
) -> None:
    """Refuse a checkpoint unless it holds exactly the wanted tensors. `indices` are integers."""
    both = {key: tensors[key] for key in wanted.keys() & tensors.keys()}
    problems = {
        "Missing tensors": wanted.keys() - tensors.keys(),
        "Unexpected tensors": [
            key for key in tensors.keys() - wanted.keys() if not _is_idle_bias(key, tensors)
        ],
        "Wrong shapes": [
            f"{t.name} is {list(t.shape)}, not {list(wanted[key])}"
            for key, t in both.items()
            if t.shape != wanted[key] and not t.fault
        ],
        "Quantised tensors": [
            f"{t.name} is {t.dtype}"
            for key, t in both.items()
            if key not in indices and t.dtype not in FLOATS and not (t.coded or t.fault)
        ],
        "Indices that are not integers": [
            key for key in both.keys() & indices if both[key].dtype not in ("I32", "I64")
        ],
        "Unusable quantised tensors": [t.fault for t in both.values() if t.fault],
    }
    if found := [
        f"{kind}: {some_of(sorted(names), 5)}." for kind, names in problems.items() if names
    ]:
        raise SpecjaxError(
            f"The weights of {name} do not fit its config.json. {' '.join(found)} "
            "Use a complete checkpoint of a supported model."
        )


def _is_idle_bias(key: str, tensors: Mapping[str, Tensor]) -> bool:
    """Early AutoGPTQ gave every quantised module a bias, of zeros if the model has none."""
    weight = tensors.get(f"{key.removesuffix('.bias')}.weight") if key.endswith(".bias") else None
    is_beside_codes = weight is not None and bool(weight.coded or weight.fault)
    return is_beside_codes and tensors[key].dtype in FLOATS and not tensors[key].read().any()


def _adapter_settings(source: Source) -> Settings | None:
    """None for a whole model. Some trainers save a config.json beside an adapter."""
    if not (source.folder / CONFIG).is_file():
        return source.settings(ADAPTER_CONFIG)
    has_weights = any((source.folder / name).is_file() for name in (_WEIGHTS, _INDEX))
    if not has_weights:  # A cached model must load without a question to the hub.
        with contextlib.suppress(SpecjaxError):  # Fetching the weights reports a failing hub.
            source.find(ADAPTER_CONFIG)
    if not (source.folder / ADAPTER_CONFIG).is_file():
        return None
    if not (has_weights or source.find(_INDEX) or source.find(_WEIGHTS)):
        return source.settings(ADAPTER_CONFIG)
    logger.warning(
        "%s holds both a model and an adapter, and only the model is loaded. If the adapter is "
        "not merged into it, move the adapter's files to a folder of their own and pass that.",
        source.name,
    )
    return None


def _open_base(adapter: Source, config: AdapterConfig) -> Checkpoint:
    """A relative path starts at the working directory, as in peft, or else at the adapter."""
    folders = Path(os.path.expanduser(config.base)), adapter.folder / config.base
    if os.path.isdir(folders[0]):
        name = config.base
    elif os.path.isdir(folders[1]):
        name = os.fspath(folders[1])
    else:
        name = f"{config.base}@{config.revision}" if config.revision else config.base
    try:
        return Checkpoint(name, is_base=True)
    except SpecjaxError as error:
        raise SpecjaxError(
            f"{adapter.name} is a LoRA adapter, and its base model cannot be opened. {error} If "
            f"the base is elsewhere, set base_model_name_or_path in {ADAPTER_CONFIG} to its hub id "
            "or folder."
        ) from None
