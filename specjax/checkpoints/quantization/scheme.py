"""What the formats share: their interface, their errors, and the unpacking of 32-bit words."""

import abc
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float, Int, Integer, UInt8

from specjax.checkpoints.tensors import FLOATS, Tensor
from specjax.checkpoints.weights import Index, Shape
from specjax.errors import SpecjaxError
from specjax.settings import Settings

Layout = TypeVar("Layout")

SCALE_TYPES = (*FLOATS, "F8_E8M0")
WHOLE_ROW = -1  # as a group's size


class Fault(Exception):
    """A module's tensors do not fit each other or the settings."""


class Parts:
    """A matrix's `codes`, stored under `name`, and the tensors beside them."""

    def __init__(self, name: str, codes: Tensor, others: dict[str, Tensor]) -> None:
        self.name, self.codes, self._others = name, codes, others

    def take(self, *names: str) -> list[Tensor | None]:
        """These tensors of the same module, which are then no longer tensors of their own."""
        return [self._others.pop(name, None) for name in names]


class Scheme(abc.ABC):
    """A format, with the settings of one release.

    Attributes:
        bits: Those of its narrowest weights.
        filename: What its weight file may be called, if that is not `model.safetensors`.
    """

    bits: int
    rounds_activations: bool = False
    filename: str | None = None

    @abc.abstractmethod
    def assemble(self, parts: Parts) -> Tensor:
        """The matrix with the shape of its values. Raises a `Fault`."""


def refusal(settings: Settings, form: str) -> SpecjaxError:
    return settings.error(
        f"the model is quantised with {form}, which cannot be read. Use an FP8, AWQ, GPTQ or "
        "compressed-tensors release of 4 or 8 bits, or load the unquantised model with quantize "
        "int8 or int4."
    )


def require(settings: Settings, method: str, key: str, *supported: Any) -> None:
    """An absent or empty key is always supported."""
    value = settings.get(key)
    if (
        value not in (None, {})
        and (value.lower() if type(value) is str else value) not in supported
    ):
        raise refusal(settings, f"{method} whose {key} is {reprlib.repr(value)}")


def read_group(settings: Settings, default: int) -> int:
    if settings.get("group_size", default) == WHOLE_ROW:
        return WHOLE_ROW
    return settings.integer("group_size", default)


def read_block(settings: Settings, key: str) -> tuple[int, int]:
    block = settings.sequence(key, int)
    if len(block) != 2 or min(block) < 1:
        raise settings.error(f"{key} must be two positive numbers, not {list(block)}.")
    return block


def expect(name: str, tensor: Tensor | None, types: Collection[str], *shapes: Shape) -> Tensor:
    """The tensor called `name`, if it has one of these types, and of any shapes given."""
    if tensor is None:
        raise Fault(f"{name} is missing")
    if tensor.dtype not in types:
        raise Fault(f"{name} is {tensor.dtype}, not {' or '.join(types)}")
    if shapes and tensor.shape not in shapes:
        raise Fault(f"{name} is {list(tensor.shape)}, not {list(shapes[0])}")
    return tensor


def first_fit(layouts: Iterable[Layout], assemble: Callable[[Layout], Tensor]) -> Tensor:
    """If no layout fits, the fault is that of the first."""
    faults = []
    for layout in layouts:
        try:
            return assemble(layout)
        except Fault as fault:
            faults.append(fault)
    raise faults[0]


def pieces(size: int, each: int) -> int:
    """The last may be short."""
    return 1 if each == WHOLE_ROW else -(-size // each)


def unpack(words: Integer[np.ndarray, "*rows words"], bits: int) -> UInt8[np.ndarray, "*rows some"]:
    """The codes along the last axis, from each word's lowest bits up."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def read_scales(scales: Tensor, index: Index) -> Float[np.ndarray, "*part"]:
    values = scales.read_part(index).astype(np.float32)
    if not np.isfinite(values).all():
        raise damaged(scales, "scales that are not finite")
    return values


def read_groups(
    listed: Tensor | None, columns: int, group: int, count: int
) -> Int[np.ndarray, " columns"]:
    """Each column's group, as `listed`, or else in runs. A list of -1 was never filled in."""
    if listed is None or ((found := listed.read()) == -1).all():
        return np.arange(columns) // (columns if group == WHOLE_ROW else group)
    if found.min() < 0 or found.max() >= count:
        raise damaged(listed, f"groups outside 0 to {count - 1}")
    return found.astype(np.int64)


def damaged(tensor: Tensor, content: str) -> SpecjaxError:
    return SpecjaxError(
        f"{tensor.name} in {tensor.path} holds {content}. Download it again, or use another one."
    )
