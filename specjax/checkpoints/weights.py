"""Where modules get their weights: each asks a source for tensors by their checkpoint names."""

import abc
import copy
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels import CODINGS, Backend, Matrix, Quantized, prepare_matrix, prepare_stack
from specjax.settings import one_of

Shape = tuple[int, ...]
Index = tuple[slice, ...]
"""A start and a stop for each axis."""

Stored = np.ndarray | Array | Quantized

DTYPES = ("float32", "bfloat16")
QUANTIZE = one_of(*CODINGS)


class Weights(abc.ABC):
    """A source of tensors, seen from one module. Every weight reaches the device through here."""

    def __init__(self, precision: Backend) -> None:
        self.precision = precision
        self.prefix = ""  # of the full names of this module's tensors

    def at(self, module: str) -> "Weights":
        """The same source, seen from a submodule."""
        inner = copy.copy(self)
        inner.prefix = f"{self.prefix}{module}."
        return inner

    def vector(self, name: str, size: int) -> Float[Array, " size"]:
        return self.array(name, (size,))

    def array(self, name: str, shape: Shape) -> Float[Array, "*shape"]:
        return jax.device_put(self.read(self.prefix + name, shape).astype(np.float32))

    def matrix(self, parts: Mapping[str, int], inputs: int, wide: str | None = None) -> Matrix:
        """The named matrices, each with its number of rows, stacked into one.

        A router is `wide`: it keeps that type, however its model is quantised.
        """
        read = self.tensor if wide else self.narrow
        tensors: list[Any] = [read(name, (rows, inputs)) for name, rows in parts.items()]
        return prepare_matrix(tensors, wide or self.precision.dtype, self.precision.implementation)

    def tensor(self, name: str, shape: Shape) -> np.ndarray | Array:
        """A tensor's values, in the type that they are stored in."""
        return self.read(self.prefix + name, shape)

    def narrow(self, name: str, shape: Shape) -> Any:
        """Like `tensor`, but perhaps `Quantized`, for a module that rearranges a matrix's rows."""
        return self.read_narrow(self.prefix + name, shape)

    def stack(self, runs: Sequence[Stored], parts: tuple[int, ...]) -> Matrix:
        """Runs of matrices, each `[matrices, sum(parts), inputs]`, joined into one stack."""
        return prepare_stack(runs, parts, self.precision.dtype, self.precision.implementation)

    def holds(self, name: str) -> bool:
        """Whether this tensor is stored, for a module whose checkpoints come in two layouts."""
        return self.prefix + name in self.names()

    def names(self) -> Collection[str]:
        """The full names of the stored tensors. A source of random weights has none."""
        return ()

    def inventory(self) -> "Inventory":
        """An `Inventory` with the same stored names and prefix."""
        inventory = Inventory(self.names())
        inventory.prefix = self.prefix
        return inventory

    def read_part(self, name: str, shape: Shape, index: Index) -> np.ndarray | Array:
        return self.read(name, shape)[index]

    def read_narrow(self, name: str, shape: Shape, index: Index | None = None) -> Stored:
        return self.read_part(name, shape, index) if index else self.read(name, shape)

    @abc.abstractmethod
    def read(self, name: str, shape: Shape) -> np.ndarray | Array:
        """The tensor with this full name."""


class GivenWeights(Weights):
    """Arrays by their names. For the "xla" implementation they may be traced."""

    def __init__(self, precision: Backend, tensors: Mapping[str, Any]) -> None:
        super().__init__(precision)
        self._tensors = tensors

    def read(self, name: str, shape: Shape) -> np.ndarray | Array:
        return self._tensors[name]

    def read_narrow(self, name: str, shape: Shape, index: Index | None = None) -> Stored:
        return self._tensors[name][index] if index else self._tensors[name]

    def names(self) -> Collection[str]:
        return self._tensors


class RandomWeights(Weights):
    """Seeded weights of a sensible size, for benchmarks and, under `jax.eval_shape`, for shapes."""

    def __init__(self, precision: Backend, seed: int = 0) -> None:
        super().__init__(precision)
        self._seed = seed

    def read(self, name: str, shape: Shape) -> Array:
        key = jax.random.fold_in(jax.random.key(self._seed), zlib.crc32(name.encode()))
        noise = jax.random.normal(key, shape, jnp.float32)
        if len(shape) == 1:
            return 0.1 * noise + name.endswith("weight")
        return (noise * shape[-1] ** -0.5).astype(self.precision.dtype)


class Inventory(Weights):
    """Reads nothing, and notes in `shapes` what a module asks for, given the `stored` names.

    `matrices` has those of them that the module can hold narrow.
    """

    def __init__(self, stored: Collection[str] = ()) -> None:
        super().__init__(Backend("float32", "xla"))
        self._stored = stored
        self.shapes: dict[str, Shape] = {}
        self.matrices: dict[str, Shape] = {}

    def read_narrow(self, name: str, shape: Shape, index: Index | None = None) -> Stored:
        self.matrices[name] = shape
        return super().read_narrow(name, shape, index)

    def read(self, name: str, shape: Shape) -> np.ndarray:
        self.shapes[name] = shape
        return np.zeros((0,) * len(shape), np.float32)

    def names(self) -> Collection[str]:
        return self._stored

    def stack(self, runs: Sequence[Stored], parts: tuple[int, ...]) -> Matrix:
        return super().stack(runs[:1], parts)  # Empty runs need not agree in shape.
