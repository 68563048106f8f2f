"""The two kernels that choose a node's token.

`scan` reads the logits, with a row's lanes shared out among programs. Each lane keeps its winner,
or under top-k, top-p or min-p its podium. `decide` then takes the best that survives the filters,
and goes back to the row only if a score that a lane dropped survives them too.
"""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.gpu import registers
from pallas_kernels.gpu.launch import Index
from pallas_kernels.sampling.gpu.cutoff import (
    KEPT,
    LARGEST,
    Podium,
    Ranking,
    Scalar,
    add_weight,
    find_cutoff,
    fold_lanes,
)
from pallas_kernels.sampling.gpu.row import Row, Rules, Tile
from pallas_kernels.sampling.noise import uniform
from pallas_kernels.sampling.records import Sampler


class Summary(NamedTuple):
    """What `scan` leaves of a node. `tokens` and `noise` go with the ranking's kept scores, and
    `log_total` is the log of the sum of each lane's `exp(logits)`."""

    ranking: Ranking
    tokens: Any
    noise: Any
    log_total: Any

    @staticmethod
    def shapes(batch: int, nodes: int, lanes: int) -> "Summary":
        def places(count: int, dtype: Any = jnp.float32) -> Any:
            return jax.ShapeDtypeStruct((batch, nodes, count * lanes), dtype)

        ranking = Ranking(places(KEPT + 1), places(1))
        return Summary(ranking, places(KEPT, jnp.int32), places(KEPT), places(1))


class Entry(NamedTuple):
    """Tokens in a draw. Score and noise stay apart, so neither is lost at any temperature."""

    score: Float[Array, " width"]
    noise: Float[Array, " width"]
    token: Int[Array, " width"]

    @staticmethod
    def empty(row: Row) -> "Entry":
        return Entry(row.full(-np.inf), row.full(0), row.full(0).astype(jnp.int32))

    def against(self, other: "Entry", slope: Scalar) -> "Entry":
        lead = (other.score - self.score) * slope + (other.noise - self.noise)
        loses = (lead > 0) | ((lead == 0) & (other.token < self.token))
        return Entry(*(jnp.where(loses, new, old) for new, old in zip(other, self, strict=True)))

    def reaching(self, cutoff: Scalar) -> "Entry":
        return self._replace(score=jnp.where(self.score >= cutoff, self.score, -jnp.inf))

    def winner(self, slope: Scalar) -> Int[Array, ""]:
        """Token 0 if there is no finite score."""
        values = (self.score - jnp.max(self.score)) * slope + self.noise
        nobody = np.iinfo(np.int32).max
        token = jnp.min(jnp.where(values == jnp.max(values), self.token, nobody))
        return jnp.where(token == nobody, jnp.int32(0), token)


def gumbel(key: tuple[Array, Array], position: Array, tokens: Array) -> Float[Array, " width"]:
    """`gumbel_noise`. Mosaic has no `log1p`, so small draws take its series."""
    draws = uniform(key, position, tokens)
    series = functools.reduce(lambda total, n: (total + 1 / n) * draws, range(8, 0, -1), 0)
    return -jnp.log(jnp.where(draws < 1 / 8, series, -jnp.log(1 - draws)))


class _Node:
    """A program's node, with its options as scalars."""

    def __init__(self, refs: SimpleNamespace, width: int) -> None:
        at = refs.batch, refs.node
        own = jax.tree.map(lambda ref: ref[refs.batch], refs.sampler._replace(seed=None))
        self.sampler: Sampler = own
        self.key = refs.sampler.seed[refs.batch, 0], refs.sampler.seed[refs.batch, 1]
        self.position, heeded = (refs.places[*at, column] for column in range(2))
        drafts = None if refs.drafts is None else refs.drafts.at[at]
        bias = None if refs.bias is None else refs.bias.at[refs.batch]
        marks, counts = (refs.marks.at[refs.batch, plane] for plane in range(2))
        rules = Rules(own, marks, counts, bias, heeded, drafts)
        self.row = Row(refs.logits.at[at], width, rules)
        self.summary: Summary = jax.tree.map(lambda ref: ref.at[at], refs.summary)
        self.samples = own.temperature > 0
        self.slope = jnp.minimum(1 / jnp.where(self.samples, own.temperature, 1.0), LARGEST)
        self.top_k = jnp.where(own.top_k < self.row.vocabulary, own.top_k, jnp.int32(0))

    @property
    def filters(self) -> Bool[Array, ""]:
        return self.samples & (
            (self.top_k > 0) | (self.sampler.top_p < 1) | (self.sampler.min_p > 0)
        )

    def noise(self, tokens: Int[Array, " width"]) -> Float[Array, " width"]:
        return gumbel(self.key, self.position, tokens)

    def store(self, lane: Index, entry: Entry) -> None:
        stored = self.summary.ranking.scores, self.summary.noise, self.summary.tokens
        for ref, values in zip(stored, entry, strict=True):
            registers.store(ref.at[pl.ds(lane, self.row.width)], values)

    def load(self, lane: Index) -> Entry:
        stored = self.summary.ranking.scores, self.summary.noise, self.summary.tokens
        return Entry(*(self.row.load(ref, lane) for ref in stored))


