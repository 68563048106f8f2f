"""How the target chooses a token at a node.

A sample is the best score after adding Gumbel noise that depends only on the seed, the position
and the token. So the text is a function of the seed alone, whatever trees were proposed.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

from pallas_kernels import Choices as Choices
from pallas_kernels import History as History
from pallas_kernels import (
    Implementation,
    Nodes,
    branches_are_cheap,
    choose_tokens,
    uses_cpu_kernels,
)
from pallas_kernels import Sampler as Sampler
from pallas_kernels import Stop as Stop
from pallas_kernels import gumbel_noise as gumbel_noise
from pallas_kernels import gumbel_noise_for as gumbel_noise_for
from specjax.core.tree import Tree


def choose(
    sampler: Sampler,
    stop: Stop,
    history: History,
    tree: Tree,
    logits: Float[Array, "batch nodes vocabulary"],
    implementation: Implementation,
    allowed: UInt32[Array, "batch nodes words"] | None = None,
) -> Choices:
    """The target's choice at every node that `accept` will visit; at others it is unspecified.

    Where branches are cheap, this follows each row's walk in turn, and works only on the nodes that
    it reaches. `allowed` has a bit for each token that a node may choose.
    """
    batch, nodes, vocabulary = logits.shape
    depths = tree.depths()
    drafts = jnp.where(tree.ancestors()[..., 1:], tree.tokens[:, None, 1:], vocabulary)
    every = Nodes(drafts, depths, tree.size, allowed)
    if nodes == 1 and uses_cpu_kernels(implementation):
        # The kernel shares the rows among its threads.
        sampler = sampler._replace(temperature=jnp.where(tree.size > 0, sampler.temperature, 0))
        return choose_tokens(logits, sampler, stop, history, every, implementation=implementation)
    if batch * nodes == 1 or not branches_are_cheap(implementation):
        return choose_tokens(logits, sampler, stop, history, every, implementation=implementation)

    whole = sampler, stop, history, tree

    def next_row(first: Array | int) -> Array:
        rows = jnp.arange(batch, dtype=jnp.int32)
        return jnp.min(jnp.where((rows >= first) & (tree.size > 0), rows, batch))

    def visit(walk: tuple[Array, Array, Choices]) -> tuple[Array, Array, Choices]:
        row, node, found = walk
        options, ends, text, own = jax.tree.map(lambda x: x[row][None], whole)
        of_nodes = drafts, depths, logits, allowed
        path, depth, scores, bits = jax.tree.map(lambda x: x[row, node][None, None], of_nodes)
        here = Nodes(path, depth, own.size, bits)
        chosen = choose_tokens(scores, options, ends, text, here, implementation=implementation)
        found = jax.tree.map(lambda old, new: old.at[row, node].set(new[0, 0]), found, chosen)
        child = own.live() & (own.parents == node) & (own.tokens == chosen.tokens)
        child &= jnp.arange(nodes) > node  # Even a malformed tree cannot make the walk circle.
        below = jnp.argmax(child).astype(jnp.int32)
        return jnp.where(child.any(), row, next_row(row + 1)), below, found

    nothing = Choices(jnp.full((batch, nodes), -1, jnp.int32), jnp.zeros_like(logits[..., 0]))
    return lax.while_loop(
        lambda walk: walk[0] < batch, visit, (next_row(0), jnp.int32(0), nothing)
    )[2]
