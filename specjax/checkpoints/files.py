"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever read."""

import contextlib
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from specjax.checkpoints import gguf
from specjax.checkpoints.lora.adapter import Adapter
from specjax.checkpoints.lora.config import AdapterConfig
from specjax.checkpoints.quantization import check_quantization
from specjax.checkpoints.sources import ADAPTER_CONFIG, CONFIG, Source
from specjax.checkpoints.tensors import FLOATS, FP8, SCALES, Tensor, list_tensors, unwrapped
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

    def tensors(self, filename: str = _WEIGHTS) -> dict[str, "Tensor"]:
        """Every tensor of this weight file, or else of the shards. Reads their headers only.

        An FP8 matrix and its scales count as one tensor. Names lose trainers' wrapper prefixes.
        An adapter's changes are merged into a tensor when that is read.
        """
        if self.base and self.adapter:
            stored = self.base.tensors(filename)
            return self.adapter.apply(stored, self.config) if filename == _WEIGHTS else stored
        filenames = [filename]
        is_sharded = filename == _WEIGHTS and (self.folder / _INDEX).is_file()
        # With an index at hand, the hub need not be asked for a single file.
        if not ((self.folder / filename).is_file() if is_sharded else self.find(filename)):
            index = self.settings(_INDEX)
            if index is None:
                gguf.refuse_among(self.name, self.source.filenames())
                raise SpecjaxError(
                    f"{self.name} has neither {_WEIGHTS} nor {_INDEX}. Download the weights; "
                    "pickled ones (.bin, .pt) are never read and must be converted to safetensors."
                )
            filenames = sorted(set(map(str, index.section("weight_map").values.values())))
            if outside := [name for name in filenames if Path(name).name != name]:
                raise index.error(f"the shard {outside[0]} is not a file of this folder.")
        found: dict[str, Tensor] = {}
        for shard in filenames:
            path = self.find(shard)
            if path is None:
                raise SpecjaxError(f"{self.name} lacks the shard {shard}. Download it again.")
            for tensor in list_tensors(path):
                if found.setdefault(unwrapped(tensor.name), tensor) is not tensor:
                    raise SpecjaxError(f"{self.name}: two shards hold {tensor.name}. Remove one.")
        quantised = [name for name, tensor in found.items() if tensor.dtype == FP8]
        block = check_quantization(self.config) if quantised else None
        for name in quantised:
            found[name] = found[name]._replace(scales=found.pop(name + SCALES, None), block=block)
        return found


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
        "Unexpected tensors": tensors.keys() - wanted.keys(),
        "Wrong shapes": [
            f"{t.name} is {list(t.shape)}, not {list(wanted[key])}"
            for key, t in both.items()
            if t.shape != wanted[key]
        ],
        "Quantised tensors": [
            f"{t.name} is {t.dtype}"
            for key, t in both.items()
            if key not in indices and t.dtype not in (*FLOATS, FP8)
        ],
        "Indices that are not integers": [
            key for key in both.keys() & indices if both[key].dtype not in ("I32", "I64")
        ],
        "FP8 tensors without usable scales": [
            fault for t in both.values() if t.dtype == FP8 and (fault := t.scale_fault())
        ],
    }
    if found := [
        f"{kind}: {some_of(sorted(names), 5)}." for kind, names in problems.items() if names
    ]:
        raise SpecjaxError(
            f"The weights of {name} do not fit its config.json. {' '.join(found)} "
            "Use a complete checkpoint of a supported model, unquantised or in FP8."
        )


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
