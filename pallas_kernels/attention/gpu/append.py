"""Writes a path's keys and values into the caches of all layers in one launch, in place."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels.attention import reference
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Ref, launch, plgpu
from pallas_kernels.gpu.operation import Operation, random_like, with_rows


def _kernel(
    caches: Any,
    new: Any,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    *,
    ring: bool,
    card: Card,
    tiles: int,
) -> Any:
    """A program copies at most `tiles` rows of one head of one array."""
    (batch, path), (olds, structure) = rows.shape, jax.tree.flatten(caches)
    filled = [index for index, array in enumerate(olds) if array.size]

    def body(refs: SimpleNamespace) -> None:
        row, head = lax.div(refs.stream, heads), lax.rem(refs.stream, heads)
        first, total, low = refs.start[row], refs.count[row], refs.part * tiles
        high = jnp.minimum(jnp.minimum(total, path), low + tiles)

        def copy(old: Ref, fresh: Ref) -> None:
            capacity, size = old.shape[2:]
            whole = plgpu.Layout.WG_STRIDED((size,), vec_size=1)
            layout = whole if size % 128 == 0 else plgpu.Layout.WGMMA.reduce(0)
            steps = jnp.maximum(low, total - capacity), high
            if not ring:
                steps = low, jnp.minimum(high, capacity - first)

            @pl.loop(*steps)
            def _(step: Array) -> None:
                node = jnp.clip(refs.rows[row, step], 0, fresh.shape[2] - 1)
                found = registers.load(fresh.at[row, head, node], layout)
                registers.store(old.at[row, head, lax.rem(first + step, capacity)], found)

        for index, (old, fresh) in enumerate(zip(refs.old, refs.new, strict=True)):
            is_own = (refs.array == index) & (head < old.shape[1])
            pl.when(is_own)(functools.partial(copy, old, fresh))

    heads, news = max(array.shape[1] for array in olds), jax.tree.leaves(new)
    grid = {"part": pl.cdiv(path, tiles), "array": len(filled), "stream": batch * heads}
    inputs = {"new": [news[i] for i in filled], "start": start, "rows": rows, "count": count}
    updated = {"old": [olds[i] for i in filled]}
    written = launch(body, "append_rows", card, grid, inputs, {}, updated=updated)["old"]
    for index, array in zip(filled, written, strict=True):
        olds[index] = array
    return jax.tree.unflatten(structure, olds)


def _tiles(caches: Any, *_: Any, **__: Any) -> list[int]:
    return [16] * all(array.shape[3] % 8 == 0 for array in jax.tree.leaves(caches))


def _example(key: Array, caches: Any, new: Any, start: Any, rows: Any, count: Any, **_: Any) -> Any:
    """A round's few rows, which end one past the shortest cache."""
    capacity = min(array.shape[2] for array in jax.tree.leaves(caches))
    nodes, taken = jax.tree.leaves(new)[0].shape[2], min(rows.shape[1], 4)
    empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), caches)
    start = jnp.maximum(capacity + (taken > 1) - taken - jnp.arange(len(start)), 0)
    rows = jax.random.randint(key, rows.shape, 0, nodes)
    return empty, random_like(key, new), start, rows, jnp.full(count.shape, taken)


append = Operation(
    "append_rows",
    reference.append_rows,
    _kernel,
    _tiles,
    _example,
    lambda *_, **__: 0.0,
    updates=0,
    checked_at=lambda caches, *rest: (with_rows(caches, 256), *rest),
)
