"""Draft trees, and the walk that accepts a path through one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels import pick

MAX_NODES = 1024


class Tree(NamedTuple):
    """Candidate continuations, in a fixed number of nodes.

    Node 0 is the anchor: a token that the target has chosen but not yet processed. Parents come
    before their children, and the anchor's is -1. Nodes from `size` on are padding, whatever they
    hold.
    """

    tokens: Int[Array, "batch nodes"]
    parents: Int[Array, "batch nodes"]
    size: Int[Array, " batch"]

    @staticmethod
    def chain(
        tokens: Int[Array, "batch nodes"], size: Int[Array, " batch"] | None = None
    ) -> "Tree":
        """A tree without forks, whose first token is the anchor."""
        batch, nodes = tokens.shape
        parents = jnp.broadcast_to(jnp.arange(nodes, dtype=jnp.int32) - 1, (batch, nodes))
        return Tree(tokens, parents, jnp.full(batch, nodes, jnp.int32) if size is None else size)

    def live(self) -> Bool[Array, "batch nodes"]:
        return jnp.arange(self.tokens.shape[1]) < self.size[:, None]

    def ancestors(self) -> Bool[Array, "batch nodes nodes"]:
        """Entry `[i, j]` says whether `j` is `i` or an ancestor of it. Padding has only itself."""
        batch, nodes = self.tokens.shape
        mask = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (batch, nodes, nodes))
        above = jnp.where(self.live(), jnp.maximum(self.parents, 0), jnp.arange(nodes))
        for _ in range((nodes - 1).bit_length()):  # Each pass doubles the distance covered.
            mask |= pick(mask, above)
            above = pick(above, above)
        return mask

    def depths(self) -> Int[Array, "batch nodes"]:
        return self.ancestors().sum(axis=-1, dtype=jnp.int32) - 1


class Candidates(NamedTuple):
    """Prefixes, each with its last token, its place in the depth before, and its log-probability.

    No child outscores its parent. A score of minus infinity marks an empty place.
    """

    tokens: Int[Array, "batch depth width"]
    prefixes: Int[Array, "batch depth width"]
    scores: Float[Array, "batch depth width"]


class Path(NamedTuple):
    """Nodes of a tree from the anchor down. A length of 0 leaves a row untouched."""

    nodes: Int[Array, "batch nodes"]
    length: Int[Array, " batch"]


def select_tree(
    anchor: Int[Array, " batch"], found: Candidates, nodes: int, floor: float
) -> tuple[Tree, Float[Array, "batch drafts"]]:
    """The best `nodes` candidates and their scores. Those not above `floor` are padding.

    Ties go to the shallower candidate, so the chosen ones form a tree, parents first.
    """
    batch, depth, width = found.tokens.shape
    tokens, prefixes, scores = (array.reshape(batch, -1) for array in found)
    best, chosen = lax.top_k(scores, min(nodes, depth * width))
    wanted = (chosen // width - 1) * width + pick(prefixes, chosen)
    numbers = jnp.arange(1, chosen.shape[1] + 1, dtype=jnp.int32)
    parents = jnp.sum((wanted[:, :, None] == chosen[:, None]) * numbers, axis=-1, dtype=jnp.int32)
    # Empty places hold tokens that differ. A round that is timed on them then reads as many
    # experts as one on real drafts.
    drafts = jnp.where(best > -jnp.inf, pick(tokens, chosen), jnp.abs(anchor[:, None] - numbers))
    tree = Tree(
        tokens=jnp.concatenate([anchor[:, None], drafts], axis=1),
        parents=jnp.pad(parents, ((0, 0), (1, 0)), constant_values=-1),
        size=1 + jnp.sum(best > floor, axis=1, dtype=jnp.int32),
    )
    return tree, best


def well_formed(tree: Tree, anchor: Int[Array, " batch"], vocab_size: int) -> Tree:
    """Any tree, made to keep the rules. Then it can cost time, but cannot change the text.

    A node whose parent does not come before it becomes a child of the anchor.
    """
    index = jnp.arange(tree.tokens.shape[1], dtype=jnp.int32)
    tokens = jnp.where(index == 0, anchor[:, None], jnp.clip(tree.tokens, 0, vocab_size - 1))
    parents = jnp.where((tree.parents >= 0) & (tree.parents < index), tree.parents, 0)
    return Tree(tokens, parents - (index == 0), jnp.clip(tree.size, 1, len(index)))


def write(
    array: Shaped[Array, "batch capacity"],
    start: Int[Array, " batch"],
    values: Shaped[Array, "batch width"],
    count: Int[Array, " batch"],
) -> Shaped[Array, "batch capacity"]:
    """`array` with `values[b, :count[b]]` from slot `start[b]` on, as far as they fit."""
    offsets = jnp.arange(array.shape[1], dtype=jnp.int32) - start[:, None]
    return jnp.where((offsets >= 0) & (offsets < count[:, None]), pick(values, offsets), array)


def accept(tree: Tree, choices: Int[Array, "batch nodes"]) -> Path:
    """Walk down from the anchor for as long as a child holds the token chosen at its parent.

    Of equal siblings, the walk takes the first. Choices at nodes off the path do not matter.
    """
    index = jnp.arange(tree.tokens.shape[1], dtype=jnp.int32)
    agrees = tree.live() & ((index == 0) | (tree.tokens == pick(choices, tree.parents)))
    elder_sibling = (tree.parents[:, :, None] == tree.parents[:, None]) & (index < index[:, None])
    agrees &= ~jnp.any(elder_sibling & agrees[:, None], axis=-1)
    visited = jnp.all(agrees[:, None] | ~tree.ancestors(), axis=-1)
    at_depth = visited[:, None] & (tree.depths()[:, None] == index[:, None])
    nodes = jnp.sum(at_depth * index, axis=-1, dtype=jnp.int32)
    return Path(nodes, visited.sum(axis=-1, dtype=jnp.int32))
