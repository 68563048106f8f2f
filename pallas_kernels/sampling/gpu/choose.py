"""`choose_tokens` on a GPU: what its kernels are given, and how they are checked."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels.gpu.cards import Card
from pallas_kernels.gpu.launch import launch
from pallas_kernels.gpu.operation import Operation, variant
from pallas_kernels.sampling import reference
from pallas_kernels.sampling.gpu.cutoff import Lanes
from pallas_kernels.sampling.gpu.lanes import Summary, decide, scan
from pallas_kernels.sampling.gpu.row import ENDS, NEVER, NOT_FIRST, SEEN, THREADS
from pallas_kernels.sampling.records import ALWAYS, FIRST, Choices, History, Nodes, Sampler, Stop


class Tiles(NamedTuple):
    """A program of the scan takes `share` of a row's lanes."""

    lanes: Lanes
    share: int


def _kernel(
    logits: Float[Array, "batch nodes vocabulary"],
    sampler: Sampler,
    stop: Stop,
    history: History,
    nodes: Nodes,
    *,
    card: Card,
    tiles: Tiles,
) -> Choices:
    (batch, count, vocabulary), (lanes, width) = logits.shape, tiles.lanes
    path = nodes.drafts.shape[-1]
    padding = (0, 0), (0, 0), (0, -path % THREADS)
    inputs = {
        "logits": logits,
        "sampler": sampler._replace(logprobs=None),
        "marks": _marks(sampler, stop, history),
        "bias": stop.bias,
        "places": _places(sampler, stop, history, nodes),
        "drafts": jnp.pad(nodes.drafts, padding, constant_values=vocabulary) if path else None,
        "size": nodes.size,
    }
    grid, summary = {"batch": batch, "node": count}, Summary.shapes(batch, count, lanes)
    first = functools.partial(scan, lanes=lanes, width=tiles.share)
    parts = grid | {"part": lanes // tiles.share}
    inputs |= launch(first, "scan_logits", card, parts, inputs, {"summary": summary})
    second = functools.partial(decide, lanes=lanes, width=width)
    shapes = Choices._make(jax.ShapeDtypeStruct((batch, count), kind) for kind in ("i4", "f4"))
    found = launch(second, "choose_tokens", card, grid, inputs, {"choices": shapes})["choices"]
    is_wanted = sampler.logprobs[:, None] | jnp.isnan(found.logprobs)
    return Choices(found.tokens, jnp.where(is_wanted, found.logprobs, 0))


def _marks(sampler: Sampler, stop: Stop, history: History) -> Int[Array, "batch 2 vocabulary"]:
    """What the nodes of a row have in common: each token's marks, and its count in the reply."""
    (batch, vocabulary), slots = stop.ends.shape, jnp.arange(history.tokens.shape[1])
    level = 0 if stop.suppressed is None else stop.suppressed
    bars = ENDS * stop.ends + NEVER * (level >= ALWAYS) + NOT_FIRST * (level == FIRST)
    marks = bars.astype(jnp.int32)[:, None] * jnp.arange(1, -1, -1, jnp.int32)[:, None]
    counts = (slots < history.length[:, None]) & reference.penalises(sampler)[:, None]
    is_new = slots >= history.prompt_length[:, None]
    tokens = jnp.where(counts, history.tokens, vocabulary)
    index = jnp.arange(batch)[:, None], is_new.astype(jnp.int32), tokens
    return marks.at[index].add(jnp.where(is_new, 1, SEEN), mode="drop")


def _places(
    sampler: Sampler, stop: Stop, history: History, nodes: Nodes
) -> Int[Array, "batch nodes 2"]:
    """Each node's position, and the marks that it heeds. Most heed none, and so read none."""
    positions = history.length[:, None] + nodes.depths
    emitted = positions - history.prompt_length[:, None]
    heeded = SEEN * reference.penalises(sampler)[:, None]
    heeded += ENDS * (emitted < stop.min_new_tokens[:, None])
    if stop.suppressed is not None or stop.bias is not None:
        suppresses = True if stop.suppresses is None else stop.suppresses[:, None]
        heeded += suppresses * (NEVER + NOT_FIRST * (emitted == 0))
    return jnp.stack([positions, heeded], axis=-1, dtype=jnp.int32)


def _tiles(logits: Any, *_: Any, card: Card) -> list[Tiles]:
    """Smaller shares give few rows more programs, and larger ones keep more loads under way."""
    batch, nodes, vocabulary = logits.shape
    if vocabulary < THREADS:
        return []
    lanes = Lanes.of(vocabulary)
    is_few = batch * nodes * lanes.total <= 4 * THREADS * card.processors
    shares = (min(share, lanes.total) for share in ((128, 256) if is_few else (512, 256)))
    return [Tiles(lanes, share) for share in dict.fromkeys(shares)]


def _example(
    key: Array, logits: Any, sampler: Sampler, stop: Stop, history: History, nodes: Nodes
) -> tuple[Any, ...]:
    """Chains whose likely tokens are also in the text. Rows and variants take turns at every
    option, none, greedy decoding, and a filter so wide that the row is read again.
    """
    (batch, count, vocabulary), keys = logits.shape, jax.random.split(key, 3)
    likely, capacity = min(64, vocabulary // 2), history.tokens.shape[1]
    tokens, depths = jnp.arange(vocabulary), jnp.tile(jnp.arange(count), (batch, 1))
    values = jax.random.normal(keys[0], logits.shape, logits.dtype) + 9 * (tokens < likely)
    filters = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.01}
    kinds: Any = filters | penalties, {"temperature": 1}, {}, {"temperature": 6, "top_k": 4096}
    rows = [Sampler.create([seed], logprobs=True, **kind) for seed, kind in enumerate(kinds)]
    kind = (jnp.arange(batch) + variant(key)) % len(kinds)
    sampler = _like(sampler, jax.tree.map(lambda *row: jnp.concatenate(row)[kind], *rows))
    rules: Any = {"eos_token_id": [0], "min_new_tokens": 3, "logit_bias": {1: 2.0}}
    stop = _like(stop, Stop.create(vocabulary, capacity, batch=batch, **rules))
    text = jax.random.randint(keys[1], history.tokens.shape, 0, likely // 2)
    length = jnp.full(batch, capacity, jnp.int32)
    drafts = jax.random.randint(keys[2], (batch, 1, nodes.drafts.shape[-1]), 0, likely)
    drafts = jnp.where(jnp.arange(drafts.shape[-1]) < depths[..., None], drafts, vocabulary)
    nodes = Nodes(drafts, depths, jnp.full(batch, count, jnp.int32))
    return values, sampler, stop, History(text, length - 1, length), nodes


def _like(given: Any, made: Any) -> Any:
    """Without the fields that were left out."""
    return given._make(None if old is None else new for old, new in zip(given, made, strict=True))


def _error(actual: Choices, wanted: Choices, *arguments: Any) -> float:
    """The largest difference of log-probabilities, or 1 if tokens differ.

    Rounding may settle a near-tie the other way, so one token in a thousand may, rounded down.
    """
    live = np.arange(actual.tokens.shape[1]) < np.asarray(arguments[-1].size)[:, None]
    agrees = np.asarray(actual.tokens) == np.asarray(wanted.tokens)
    if np.sum(live & ~agrees) > live.sum() // 1000:
        return 1.0
    gaps = np.abs(np.asarray(actual.logprobs) - np.asarray(wanted.logprobs))
    return float(gaps[live & agrees].max(initial=0))


choose_tokens = Operation(
    "choose_tokens", reference.choose_tokens, _kernel, _tiles, _example, lambda *_: 1e-4, _error
)
