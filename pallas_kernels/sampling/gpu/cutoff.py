"""The top-k and top-p cutoff, with no sort.

Both filters ask for the highest threshold at which the scores that reach it weigh enough: `k` when
each weighs 1, or a share `p` when each weighs its probability. A four-way search finds it.

Each step of a search over the whole row would read it again. So one pass deals the tokens out over
lanes and keeps each lane's best two, and the search runs on those. Its answer is exact unless a
dropped score lies above it, and only that gap is then searched over the whole row.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import Index, Ref, launch, plgpu
from pallas_kernels.gpu.operation import Operation
from pallas_kernels.sampling import reference
from pallas_kernels.sampling.gpu.row import THREADS, Row, Tile

KEPT = 2
LARGEST = float(np.finfo(np.float32).max)
_MOST_LANES, _MOST_WIDTH = 4096, 1024

Scalar = Float[Array, ""]


class Lanes(NamedTuple):
    """Tokens are dealt out over `total` lanes. A whole row is read `width` tokens at a time."""

    total: int
    width: int

    @staticmethod
    def of(vocabulary: int) -> "Lanes":
        total = min(_MOST_LANES, 1 << vocabulary.bit_length() - 1)
        return Lanes(total, min(total, _MOST_WIDTH))


class Podium(NamedTuple):
    """Each lane's best `KEPT` scores and then the best that it dropped, and the kept ones' tokens.

    `mass` is the sum of all the lane's weights, where its best score weighs 1.
    """

    scores: list[Float[Array, " width"]]
    tokens: list[Int[Array, " width"]]
    mass: Float[Array, " width"]

    @staticmethod
    def empty(row: Row) -> "Podium":
        nobody = row.full(0).astype(jnp.int32)
        return Podium([row.full(-np.inf)] * (KEPT + 1), [nobody] * KEPT, row.full(0))

    def after(self, tile: Tile, slope: Scalar | float) -> "Podium":
        score, token, scores, tokens = tile.scores, tile.tokens, [], []
        for held, holder in zip(self.scores, self.tokens, strict=False):
            wins = score > held
            scores.append(jnp.where(wins, score, held))
            tokens.append(jnp.where(wins, token, holder))
            score, token = jnp.where(wins, held, score), jnp.where(wins, holder, token)
        scores.append(jnp.maximum(score, self.scores[-1]))
        return Podium(scores, tokens, add_weight(self.mass, self.scores[0], tile.scores, slope))


class Ranking(NamedTuple):
    """A whole row's podium in memory. `scores` and `mass` are those of `Podium`, end to end."""

    scores: Ref
    mass: Ref

    def store(self, row: Row, lane: Index, podium: Podium) -> None:
        for place, scores in enumerate(podium.scores):
            registers.store(self.scores.at[pl.ds(place * self.lanes + lane, row.width)], scores)
        registers.store(self.mass.at[pl.ds(lane, row.width)], podium.mass)

    @property
    def lanes(self) -> int:
        return self.mass.shape[0]

    def highest(self, row: Row, place: int) -> Scalar:
        def higher(lane: Array, best: Array) -> Array:
            return jnp.maximum(best, row.load(self.scores, place * self.lanes + lane))

        return jnp.max(fold_lanes(row, self.lanes, higher, row.full(-np.inf)))


