"""A model's files, in a folder or on the hub. Only JSON and safetensors are ever read."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pallas_kernels import Backend
from specjax.checkpoints.downloads import fetch, fetch_config
from specjax.checkpoints.quantization import (
    Block,
    check_quantization,
    dequantize,
    enclosing,
    scale_shape,
)
from specjax.checkpoints.weights import Index, Shape, Weights
from specjax.errors import SpecjaxError, some_of
from specjax.settings import Settings

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
_FP8, _EXPONENTS, _SCALES = "F8_E4M3", "F8_E8M0", "_scale_inv"
# What DDP, torch.compile, FSDP, activation checkpointing and peft put around a module.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.|module\.)+"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
_TYPES = {
    "I32": np.int32,
    "I64": np.int64,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    _FP8: jnp.float8_e4m3fn,
    _EXPONENTS: jnp.float8_e8m0fnu,
}


class Checkpoint:
    """Files are fetched as they are asked for, so a wrong model is refused before its weights."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name).strip():
            raise SpecjaxError(f"A model must be a hub id or a folder, not {name!r}.")
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))
        self.revision = None
        if os.path.isfile(self.folder):
            raise SpecjaxError(f"{self.name} is a file. Pass the folder that holds config.json.")
        if not os.path.isdir(self.folder):
            if not isinstance(name, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
                raise SpecjaxError(f"The folder {self.name} does not exist. Check the path.")
            # A snapshot's folder is named after its commit, which pins every later file.
            self.folder = fetch_config(self.name).parent
            self.revision = self.folder.name
        config = self.settings("config.json")
        if config is None and (self.folder / "adapter_config.json").is_file():
            raise SpecjaxError(
                f"{self.name} holds an adapter and no model. Merge it into its base model, with "
                "peft's merge_and_unload, and pass the folder that you save that in."
            )
        if config is None:
            raise SpecjaxError(f"{self.name} has no config.json. Pass a model's own folder.")
        self.config = config

    def find(self, filename: str) -> Path | None:
        """The path of a file, downloaded if need be; None if the checkpoint has no such file."""
        path = self.folder / filename
        if self.revision and not path.is_file():
            return fetch(self.name, filename, self.folder)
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

    def tensors(self, filename: str = _WEIGHTS) -> dict[str, "Tensor"]:
        """Every tensor of this weight file, or else of the shards. Reads their headers only.

        An FP8 matrix and its scales count as one tensor. Names lose trainers' wrapper prefixes.
        """
        filenames = [filename]
        is_sharded = filename == _WEIGHTS and (self.folder / _INDEX).is_file()
        # With an index at hand, the hub need not be asked for a single file.
        if not ((self.folder / filename).is_file() if is_sharded else self.find(filename)):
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
        for shard in filenames:
            path = self.find(shard)
            if path is None:
                raise SpecjaxError(f"{self.name} lacks the shard {shard}. Download it again.")
            for tensor in _list_tensors(path):
                if found.setdefault(_WRAPPERS.sub("", tensor.name), tensor) is not tensor:
                    raise SpecjaxError(f"{self.name}: two shards hold {tensor.name}. Remove one.")
        quantised = [name for name, tensor in found.items() if tensor.dtype == _FP8]
        block = check_quantization(self.config) if quantised else None
        for name in quantised:
            found[name] = found[name]._replace(scales=found.pop(name + _SCALES, None), block=block)
        return found


class Tensor(NamedTuple):
    path: Path
    name: str
    shape: Shape
    dtype: str
    offset: int
    size: int  # in bytes
    scales: "Tensor | None" = None
    block: Block | None = None

    def read(self, widened: str = "float32") -> np.ndarray:
        """The values in their stored type, or as `widened` if they are quantised."""
        # A memory map would keep the whole file resident beside the loaded weights, and
        # safetensors would parse the file's header again for each of thousands of experts.
        count = math.prod(self.shape)
        values = np.fromfile(self.path, _TYPES[self.dtype], count, offset=self.offset)
        if len(values) != count:
            raise self._cut_short()
        values = values.reshape(self.shape)
        if self.scales and self.block:
            return dequantize(values, self.scales.read(), self.block, widened)
        return values

    def read_part(self, index: Index, widened: str = "float32") -> np.ndarray:
        """`read()[index]`, from only the pages of the file that hold it."""
        if self.scales and self.block:
            outer, blocks, inner = enclosing(index, self.block)
            scales = self.scales.read_part(blocks)
            return dequantize(self._stored_part(outer), scales, self.block, widened)[inner]
        return self._stored_part(index)

    def equals(self, other: "Tensor") -> bool:
        return self.shape == other.shape and np.array_equal(self.read(), other.read())

    def _stored_part(self, index: Index) -> np.ndarray:
        try:
            mapped = np.memmap(self.path, _TYPES[self.dtype], "r", self.offset, self.shape)
        except ValueError:
            raise self._cut_short() from None
        return np.array(mapped[index])  # The map ends here, and none of it stays resident.

    def _cut_short(self) -> SpecjaxError:
        return SpecjaxError(f"{self.path} was cut while it was being read. Download it again.")

    def scale_fault(self) -> str | None:
        """Why this FP8 tensor cannot be widened, if it cannot."""
        if self.block is None:
            return f"{self.name} is {self.dtype} and config.json has no quantization_config"
        if len(self.shape) < 2:
            return f"{self.name} is {self.dtype} and not a matrix"
        if self.scales is None:
            return f"{self.name}{_SCALES} is missing"
        if self.scales.shape != (shape := scale_shape(self.shape, self.block)):
            return f"{self.scales.name} is {list(self.scales.shape)}, not {list(shape)}"
        if self.scales.dtype not in (*_FLOATS, _EXPONENTS):
            return f"{self.scales.name} is {self.scales.dtype}, not floating-point"
        return None


class StoredWeights(Weights):
    """The weights of a checkpoint, read a tensor at a time."""

    def __init__(self, precision: Backend, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(precision)
        self._tensors = tensors

    def read(self, name: str, shape: Shape) -> np.ndarray:
        return self._tensors[name].read(self.precision.dtype)

    def read_part(self, name: str, shape: Shape, index: Index) -> np.ndarray:
        return self._tensors[name].read_part(index, self.precision.dtype)

    def names(self) -> Collection[str]:
        return self._tensors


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
            if key not in indices and t.dtype not in (*_FLOATS, _FP8)
        ],
        "Indices that are not integers": [
            key for key in both.keys() & indices if both[key].dtype not in ("I32", "I64")
        ],
        "FP8 tensors without usable scales": [
            fault for t in both.values() if t.dtype == _FP8 and (fault := t.scale_fault())
        ],
    }
    if found := [
        f"{kind}: {some_of(sorted(names), 5)}." for kind, names in problems.items() if names
    ]:
        raise SpecjaxError(
            f"The weights of {name} do not fit its config.json. {' '.join(found)} "
            "Use a complete checkpoint of a supported model, unquantised or in FP8."
        )


def _list_tensors(path: Path) -> list[Tensor]:
    try:
        # safetensors checks the header against the file, but does not tell the offsets.
        with safe_open(path, "numpy", backend="pread") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries, start = {name: header[name] for name in checked.offset_keys()}, file.tell()
        return [
            Tensor(path, name, tuple(e["shape"]), e["dtype"], start + first, last - first)
            for name, e in entries.items()
            for first, last in [e["data_offsets"]]
        ]
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read ({error}). Check its permissions.") from None
    except SafetensorError as error:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise SpecjaxError(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from None
        raise SpecjaxError(f"{path} is cut or damaged ({error}). Download it again.") from None
