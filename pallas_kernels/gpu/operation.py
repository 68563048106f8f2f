"""An operation with a GPU kernel: what is needed to run it, to check it and to tune it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pallas_kernels.common.backend import Implementation
from pallas_kernels.gpu.cards import INTERPRETER, Card, current_device, identify_card
from pallas_kernels.tuning.tiles import choose_tiles
from pallas_kernels.tuning.verdicts import XLA

_MOST_ON_HOST = 1 << 21  # To copy a batch's caches would take longer than to compile.


def variant(key: Array) -> Array:
    """The number of an example, from 0."""
    return jax.random.key_data(key)[-1].astype(jnp.int32)


def with_rows(caches: Any, most: int) -> Any:
    """The shapes of these caches, with at most so many rows."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape[:2], min(x.shape[2], most), x.shape[3]), x.dtype),
        caches,
    )


def random_like(key: Array, shapes: Any) -> Any:
    """Normal values in place of each array of floats, for an `example`. Others are zeros."""
    leaves, structure = jax.tree.flatten(shapes)

    def fill(index: int, leaf: Any) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.zeros(leaf.shape, leaf.dtype)
        return jax.random.normal(jax.random.fold_in(key, index), leaf.shape, leaf.dtype)

    return jax.tree.unflatten(structure, itertools.starmap(fill, enumerate(leaves)))


def largest_error(actual: Any, wanted: Any, *arguments: Any, **settings: Any) -> float:
    """The largest difference in any result, as a share of that result's largest value."""
    errors = [0.0]
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        if np.size(ours) > _MOST_ON_HOST:
            errors.append(float(_error_on_device(ours, theirs)))
            continue
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        errors.append(np.abs(ours - theirs).max(initial=0) / np.abs(theirs).max(initial=1e-30))
    return float(np.max(errors))


@jax.jit
def _error_on_device(ours: Array, theirs: Array) -> Array:
    ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
    gaps = jnp.nan_to_num(jnp.abs(ours - theirs), nan=jnp.inf, posinf=jnp.inf)
    return gaps.max() / jnp.abs(theirs).max(initial=1e-30)


@dataclasses.dataclass(frozen=True)
class Operation:
    """Every function takes the operation's arguments, which are pytrees of arrays, and then its
    hashable settings by name.

    Attributes:
        twin: The same operation in XLA. It also gives the derivatives.
        kernel: Takes `card` and `tiles` too, and returns what the twin returns.
        tiles: Takes `card` too, and reads only shapes. Returns the tiles to try, the likeliest
            first, or none if the kernel does not suit these shapes.
        example: Takes a key and the arguments' shapes. Returns random arguments that fit together.
            Up to six are checked, which may differ by their key's `variant`.
        tolerance: The largest `error` that rounding explains. It reads only shapes.
        error: Takes the kernel's results and the twin's first.
        updates: The argument that is updated in place, if there is one. It is then the result.
        hands_on: For an argument that is updated in place as a part of the result. Takes the
            result and the arguments, and returns the arguments of a call that follows.
        checked_at: Takes the arguments' shapes, and returns smaller ones that check the same code.
    """

    name: str
    twin: Callable[..., Any]
    kernel: Callable[..., Any]
    tiles: Callable[..., Sequence[Any]]
    example: Callable[..., tuple[Any, ...]]
    tolerance: Callable[..., float]
    error: Callable[..., float] = largest_error
    updates: int | None = None
    hands_on: Callable[..., tuple[Any, ...]] | None = None
    checked_at: Callable[..., tuple[Any, ...]] = lambda *shapes: shapes

    def __call__(self, implementation: Implementation, *arguments: Any, **settings: Any) -> Any:
        card = INTERPRETER if implementation == "interpret" else identify_card(current_device())
        twin = functools.partial(self.twin, **settings)
        choices = self.tiles(*arguments, **settings, card=card)
        tiles = choose_tiles(self, card, choices, arguments, settings) if choices else XLA
        if tiles is XLA:
            return twin(*arguments)
        kernel = jax.custom_jvp(self.compiled(card, tiles, **settings))
        kernel.defjvp(functools.partial(jax.jvp, twin))
        return kernel(*arguments)

    @functools.cache  # noqa: B019
    def compiled(self, card: Card, tiles: Any, **settings: Any) -> Callable[..., Any]:
        """Jitted and kept, so that a model's layers share one trace and one lowering."""
        return jax.jit(functools.partial(self.kernel, **settings, card=card, tiles=tiles))