def fold_lanes(row: Row, count: int, step: Callable[[Array, Any], Any], carry: Any) -> Any:
    """Fold `step` over the first lanes of the tiles that make up `count` lanes."""
    return lax.fori_loop(0, count // row.width, lambda i, x: step(i * row.width, x), carry)


def add_weight(total: Array, best: Array, scores: Array, slope: Scalar | float) -> Array:
    """Add `exp(slope * score)` to sums in which the best score, now `best`, weighs 1."""
    lead = scores - jnp.maximum(best, -LARGEST)
    share = jnp.exp(-jnp.abs(lead) * slope)
    return jnp.where(lead > 0, total * share + 1, total + share)


def find_cutoff(
    row: Row, ranking: Ranking, top_k: Array, top_p: Array, log_min_p: Any, slope: Any
) -> tuple[Scalar, Bool[Array, ""]]:
    """The lowest score that survives, and whether a dropped one does. `slope` is 1/temperature."""
    best, dropped = ranking.highest(row, 0), ranking.highest(row, KEPT)

    def weigh(whole: Array, counts: bool, probes: Sequence[Scalar]) -> list[list[Scalar]]:
        """For each probe, the weight of the scores that reach it, and the best that does not."""

        def add(scores: Array, found: list[list[Array]]) -> list[list[Array]]:
            weights = 1.0 if counts else jnp.exp((scores - best) * slope)
            return [
                [
                    jnp.where(scores >= probe, total + weights, total),
                    jnp.where(scores < probe, jnp.maximum(below, scores), below),
                ]
                for probe, (total, below) in zip(probes, found, strict=True)
            ]

        def add_kept(lane: Array, found: list[list[Array]]) -> list[list[Array]]:
            return add(row.load(ranking.scores, lane), found)

        nothing = [[row.full(0), row.full(-np.inf)]] * len(probes)
        found = lax.cond(
            whole,
            lambda: row.fold(lambda tile, found: add(tile.scores, found), nothing),
            lambda: fold_lanes(row, KEPT * ranking.lanes, add_kept, nothing),
        )
        return [[jnp.sum(total), jnp.max(below)] for total, below in found]

    def search(counts: bool, goal: Scalar, low: Scalar) -> Scalar:
        """The highest score above `low` at which the weight reaches the goal, or else `low`."""

        def narrow(whole: Array, bounds: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            """`high` is always a score, and falls unless it is the answer, so the search ends."""
            low, high = bounds
            # While `low` is far away, the steps start at the scale of logits and grow.
            step = jnp.minimum(high / 4 - low / 4, 4 + (best / 2 - high / 2))
            probes = [high, *(jnp.maximum(high - i * step, -LARGEST) for i in (1, 2, 3))]
            for probe, (weight, below) in zip(probes, weigh(whole, counts, probes), strict=True):
                low = jnp.where(weight >= goal, jnp.maximum(low, probe), low)
                high = jnp.where(weight >= goal, high, jnp.minimum(high, below))
            return low, high

        def among(stage: Array, low: Scalar) -> Scalar:
            bounds = low, jnp.where(stage == 1, dropped, best)
            return lax.while_loop(lambda b: b[0] < b[1], lambda b: narrow(stage == 1, b), bounds)[0]

        return lax.fori_loop(0, 2, among, low)

    def whole_mass() -> Scalar:
        def add(lane: Array, total: Array) -> Array:
            share = jnp.exp((row.load(ranking.scores, lane) - best) * slope)
            return total + share * row.load(ranking.mass, lane)

        return jnp.sum(fold_lanes(row, ranking.lanes, add, row.full(0)))

    def drops(cutoff: Scalar) -> Bool[Array, ""]:
        return dropped >= jnp.maximum(cutoff, -LARGEST)

    def nucleus() -> Scalar:
        mass = lax.cond(top_k > 0, lambda: weigh(drops(kth), False, [kth])[0][0], whole_mass)
        return search(False, top_p * mass, floor)

    wanted, lowest = jnp.minimum(top_k, row.vocabulary).astype(jnp.float32), jnp.float32(-np.inf)
    kth = lax.cond(top_k > 0, lambda: search(True, wanted, lowest), lambda: lowest)
    floor = jnp.maximum(kth, best + log_min_p / slope)
    cutoff = lax.cond(top_p < 1, nucleus, lambda: floor)
    return cutoff, drops(cutoff)


def _kernel(
    scores: Float[Array, "rows vocabulary"],
    top_k: Int[Array, " rows"],
    top_p: Float[Array, " rows"],
    *,
    card: Card,
    tiles: Lanes,
) -> Float[Array, " rows"]:
    def body(refs: SimpleNamespace) -> None:
        row, k, p = Row(refs.scores.at[refs.row], tiles.width), *(x[refs.row] for x in refs.filters)

        def rank(lane: Array, _: None) -> None:
            podium = row.fold(
                lambda tile, x: x.after(tile, 1), Podium.empty(row), lane, tiles.total
            )
            refs.ranking.store(row, lane, podium)

        def cutoff() -> Scalar:
            fold_lanes(row, tiles.total, rank, None)
            return find_cutoff(row, refs.ranking, k, p, -np.inf, 1.0)[0]

        refs.out[refs.row] = lax.cond((k > 0) | (p < 1), cutoff, lambda: jnp.float32(-np.inf))

    ranking = Ranking(*(plgpu.SMEM((n * tiles.total,), jnp.float32) for n in (KEPT + 1, 1)))
    inputs = {"scores": scores, "filters": (top_k, top_p)}
    out, grid = {"out": jax.ShapeDtypeStruct(top_k.shape, jnp.float32)}, {"row": len(scores)}
    found = launch(body, "score_cutoff", card, grid, inputs, out, scratch={"ranking": ranking})
    return found["out"]


def _tiles(scores: Any, *_: Any, card: Card) -> list[Lanes]:
    return [Lanes.of(scores.shape[1])] if scores.shape[1] >= THREADS else []


def _example(key: Array, scores: Any, *_: Any) -> tuple[Any, ...]:
    top_k = 8 << jnp.arange(scores.shape[0], dtype=jnp.int32) % 4
    return 3 * jax.random.normal(key, scores.shape, scores.dtype), top_k, jnp.ones(len(top_k))


score_cutoff = Operation(
    "score_cutoff", reference.score_cutoff, _kernel, _tiles, _example, lambda *_: 1e-6
)
