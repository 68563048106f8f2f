"""Launches a kernel on Pallas's Mosaic GPU backend, and streams tiles through shared memory."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu
from jaxtyping import Array, Int

from pallas_kernels.gpu.cards import Card

plgpu: Any = mosaic_gpu  # Its names differ between the releases of JAX that specjax supports.

Ref = Any
"""A kernel's view of an operand. Its class is private to JAX."""

Index = Int[Array, ""] | int
Place = Callable[[Array], tuple[Index, ...]]
LEAST_COPIED_BYTES = 512  # Before Hopper, each of 128 threads copies four bytes or more.
_Carry = TypeVar("_Carry")


def launch(
    body: Callable[[SimpleNamespace], None],
    name: str,
    card: Card,
    grid: Mapping[str, int],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    *,
    updated: Mapping[str, Any] | None = None,
    scratch: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Run `body` on a warpgroup at each point of the grid, whose last axis varies fastest.

    Its argument has a reference under the name of each operand, and the program's index under the
    name of each axis. Operands may be pytrees. Returns the `outputs`, which are given as shapes,
    and the arrays that were `updated` in place.
    """

    def call(shapes: dict[str, Any], in_place: dict[str, Ref]) -> dict[str, Any]:
        def kernel(inputs: dict[str, Ref], outputs: dict[str, Ref], **scratch: Ref) -> None:
            place = {axis: lax.axis_index(axis) for axis in grid}
            body(SimpleNamespace(**inputs, **outputs, **in_place, **scratch, **place))

        return plgpu.kernel(
            kernel,
            out_type=[shapes],
            scratch_types=dict(scratch or {}),
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            kernel_name=name,
            interpret=plgpu.InterpretGPUParams(detect_races=True) if card.interpret else None,
        )(dict(inputs))[0]

    def update(refs: dict[str, Ref]) -> None:
        call({}, refs)

    if not updated:
        return call(dict(outputs), {})
    # Unlike `jax.new_ref`, this leaves the program around the kernel without effects.
    empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), dict(outputs))
    return pl.run_state(update)({**updated, **empty})


class Stream(NamedTuple):
    """Tiles of the last two axes of `ref`. `place` gives a step's leading indices and corner.

    A tile must lie inside the array, and start at a column that is a multiple of its width. Its
    first row and the array's number of rows are multiples of 8. If it is not `swizzled`, it may
    start at any row, but consists of whole rows, and has a multiple of `LEAST_COPIED_BYTES`.
    """

    ref: Ref
    shape: tuple[int, int]
    place: Place
    swizzled: bool = True


def stream(
    card: Card,
    streams: Sequence[Stream],
    steps: Index,
    stages: int,
    step: Callable[[Array, Sequence[Ref], _Carry], _Carry],
    carry: _Carry,
) -> _Carry:
    """Fold `step` over the streams' tiles, with the copies of `stages` steps under way at once."""

    def spec(one: Stream) -> Any:
        def place(index: Array) -> tuple[Array, ...]:
            *leading, row, column = (lax.convert_element_type(x, "int32") for x in one.place(index))
            return *leading, row, lax.div(column, one.shape[1])

        row_bytes = min(one.shape[1] * one.ref.dtype.itemsize, 128)
        return plgpu.BlockSpec(
            (*[None] * (len(one.ref.shape) - 2), pl.Element(one.shape[0]), one.shape[1]),
            place,
            transforms=swizzled(one.ref.dtype, row_bytes) if one.swizzled else (),
            oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    def body(indices: tuple[Array], *rest: Any) -> _Carry:
        carry = step(indices[0], rest[:-1], rest[-1])
        if card.copies_in_bulk:  # Or else the next copy may overtake this step's reads.
            plgpu.commit_smem()
        return carry

    specs = list(map(spec, streams))
    run = plgpu.emit_pipeline(
        body, grid=(steps,), in_specs=specs, max_concurrent_steps=stages, init_carry=carry
    )
    carry = run(*(one.ref for one in streams))
    if not card.copies_in_bulk:  # Like that fence, this waits for all warps, whose tiles are freed.
        plgpu.wait_gmem_to_smem(0)
    return carry


def swizzled(dtype: Any, row_bytes: int = 128) -> tuple[Any, ...]:
    """The layout in shared memory that tensor cores read without bank conflicts."""
    columns = row_bytes // jax.numpy.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(row_bytes)