def scan(refs: SimpleNamespace, lanes: int, width: int) -> None:
    @pl.when(refs.node < refs.size[refs.batch])
    def _() -> None:
        node, lane = _Node(refs, width), refs.part * width
        row = node.row

        def read(step: Any, carry: Any) -> Any:
            def with_total(tile: Tile, state: tuple[Any, ...]) -> tuple[Any, ...]:
                carry, best, total = state
                total = add_weight(total, best, tile.logits, 1)
                return step(tile, carry), jnp.maximum(best, tile.logits), total

            state = carry, row.full(-np.inf), row.full(0)
            carry, best, total = row.fold(with_total, state, lane, lanes)
            registers.store(node.summary.log_total.at[pl.ds(lane, width)], best + jnp.log(total))
            return carry

        def draw() -> None:
            def step(tile: Tile, best: Entry) -> Entry:
                noise = lax.cond(node.samples, lambda: node.noise(tile.tokens), lambda: row.full(0))
                return best.against(Entry(tile.scores, noise, tile.tokens), node.slope)

            node.store(lane, read(step, Entry.empty(row)))

        def rank() -> None:
            podium = read(lambda tile, podium: podium.after(tile, node.slope), Podium.empty(row))
            node.summary.ranking.store(row, lane, podium)
            for place, tokens in enumerate(podium.tokens):
                own = pl.ds(place * lanes + lane, width)
                registers.store(node.summary.tokens.at[own], tokens)
                registers.store(node.summary.noise.at[own], node.noise(tokens))

        lax.cond(node.filters, rank, draw)


def decide(refs: SimpleNamespace, lanes: int, width: int) -> None:
    def choose() -> tuple[Array, Array]:
        node = _Node(refs, width)
        row, slope = node.row, node.slope

        def filtered() -> tuple[Scalar, Array]:
            filters = node.top_k, node.sampler.top_p, jnp.log(node.sampler.min_p)
            return find_cutoff(row, node.summary.ranking, *filters, slope)

        def from_lanes() -> Entry:
            def step(index: Array, best: Entry) -> Entry:
                return best.against(node.load(index * width).reaching(cutoff), slope)

            places = jnp.where(node.filters, jnp.int32(KEPT), jnp.int32(1))
            return lax.fori_loop(0, places * (lanes // width), step, Entry.empty(row))

        def from_row() -> Entry:
            def step(tile: Tile, best: Entry) -> Entry:
                entry = Entry(tile.scores, node.noise(tile.tokens), tile.tokens)
                return best.against(entry.reaching(cutoff), slope)

            return row.fold(step, Entry.empty(row))

        cutoff, drops = lax.cond(node.filters, filtered, lambda: (jnp.float32(-np.inf), False))
        token = lax.cond(drops, from_row, from_lanes).winner(slope)
        logit = row.logits[token].astype(jnp.float32)
        logprob = logit - _log_total(row, node.summary.log_total, lanes)
        return token, jnp.where(jnp.abs(logprob) <= LARGEST, logprob, np.nan)

    at, is_live = (refs.batch, refs.node), refs.node < refs.size[refs.batch]
    found = lax.cond(is_live, choose, lambda: (jnp.int32(0), jnp.float32(0)))
    refs.choices.tokens[at], refs.choices.logprobs[at] = found


def _log_total(row: Row, ref: Any, lanes: int) -> Scalar:
    def add(lane: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, total), logs = state, row.load(ref, lane)
        return jnp.maximum(best, logs), add_weight(total, best, logs, 1)

    best, total = fold_lanes(row, lanes, add, (row.full(-np.inf), row.full(0)))
    highest = jnp.max(best)
    return highest + jnp.log(jnp.sum(total * jnp.exp(best - highest)))
