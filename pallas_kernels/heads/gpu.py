"""The product of queries, keys and values, with the heads' norms and rotation, in one launch.

A program makes one head of a tile of rows, as a few runs of channels. No run straddles the two
halves that rotate together, so the rotation only combines whole runs.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Ref, launch
from pallas_kernels.gpu.operation import Operation, random_like
from pallas_kernels.gpu.registers import Layouts, per_column, per_row
from pallas_kernels.heads import reference
from pallas_kernels.heads.records import HeadLayout, Heads
from pallas_kernels.matmul import gpu as matmul
from pallas_kernels.matmul.gpu import Product
from pallas_kernels.matmul.gpu_weights import Tiles, tiles_for

_LARGEST_HEAD = 256  # A larger one's weights outgrow shared memory.


def _kernel(
    product: Product,
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    norms: tuple[Array | None, ...],
    *,
    layout: HeadLayout,
    eps: tuple[float, ...],
    card: Card,
    tiles: Tiles,
) -> Heads:
    """`eps` has that of the input's norm, and then those of the heads' `norms`."""
    (batch, nodes, pairs), size, dtype = cos.shape, layout.head_size, product.weight.dtype
    skipped, sums = _skipped(product, layout), Layouts.of(tiles.rows).sums
    first_key, first_value, slots = itertools.accumulate(layout.slots)
    runs = [pl.ds(first, tiles.outputs) for first in range(0, size, tiles.outputs)]
    product = product.in_tiles(tiles)
    # The results are stored by head, as attention reads them, and where tiles allow it by request.
    groups = batch if nodes % tiles.rows == 0 else 1
    per_group = len(product.x) // groups

    def body(refs: SimpleNamespace) -> None:
        row, slot = refs.row * tiles.rows, refs.slot
        starts = [skipped + slot * size + run.start for run in runs]
        found = matmul.sums_of(refs.product, row, starts, eps[0], card, tiles)

        def write(out: Ref, head: Index, part: int | None) -> None:
            """`part` is 0 for queries, 1 for keys, 2 for values and None for gates."""
            own = list(found)
            if part is not None and refs.norms[part] is not None:
                own = _normed(own, refs.norms[part], eps[1 + part], runs, sums)
            for index, run in enumerate(runs[: pairs // tiles.outputs * (part in (0, 1))]):
                c, s = (
                    registers.load_rows(x.at[:, run], row, tiles.rows, sums) for x in refs.angles
                )
                first, second = own[index], own[other := index + pairs // tiles.outputs]
                own[index], own[other] = first * c - second * s, second * c + first * s
            place = out.at[lax.div(row, per_group), head]
            for run, tile in zip(runs, own, strict=True):
                registers.store_rows(place.at[:, run], lax.rem(row, per_group), tile, sums)

        def when(condition: Array, name: str, head: Index, part: int | None) -> None:
            if name in shapes:
                pl.when(condition)(functools.partial(write, getattr(refs, name), head, part))

        head, is_gate = lax.div(slot, 1 + layout.gated), lax.rem(slot, 1 + layout.gated) == 1
        values_from = first_key if layout.keys_as_values else first_value
        when((slot < first_key) & ~is_gate, "queries", head, 0)
        when((slot < first_key) & is_gate, "gates", head, None)
        when((slot >= first_key) & (slot < first_value), "keys", slot - first_key, 1)
        when(slot >= values_from, "values", slot - values_from, 2)

    def by_node(name: str) -> Float[Array, "batch nodes _ head_size"]:
        if name not in found:
            return jnp.zeros((batch, nodes, 0, size), dtype)
        rows = found[name][:, :, : batch * nodes // groups]
        return rows.swapaxes(1, 2).reshape(batch, nodes, -1, size)

    counts = {"queries": layout.heads, "gates": layout.heads * layout.gated}
    shapes = {
        name: jax.ShapeDtypeStruct((groups, n, per_group, size), "f4" if name == "gates" else dtype)
        for name, n in (counts | dict.fromkeys(("keys", "values"), layout.kv_heads)).items()
        if n
    }
    angles = [registers.padded_rows(x.reshape(-1, pairs), tiles.rows) for x in (cos, sin)]
    grid = {"slot": slots, "row": pl.cdiv(batch * nodes, tiles.rows)}
    inputs = {"product": product, "angles": angles, "norms": norms}
    found = launch(body, "project_heads", card, grid, inputs, shapes)
    new = KeyValues(*(by_node(name).swapaxes(1, 2) for name in ("keys", "values")))
    return Heads(by_node("queries"), new, by_node("gates") if "gates" in found else None)


def _normed(
    head: list[Array], weight: Ref, eps: float, runs: Sequence[Any], layout: Any
) -> list[Array]:
    squares = functools.reduce(jnp.add, (tile * tile for tile in head)).sum(axis=1)
    scale = per_row(lax.rsqrt(squares / weight.shape[0] + eps), head[0])
    weights = (registers.load(weight.at[run], layout.reduce(0)) for run in runs)
    return [x * scale * per_column(own, x) for x, own in zip(head, weights, strict=True)]


def _skipped(product: Product, layout: HeadLayout) -> int:
    return len(product.weight) - sum(layout.slots) * layout.head_size


def _tiles(
    product: Product, cos: Any, *_: Any, layout: HeadLayout, eps: Any, card: Card
) -> list[Tiles]:
    run = math.gcd(cos.shape[-1], layout.head_size, 128)
    if run % 32 or layout.head_size > _LARGEST_HEAD:
        return []
    return tiles_for(product.x, product.weight, [run], layout.head_size // run, card)


def _twin(
    product: Product, cos: Array, sin: Array, norms: Any, *, layout: HeadLayout, eps: Any
) -> Heads:
    settings = {"gated": False, "gelu": False, "skipped": _skipped(product, layout)}
    projected = matmul.linear.twin(product, None, eps=eps[0], **settings)
    norms = tuple(None if x is None else Norm(x, n) for x, n in zip(norms, eps[1:], strict=True))
    rotary = functools.partial(reference.rotary_heads, dtype=product.weight.dtype)
    return reference.split_heads(projected, cos, sin, layout, norms, rotary)


def _example(key: Array, product: Product, cos: Any, sin: Any, norms: Any, **_: Any) -> Any:
    angles, norms = random_like(jax.random.fold_in(key, 1), (cos, norms))
    return matmul.example_product(key, product), jnp.cos(angles), jnp.sin(angles), norms


heads = Operation("project_heads", _twin, _kernel, _tiles, _example, lambda *_, **__: 3e-2)
