"""The calls from JAX into the C++ handlers. The contracts are in `ops`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from pallas_kernels.cpu import packing
from pallas_kernels.cpu.ffi import floats, handler, integers
from pallas_kernels.experts.records import Mixture
from pallas_kernels.matrix import Matrix
from pallas_kernels.records import KeyValues, Norm, Visibility


def linear(
    x: Float[Array, "batch nodes inputs"],
    matrix: Matrix,
    size: Int[Array, " batch"] | None,
    norm: Norm | None,
    bias: Float[Array, " rows"] | None,
    gated: bool,
    residual: Float[Array, "batch nodes outputs"] | None,
    first_part: int,
    gelu: bool = False,
) -> Float[Array, "batch nodes outputs"]:
    parts = matrix.parts[first_part:]
    result = jax.ShapeDtypeStruct((*x.shape[:2], parts[0] if gated else sum(parts)), jnp.float32)
    return handler("linear", matrix.implementation, result)(
        floats(x),
        matrix.data,
        integers(jnp.full(len(x), x.shape[1]) if size is None else size),
        floats(norm and norm.weight),
        floats(bias),
        floats(residual),
        parts=np.array(parts, np.int64),
        first_panel=sum(map(packing.panels, matrix.parts[:first_part])),
        eps=np.float32(norm.eps if norm else 0),
        gated=gated,
        gelu=gelu,
        round_inputs=bool(matrix.dtype == jnp.bfloat16),
    )


def mix_experts(
    x: Float[Array, "batch nodes hidden"], mixture: Mixture, size: Int[Array, " batch"], norm: Norm
) -> Float[Array, "batch nodes hidden"]:
    routing, result = mixture.routing, jax.ShapeDtypeStruct(x.shape, jnp.float32)
    return handler("mix_experts", mixture.down.implementation, result)(
        floats(x),
        linear(x, mixture.router, size, mixture.norm_for_router(norm), None, False, None, 0),
        integers(size),
        floats(norm.weight),
        floats(mixture.bias),
        floats(mixture.scales),
        mixture.gate_up.data,
        mixture.down.data,
        width=mixture.down.columns,
        active=routing.active,
        groups=routing.groups,
        groups_kept=routing.groups_kept,
        shared=routing.shared,
        sigmoid=routing.sigmoid,
        renormalize=routing.renormalize,
        shared_gate=routing.shared_gate,
        gelu=mixture.gelu,
        adds_input=mixture.adds_input,
        scale=np.float32(routing.scale),
        routed_limit=np.float32(mixture.limits[0]),
        shared_limit=np.float32(mixture.limits[1]),
        eps=np.float32(norm.eps),
        round_inputs=bool(mixture.down.dtype == jnp.bfloat16),
    )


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
    variant: str,
) -> tuple[Float[Array, "batch nodes heads head_size"], KeyValues]:
    batch, nodes, width = projected.shape
    heads = width // head_size - 2 * kv_heads
    queries = jax.ShapeDtypeStruct((batch, nodes, heads, head_size), dtype)
    rows = jax.ShapeDtypeStruct((batch, kv_heads, nodes, head_size), dtype)
    queries, keys, values = handler("rotary_heads", variant, (queries, rows, rows))(
        floats(projected),
        floats(cos),
        floats(sin),
        floats(query_norm and query_norm.weight),
        floats(key_norm and key_norm.weight),
        floats(value_norm and value_norm.weight),
        query_eps=np.float32(query_norm.eps if query_norm else 0),
        key_eps=np.float32(key_norm.eps if key_norm else 0),
        value_eps=np.float32(value_norm.eps if value_norm else 0),
    )
    return queries, KeyValues(keys, values)


def tree_attention(
    queries: Float[Array, "batch asked heads head_size"],
    new: KeyValues,
    cache: KeyValues,
    visibility: Visibility,
    scale: float,
    window: int | None,
    variant: str,
) -> Float[Array, "batch asked heads head_size"]:
    return handler("tree_attention", variant, jax.ShapeDtypeStruct(queries.shape, jnp.float32))(
        queries,
        *new,
        *cache,
        visibility.mask,
        integers(visibility.depths),
        integers(visibility.size),
        integers(visibility.length),
        scale=np.float32(scale),
        window=window or 0,
    )


def append_rows(
    cache: KeyValues,
    new: KeyValues,
    start: Int[Array, " batch"],
    rows: Int[Array, "batch path"],
    count: Int[Array, " batch"],
    ring: bool,
    variant: str,
) -> KeyValues:
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in cache]
    # XLA spreads many independent calls over its threads, which takes longer than these calls do.
    # It gives every layer's unused result the same memory, and so runs them in turn.
    results.append(jax.ShapeDtypeStruct((1,), jnp.int32))
    call = handler("append_rows", variant, results, input_output_aliases={0: 0, 1: 1})
    return KeyValues(*call(*cache, *new, *map(integers, (start, rows, count)), ring=ring)[:2])


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    variant: str,
) -> Float[Array, " rows"]:
    call = handler("score_cutoff", variant, jax.ShapeDtypeStruct((len(scores),), jnp.float32))
    return call(floats(scores), integers(top_k), floats(top_p))


def draw_tokens(
    scores: Float[Array, "batch rows vocabulary"],
    seed: UInt32[Array, "batch 2"],
    positions: Int[Array, "batch rows"],
    temperature: Float[Array, " batch"],
    top_k: Int[Array, " batch"],
    top_p: Float[Array, " batch"],
    min_p: Float[Array, " batch"],
    variant: str,
) -> Int[Array, "batch rows"]:
    """A token for each row of scores. Its slow twin is `specjax.core.sampling`."""
    call = handler("draw_tokens", variant, jax.ShapeDtypeStruct(positions.shape, jnp.int32))
    options = floats(temperature), integers(top_k), floats(top_p), floats(min_p)
    return call(floats(scores), seed, integers(positions), *options)
