"""From a drafter's scores to the best tree of a fixed size, on the device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.tree import Tree, pick

_BLOCK = 128


def best_tree(
    anchor: Int[Array, " batch"],
    logits: Float[Array, "batch depth vocabulary"],
    nodes: int,
    width: int | None,
    floor: float = -math.inf,
) -> Tree:
    """The `nodes` likeliest prefixes when each depth has its own distribution (DDTree).

    A beam keeps `width` prefixes per depth, and without a width the result is exact. The tree has
    fewer nodes only if the beam held fewer whose log-probability is above `floor`.
    """
    logits = logits[:, :nodes]
    batch, _, vocabulary = logits.shape
    width = min(width or nodes, nodes)
    top, tokens = top_tokens(logits, min(width, vocabulary))
    log_probs = jnp.minimum(top - jax.nn.logsumexp(logits, axis=-1, keepdims=True), 0)
    log_probs = jnp.where(jnp.isnan(log_probs), -jnp.inf, log_probs)

    # Prefixes and tokens are both sorted, so prefix p with token t is at best the (p + 1)(t + 1)th
    # best pair. That leaves about `width * log(width)` pairs to rank.
    ranks = np.outer(np.arange(1, width + 1), np.arange(1, top.shape[-1] + 1))
    prefix, token = (jnp.asarray(axis, jnp.int32) for axis in np.nonzero(ranks <= width))

    def extend(beam: Array, level: tuple[Array, Array]) -> tuple[Array, tuple[Array, ...]]:
        log_probs, tokens = level
        scores, pair = lax.top_k(beam[:, prefix] + log_probs[:, token], width)
        return scores, (pick(tokens, token[pair]), prefix[pair], scores)

    root = jnp.full((batch, width), -jnp.inf, jnp.float32).at[:, 0].set(0)
    _, (tokens, prefixes, scores) = lax.scan(
        extend, root, (log_probs.swapaxes(0, 1), tokens.swapaxes(0, 1))
    )
    tokens, prefixes, scores = (array.swapaxes(0, 1) for array in (tokens, prefixes, scores))
    return select_tree(anchor, tokens, prefixes, scores, nodes, floor)


def select_tree(
    anchor: Int[Array, " batch"],
    tokens: Int[Array, "batch depth width"],
    prefixes: Int[Array, "batch depth width"],
    scores: Float[Array, "batch depth width"],
    nodes: int,
    floor: float = -math.inf,
) -> Tree:
    """The best `nodes` candidates that score above `floor`.

    `prefixes` points at each candidate's parent in the depth before. No child may outscore its
    parent. Ties go to the shallower candidate, so the chosen ones form a tree, parents first.
    """
    batch, depth, width = tokens.shape
    best, chosen = lax.top_k(scores.reshape(batch, -1), min(nodes, depth * width))
    wanted = (chosen // width - 1) * width + pick(prefixes.reshape(batch, -1), chosen)
    numbers = jnp.arange(1, chosen.shape[1] + 1, dtype=jnp.int32)
    parents = jnp.sum((wanted[:, :, None] == chosen[:, None]) * numbers, axis=-1, dtype=jnp.int32)
    return Tree(
        tokens=jnp.concatenate([anchor[:, None], pick(tokens.reshape(batch, -1), chosen)], axis=1),
        parents=jnp.pad(parents, ((0, 0), (1, 0)), constant_values=-1),
        size=1 + jnp.sum(best > floor, axis=1, dtype=jnp.int32),
    )


def top_tokens(
    logits: Float[Array, "batch depth vocabulary"], count: int
) -> tuple[Float[Array, "batch depth count"], Int[Array, "batch depth count"]]:
    """`lax.top_k`, without ranking the whole vocabulary.

    The best `count` entries lie in the `count` blocks with the largest maxima.
    """
    batch, depth, vocabulary = logits.shape
    rows = logits.reshape(-1, vocabulary)
    if 4 * count * _BLOCK > vocabulary:
        top, tokens = lax.top_k(rows, count)
    else:
        padded = jnp.pad(rows, ((0, 0), (0, -vocabulary % _BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(len(rows), -1, _BLOCK)
        best_blocks = lax.top_k(blocks.max(axis=-1), count)[1]
        top, places = lax.top_k(pick(blocks, best_blocks).reshape(len(rows), -1), count)
        tokens = pick(best_blocks, places // _BLOCK) * _BLOCK + places % _BLOCK
    return top.reshape(batch, depth, count), tokens.reshape(batch, depth, count)
