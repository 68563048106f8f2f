"""transformers' outputs for one model, and the safetensors file that keeps them."""

import json
import math
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from specjax.atomic import replacing
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.quantization.fp8 import INVERSE
from specjax.errors import SpecjaxError, check_format
from specjax.parity.tolerance import Rounding
from specjax.parity.trace import CANDIDATES, PROBES, Trace
from specjax.targets import DecoderConfig

FORMAT = 1
_KEY = "specjax_reference"
_AGAIN = "Save it again: specjax compare --target MODEL --save FILE."
# A file without this key has digests of only the first bytes of each tensor.
_WHOLE, _SAMPLED_BYTES = "digests_are_whole", 4096
# Training moves most tensors. Where no more than this share differ, it is a damaged copy.
_DAMAGED_SHARE = 0.1
_ADAPTER = "adapter"


class Reference(NamedTuple):
    """`limits` and `ends` are where the replies had to end, and `digests` identify the model."""

    traces: list[Trace]
    rounding: Rounding
    limits: list[int]
    ends: list[int]
    model: str
    digests: dict[str, int]
    versions: str


def digests(checkpoint: Checkpoint, *, whole: bool = True) -> dict[str, int]:
    """Of the settings, and of each tensor's shape and bytes. Unless `whole`, only its first."""
    if checkpoint.base and checkpoint.adapter:
        return digests(checkpoint.base, whole=whole) | {_ADAPTER: checkpoint.adapter.checksum()}
    found = {"config.json": zlib.crc32(json.dumps(checkpoint.config.values).encode())}
    for name, tensor in checkpoint.tensors().items():
        found[name] = zlib.crc32(repr(tensor.shape).encode())
        parts = tensor.coded.parts if tensor.coded else (tensor,)
        # Format 1 began with FP8's codes alone, and its files must still match.
        for part in (parts[0], *(part for part in parts[1:] if not part.name.endswith(INVERSE))):
            left = part.size if whole else min(_SAMPLED_BYTES, math.prod(part.shape))
            with part.path.open("rb") as file:
                file.seek(part.offset)
                while piece := file.read(min(left, 2**24)):
                    found[name], left = zlib.crc32(piece, found[name]), left - len(piece)
    return found


def check_destination(path: Any) -> Path:
    """Before the work that it would waste."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path).strip():
        raise SpecjaxError(f"The reference needs a file's path, not {path!r}.")
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SpecjaxError(f"{path} cannot be written. Name a file in a folder that you can write.")
    if path.exists():
        try:
            _header(path)
        except SpecjaxError:
            raise SpecjaxError(f"{path} exists and is no reference. Choose another name.") from None
    return path


def write(reference: Reference, path: Path) -> None:
    header: dict[str, Any] = {**reference._asdict(), "format": FORMAT, _WHOLE: True}
    parts = {**dict(enumerate(header.pop("traces"))), "rounding": header.pop("rounding")}
    arrays = {
        f"{part}.{name}": np.array(array, order="C")
        for part, record in parts.items()
        for name, array in record._asdict().items()
    }
    header["checksum"] = _checksum(arrays)
    try:
        with replacing(path) as partial:
            partial.touch()
            mode = partial.stat().st_mode  # safetensors would leave it for its owner alone.
            save_file(arrays, partial, {_KEY: json.dumps(header)})
            partial.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise SpecjaxError(f"{path} cannot be written ({error}). Check the disk.") from None


def read(path: Path, checkpoint: Checkpoint, config: DecoderConfig) -> tuple[Reference, list[str]]:
    """Refuses another model's file. Also returns what differs in a checkpoint that is close."""
    header = _header(path)
    check_format(path, header["format"], FORMAT)
    try:
        theirs, ours = dict(header["digests"]), digests(checkpoint, whole=_WHOLE in header)
        changed = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
        other = SpecjaxError(
            f"{path} belongs to another model: it was saved from {header['model']}, and "
            f"{checkpoint.name} differs from that in {len(changed)} of {len(ours | theirs)} "
            f"tensors and settings. {_AGAIN}"
        )
        if _ADAPTER in changed or len(changed) > max(1, _DAMAGED_SHARE * len(theirs)):
            raise other
        reference = _read_body(path, header)
        if not _fits(reference, config):
            raise other
    except SpecjaxError:
        raise
    except (KeyError, TypeError, ValueError, OSError, SafetensorError) as error:
        raise SpecjaxError(f"{path} is damaged ({error}). {_AGAIN}") from None
    return reference, changed


def _header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_KEY])
        return header | {"format": header["format"]}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise SpecjaxError(f"{path} is not a saved reference, or is cut. {_AGAIN}") from None


def _read_body(path: Path, header: dict[str, Any]) -> Reference:
    with safe_open(path, "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
    # A flipped bit would otherwise be blamed on the engine.
    if _checksum(arrays) != header["checksum"]:
        raise ValueError("its checksum is wrong")
    limits, ends = ([int(value) for value in header[key]] for key in ("limits", "ends"))
    if not limits:
        raise ValueError("it holds no prompt")
    traces = [Trace(*(arrays[f"{i}.{name}"] for name in Trace._fields)) for i in range(len(limits))]
    rounding = Rounding(*(arrays[f"rounding.{name}"] for name in Rounding._fields))
    return Reference(
        traces, rounding, limits, ends, header["model"], header["digests"], str(header["versions"])
    )


def _fits(reference: Reference, config: DecoderConfig) -> bool:
    def fits(trace: Trace) -> bool:
        count = min(PROBES, len(trace.prompt) + len(trace.reply) - 1)
        return (trace.streams.shape, trace.logits.shape, trace.scores.shape) == (
            (count, len(config.layers) + 1, config.hidden_size),
            (count, config.vocab_size),
            (len(trace.reply), min(CANDIDATES, config.vocab_size)),
        )

    return all(map(fits, reference.traces))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return total
