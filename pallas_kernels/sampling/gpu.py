"""The top-k and top-p cutoff in one launch, with no sort and no host synchronisation.

Both filters ask for the highest threshold at which the scores that reach it weigh enough: `k`
when each weighs 1, or a share `p` when each weighs its probability. One program for each row
finds it by a four-way search over the floats' ordered bits.

A search over the whole row would read it 16 times. So one pass first spreads the scores over lanes
and keeps each lane's best two in registers, and the search runs on those. Its answer is exact
unless a dropped score lies above it, and only that gap is then searched over the whole row.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.gpu import memory
from pallas_kernels.gpu.memory import Ref
from pallas_kernels.gpu.triton_launch import float32_shape, kernel_call

_MOST_LANES = 4096
_MAGNITUDE = 0x7FFFFFFF
_MINUS_INFINITY = -0x7F800000

_Rank = Int[Array, ""]
_Weigh = Callable[[Array], Array]
_Sums = Callable[[list[Array]], list[Array]]


def score_cutoff(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    *,
    interpret: bool,
) -> Float[Array, " rows"]:
    """See `api.score_cutoff`. A row with both filters off reads no score."""
    rows, vocabulary = scores.shape
    lanes = min(_MOST_LANES, max(32, pl.next_power_of_2(vocabulary)))
    kernel, warps = functools.partial(_kernel, lanes=lanes), max(1, lanes // 256)
    call = kernel_call(kernel, "score_cutoff", (rows,), float32_shape(rows), interpret, warps)
    return call(scores, top_k, top_p)


def _kernel(scores: Ref, top_k: Ref, top_p: Ref, out: Ref, *, lanes: int) -> None:
    row = pl.program_id(0)
    k, p = memory.load(top_k, (row,), None), memory.load(top_p, (row,), None)
    vocabulary = scores.shape[1]

    def steps(wanted: Array) -> Array:
        """The trip count of a pass over the row. Work is skipped by making it zero."""
        return wanted.astype(jnp.int32) * pl.cdiv(vocabulary, lanes)

    def read(step: Array) -> Array:
        token = step * lanes + jnp.arange(lanes)
        values = memory.load(scores, (row, token), token < vocabulary, -float("inf"))
        return _rank(values.astype(jnp.float32))

    def keep_best(step: Array, podium: tuple[Array, ...]) -> tuple[Array, ...]:
        ranks, kept = read(step), []
        for holder in podium:
            kept.append(jnp.maximum(holder, ranks))
            ranks = jnp.minimum(holder, ranks)
        return tuple(kept)

    empty = jnp.full(lanes, _MINUS_INFINITY, jnp.int32)
    first, second, third = lax.fori_loop(0, steps((k > 0) | (p < 1)), keep_best, (empty,) * 3)
    best, best_dropped = jnp.max(first), jnp.max(third)

    def raise_cutoff(low: Array, wanted: Array, weigh: _Weigh, goal: Array) -> Array:
        def over_kept(limits: list[Array]) -> list[Array]:
            both = map(jnp.add, _above(first, weigh, limits), _above(second, weigh, limits))
            return [jnp.sum(weights) for weights in both]

        low = _search(over_kept, goal, low, jnp.where(wanted, best, low))
        high = jnp.where(wanted, best_dropped, low)
        return _search(functools.partial(over_row, wanted, weigh), goal, low, high)

    def over_row(wanted: Array, weigh: _Weigh, limits: list[Array]) -> list[Array]:
        def add(step: Array, sums: list[Array]) -> list[Array]:
            return list(map(jnp.add, sums, _above(read(step), weigh, limits)))

        zeros = [jnp.zeros_like(weigh(empty)) for _ in limits]
        return [jnp.sum(sums) for sums in lax.fori_loop(0, steps(wanted), add, zeros)]

    def probability(ranks: Array) -> Array:
        return jnp.exp(_score(ranks) - _score(best))

    cutoff = jnp.int32(_MINUS_INFINITY)
    cutoff = raise_cutoff(cutoff, k > 0, jnp.ones_like, jnp.minimum(k, vocabulary))
    (mass,) = over_row(p < 1, probability, [cutoff])
    cutoff = raise_cutoff(cutoff, p < 1, probability, p * mass)
    memory.store(out, (row,), None, _score(cutoff))


def _above(ranks: Int[Array, " lanes"], weigh: _Weigh, limits: list[Array]) -> list[Array]:
    """For each limit, the weights of the ranks that reach it, and zero for the others."""
    weights = weigh(ranks)
    return [jnp.where(ranks >= limit, weights, jnp.zeros_like(weights)) for limit in limits]


def _search(sums: _Sums, goal: Array, low: _Rank, high: _Rank) -> _Rank:
    """The highest threshold in `(low, high]` whose sum reaches the goal, or else `low`."""

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        # Shifted before subtracting, because `high - low` can overflow.
        quarter = jnp.maximum((high >> 2) - (low >> 2), 1)
        probes = [low]
        for _ in range(3):
            probes.append(jnp.minimum(probes[-1] + quarter, high))
        for probe, weight in zip(probes[1:], sums(probes[1:]), strict=True):
            low = jnp.where(weight >= goal, probe, low)
            high = jnp.where(weight >= goal, high, jnp.minimum(high, probe - 1))
        return low, high

    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], narrow, (low, high))[0]


def _rank(scores: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Integers in the floats' order, equal for equal floats: both zeros become 0."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, -(bits & _MAGNITUDE), bits)


def _score(ranks: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The inverse of `_rank`."""
    return lax.bitcast_convert_type(jnp.where(ranks < 0, -ranks | ~_MAGNITUDE, ranks), jnp.float32)
