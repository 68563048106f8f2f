"""A drafter that knows the answer. A random one is hardly ever accepted, and so tests nothing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core import Tree
from specjax.core.tree import pick, write
from specjax.engine import Engine

DEPTH = 15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Oracle:
    """Proposes `text`, and goes wrong after `right` tokens. All of it is traced.

    Each node has an elder sibling, a decoy that holds the token due after it. So the path never
    takes the first branch, and a node that saw its siblings would be penalised for that token.
    """

    text: jax.Array
    right: jax.Array
    vocabulary: int = dataclasses.field(default=264, metadata={"static": True})
    taps = ()
    nodes = 2 * DEPTH

    def init_state(self, batch, capacity):
        return None

    def observe(self, state, target, accepted):
        return None

    def propose(self, state, target, cache, anchor):
        steps = jnp.arange(DEPTH)
        due = pick(self.text, cache.length[:, None] + 1 + steps)
        later = pick(self.text, cache.length[:, None] + 2 + steps)
        decoys = jnp.where(later == due, (due + 2) % self.vocabulary, later)
        drafts = jnp.where(steps < self.right[:, None], due, (due + 1) % self.vocabulary)
        pairs = jnp.stack([decoys, drafts], axis=-1).reshape(len(anchor), -1)
        tokens = jnp.concatenate([anchor[:, None], pairs], axis=1)
        parents = jnp.concatenate([jnp.array([-1]), jnp.repeat(2 * steps, 2)])
        size = jnp.full(len(anchor), self.nodes + 1)
        return Tree(tokens, jnp.broadcast_to(parents, tokens.shape), size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Watching:
    """The oracle proposes, so that the drafter observes long paths off the first branch."""

    oracle: Oracle
    drafter: object

    @property
    def taps(self):
        return self.drafter.taps

    def init_state(self, *sizes):
        return self.drafter.init_state(*sizes)

    def observe(self, *arguments):
        return self.drafter.observe(*arguments)

    def propose(self, *arguments):
        return self.oracle.propose(*arguments)


def oracle(texts, right, width=2048):
    padded = np.zeros((len(texts), width), np.int32)
    for row, text in zip(padded, texts, strict=True):
        row[: len(text)] = text
    return Oracle(jnp.asarray(padded), jnp.asarray(np.array(right, np.int32)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Library:
    """An oracle for several texts. A row gets the one that agrees longest with what it observed."""

    texts: Oracle
    taps = ()
    nodes = Oracle.nodes

    def init_state(self, batch, capacity):
        return jnp.zeros((batch, capacity), jnp.int32)

    def observe(self, state, target, accepted):
        return write(state, accepted.start, accepted.tokens, accepted.length)

    def propose(self, state, target, cache, anchor):
        seen = write(state, cache.length, anchor[:, None], jnp.ones_like(anchor))
        width = min(seen.shape[1], self.texts.text.shape[1])
        agrees = seen[:, None, :width] == self.texts.text[:, :width]
        best = jnp.where(agrees, width, jnp.arange(width)).min(axis=-1).argmax(axis=-1)
        own = dataclasses.replace(
            self.texts, text=self.texts.text[best], right=self.texts.right[best]
        )
        return own.propose(None, target, cache, anchor)


def knowing(engine, text, right=DEPTH):
    """The engine's target with a drafter that knows `text`, the prompt and the reply."""
    return Engine(engine.model, oracle([text], [right]))
