"""Runs a target over a given text, as a chain or as a path through random trees."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.core.interfaces import Cache
from specjax.core.tree import Path, Tree
from specjax.parity.trace import Trace, fed_text, make_trace, probes, wanted_logits
from specjax.serving.programs import Programs, empty_cache, padded
from specjax.serving.state import FlatModules

_LEAST_NODES = 32
# A tree commits few tokens, so only the end of a long text goes through trees.
_TREE_TOKENS = 512


def trace(
    programs: Programs,
    nodes: int,
    prompt: Int[np.ndarray, " prompt"],
    reply: Int[np.ndarray, " reply"],
    random: np.random.Generator | None = None,
) -> Trace:
    """With `random`, through trees that are at least as large as a drafter's of `nodes` nodes."""
    text = fed_text(prompt, reply)
    probed, wanted = set(probes(len(text))), set(wanted_logits(prompt, reply))
    streams, logits = [], {}
    for position, (stream, row) in enumerate(walk(programs, nodes, text, random)):
        if position in probed:
            streams.append(stream.copy())
        if position in wanted:
            logits[position] = row.copy()
    return make_trace(prompt, reply, np.stack(streams), logits)


def walk(
    programs: Programs,
    nodes: int,
    text: Int[np.ndarray, " length"],
    random: np.random.Generator | None = None,
) -> Iterator[tuple[Float[np.ndarray, "depth hidden"], Float[np.ndarray, " vocabulary"]]]:
    """The streams and the logits at each position in turn."""
    width, done = max(_LEAST_NODES, nodes + 1), 0
    # Without the drafter, a target's engines share a program.
    models = FlatModules.of((programs.target,))
    with programs.lock:
        cache = empty_cache(models, programs.bucket(len(text)))
    while done < len(text):
        rest = text[done : done + width]
        if random is None or len(text) - done > _TREE_TOKENS:
            tokens, parents, path = rest, np.arange(len(rest)) - 1, np.arange(len(rest))
        else:
            tokens, parents, path = hide_in_tree(rest, width, text, random)
        (tokens, size), (parents, _) = (padded([row], 1, width) for row in (tokens, parents))
        with programs.lock:
            inputs = programs.put((tokens, parents, size, *padded([path], 1, width)))
            *found, cache = _pass_program(models, cache, *inputs)
            streams, logits = (programs.get(array)[0] for array in found)
        yield from ((streams[node], logits[node]) for node in path)
        done += len(path)


def hide_in_tree(
    text: Int[np.ndarray, " length"],
    width: int,
    decoys: Int[np.ndarray, " some"],
    random: np.random.Generator,
) -> tuple[Int[np.ndarray, " size"], Int[np.ndarray, " size"], Int[np.ndarray, " depth"]]:
    """The tokens and parents of a tree of at most `width` nodes, and a path in it.

    The path holds the beginning of `text`. Every other node hangs under any earlier one.
    """
    size = width if random.random() < 0.5 else int(random.integers(width // 2, width + 1))
    depth = min(int(random.integers(1, size)), len(text))
    path = np.sort([0, *random.choice(np.arange(1, size), depth - 1, replace=False)])
    tokens = random.choice(decoys, size)
    parents = (random.random(size) * np.arange(size)).astype(int)
    tokens[path], parents[path] = text[:depth], [-1, *path[:-1]]
    return tokens, parents, path


@functools.partial(jax.jit, donate_argnames="cache")
def _pass_program(
    models: FlatModules,
    cache: Cache,
    tokens: Int[Array, "1 nodes"],
    parents: Int[Array, "1 nodes"],
    size: Int[Array, " 1"],
    path: Int[Array, "1 nodes"],
    length: Int[Array, " 1"],
) -> tuple[Float[Array, "1 nodes depth hidden"], Float[Array, "1 nodes vocabulary"], Cache]:
    (target,) = models.modules()
    layers = len(target.config.layers)
    features, pending = target(Tree(tokens, parents, size), cache, tuple(range(layers)))
    streams = jnp.concatenate([target.embed(tokens), features.taps], axis=-1)
    return (
        streams.reshape(*tokens.shape, layers + 1, -1),
        target.logits(features.hidden, size),
        target.commit(cache, pending, Path(path, length)),
    )
