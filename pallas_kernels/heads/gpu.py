"""Splits a projection into heads, norms them and rotates them in one launch, where XLA takes five.

A program handles one head of a few tokens.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.records import KeyValues, Norm
from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import kernel_call

_ELEMENTS_PER_PROGRAM = 1024


class _Part(NamedTuple):
    """The queries, the keys or the values: `heads` of the projection from `first` on."""

    name: str
    first: int
    heads: int
    eps: float | None  # None without a norm


def rotary_heads(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    query_norm: Norm | None,
    key_norm: Norm | None,
    value_norm: Norm | None,
    kv_heads: int,
    head_size: int,
    dtype: DTypeLike,
    *,
    interpret: bool,
) -> tuple[Float[Array, "batch nodes heads head_size"], KeyValues]:
    """See `api.rotary_heads`."""
    batch, nodes, width = projected.shape
    heads = width // head_size - 2 * kv_heads
    layout = (
        ("queries", 0, heads, query_norm),
        ("keys", heads, kv_heads, key_norm),
        ("values", heads + kv_heads, kv_heads, value_norm),
    )
    parts = tuple(_Part(name, first, n, norm and norm.eps) for name, first, n, norm in layout if n)
    weights = {name: norm.weight for name, _, count, norm in layout if count and norm}
    dtype = jnp.dtype(dtype)
    found = heads_of_parts(projected, cos, sin, weights, parts, head_size, dtype, interpret)
    nothing = jnp.zeros((batch, 0, nodes, head_size), dtype)
    new = KeyValues(found.get("keys", nothing), found.get("values", nothing))
    return found.get("queries", nothing.swapaxes(1, 2)), new


# Jitted so that a model's layers share one trace and one lowering of the kernel.
@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def heads_of_parts(
    projected: Float[Array, "batch nodes width"],
    cos: Float[Array, "batch nodes pairs"],
    sin: Float[Array, "batch nodes pairs"],
    weights: dict[str, Array],
    parts: tuple[_Part, ...],
    head_size: int,
    dtype: DTypeLike,
    interpret: bool,
) -> dict[str, Array]:
    batch, nodes, width = projected.shape
    most = max(_ELEMENTS_PER_PROGRAM // pl.next_power_of_2(head_size), 1)
    tile = min(pl.next_power_of_2(batch * nodes), most)

    def result(part: _Part) -> jax.ShapeDtypeStruct:
        middle = (nodes, part.heads) if part.name == "queries" else (part.heads, nodes)
        return jax.ShapeDtypeStruct((batch, *middle, head_size), dtype)

    def kernel(x: Ref, cos: Ref, sin: Ref, weights: dict[str, Ref], out: dict[str, Ref]) -> None:
        token, head = (pl.program_id(0) * tile + jnp.arange(tile))[:, None], pl.program_id(1)
        for part in parts:
            refs = x, cos, sin, weights.get(part.name), out[part.name]
            is_own = (head >= part.first) & (head < part.first + part.heads)
            pl.when(is_own)(functools.partial(_write_head, part, token, head, *refs))

    grid = (pl.cdiv(batch * nodes, tile), width // head_size)
    out = [{part.name: result(part) for part in parts}]
    call = kernel_call(kernel, "rotary_heads", grid, out, interpret, warps=4 if tile > 1 else 1)
    return call(projected, cos, sin, weights)[0]


def _write_head(
    part: _Part, token: Array, head: Array, x: Ref, cos: Ref, sin: Ref, weight: Ref, out: Ref
) -> None:
    (batch, nodes, _), head_size = x.shape, out.shape[3]
    row, node, live = lax.div(token, nodes), lax.rem(token, nodes), token < batch * nodes
    # A head is read as spans of channels: the two rotated halves, and the rest.
    pairs = 0 if part.name == "values" else cos.shape[2]
    spans = [(0, pairs), (pairs, pairs), (2 * pairs, head_size - 2 * pairs)]
    steps = [(start, jnp.arange(pl.next_power_of_2(n))[None, :], n) for start, n in spans if n]
    runs = [(start + step, step < n) for start, step, n in steps]
    values = [memory.load(x, (row, node, head * head_size + at), live & on) for at, on in runs]
    if part.eps is not None:
        squares = sum(jnp.sum(value * value, axis=1) for value in values)
        scale = lax.rsqrt(squares / head_size + part.eps)[:, None]
        values = [
            value * scale * memory.load(weight, (at,), on)
            for value, (at, on) in zip(values, runs, strict=True)
        ]
    if pairs:
        (first, second), (at, on) = values[:2], runs[0]
        c, s = (memory.load(ref, (row, node, at), live & on) for ref in (cos, sin))
        values[:2] = first * c - second * s, second * c + first * s
    middle = (node, head - part.first) if part.name == "queries" else (head - part.first, node)
    for value, (at, on) in zip(values, runs, strict=True):
        memory.store(out, (row, *middle, at), live & on, value.astype(out.dtype))
