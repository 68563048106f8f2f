"""The tensors of a safetensors file, which stay on disk until they are read."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from pallas_kernels import Quantized
from specjax.checkpoints.weights import Index, Shape
from specjax.errors import SpecjaxError

FLOATS = ("BF16", "F16", "F32", "F64")
FP8 = "F8_E4M3"
_BAND = 2**22  # values that are held in float32 at once while a tensor is widened
# What DDP, torch.compile, FSDP, activation checkpointing and peft put around a module.
_WRAPPERS = re.compile(
    r"^(_orig_mod\.|module\.)+"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
_TYPES = {
    "I8": np.int8,
    "I32": np.int32,
    "I64": np.int64,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    FP8: jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


@runtime_checkable
class Merge(Protocol):
    """Computes a tensor that an adapter has changed."""

    def read_part(self, index: Index, widened: str) -> np.ndarray: ...


@runtime_checkable
class Coded(Protocol):
    """A released quantised matrix. Its `parts` are the stored tensors, with the codes first."""

    @property
    def kind(self) -> str: ...

    @property
    def parts(self) -> tuple["Tensor", ...]: ...

    def read_rows(self, index: Index) -> Quantized:
        """`index` leaves out the columns."""
        ...


class Tensor(NamedTuple):
    """A quantised tensor has the `shape` of its values, and otherwise describes its codes."""

    path: Path
    name: str
    shape: Shape
    dtype: str
    offset: int
    size: int  # in bytes
    coded: Coded | None = None
    fault: str | None = None  # why a quantised tensor cannot be read
    merge: Merge | None = None  # gives the values, in place of the file

    def read(self, widened: str = "float32") -> np.ndarray:
        """The values in their stored type, or as `widened` if they are quantised or merged."""
        if self.merge or self.coded or self.fault:
            return self.read_part(whole(self.shape), widened)
        # A memory map would keep the whole file resident beside the loaded weights, and
        # safetensors would parse the file's header again for each of thousands of experts.
        count = math.prod(self.shape)
        values = np.fromfile(self.path, _TYPES[self.dtype], count, offset=self.offset)
        if len(values) != count:
            raise self._cut_short()
        return values.reshape(self.shape)

    def read_part(self, index: Index, widened: str = "float32") -> np.ndarray:
        """`read()[index]`, from only the pages of the file that hold it."""
        if self.fault:
            raise SpecjaxError(f"{self.path}: {self.fault}. Use a complete checkpoint.")
        if self.merge:
            return self.merge.read_part(index, widened)
        if not self.coded:
            return self._stored_part(index)
        first, *rows, columns = index
        out = np.empty([span.stop - span.start for span in index], jnp.dtype(widened))
        step = max(_BAND // math.prod(self.shape[1:]), 1)
        for at in range(0, len(out), step):
            band = slice(first.start + at, min(first.start + at + step, first.stop))
            out[at : at + step] = self.coded.read_rows((band, *rows)).columns(columns).widen()
        return out

    def read_codes(self, index: Index) -> Quantized | None:
        """A part of a quantised tensor, without widening it. None for any other tensor."""
        if self.merge or not self.coded:
            return None
        return self.coded.read_rows(index[:-1]).columns(index[-1])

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


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def whole(shape: Shape) -> Index:
    return tuple(slice(0, size) for size in shape)


def list_tensors(path: Path) -> list[Tensor]:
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
