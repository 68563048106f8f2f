"""A budget says how many drafts are worth verifying. `RoundStats` says how they fared."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.tree import Tree

MAX_RECORDED_ROUNDS = 16


class Budget(NamedTuple):
    """`prices[0, k]` is the time that `k` drafts take, in the tokens that this time would yield.

    A draft's chance of being accepted is taken to be the drafter's probability to the `power`.
    The number of prices is static, and gives the tree its shape. With one, nothing is drafted.
    """

    prices: Any  # [1, room + 1], for all rows
    power: Any

    @property
    def room(self) -> int:
        return self.prices.shape[1] - 1

    def cut(self, tree: Tree, scores: Float[Array, "batch drafts"]) -> Tree:
        """Keep the drafts whose expected tokens exceed their price by most. The best come first."""
        nodes = min(self.room + 1, tree.tokens.shape[1])
        chances = jnp.exp(self.power * scores[:, : nodes - 1])
        # As a masked sum, the running total fuses with its neighbours on a GPU.
        is_kept = jnp.arange(nodes - 1) < jnp.arange(nodes)[:, None]
        gains = jnp.sum(is_kept * chances[:, None], axis=-1) - self.prices[:, :nodes]
        size = 1 + jnp.argmax(gains, axis=1).astype(jnp.int32)
        return Tree(tree.tokens[:, :nodes], tree.parents[:, :nodes], size)


class RoundStats(NamedTuple):
    """The number of `rounds` in a call, and a record of those that drafted within a budget.

    `scores` are the drafter's log-probabilities, best first, verified or not. `verified` is -1 in a
    row that was not active. The best draft counts as `accepted` whenever the target chose it, even
    if it was not verified, so that every round says something about the drafter.
    """

    rounds: Any
    scores: Any = None  # [batch, rounds, drafts]
    verified: Any = None  # [batch, rounds]
    accepted: Any = None  # [batch, rounds]

    @staticmethod
    def empty(batch: int, drafts: int) -> "RoundStats":
        counts = jnp.zeros((batch, MAX_RECORDED_ROUNDS), jnp.int32)
        records = jnp.zeros((*counts.shape, drafts), jnp.float32), counts, counts
        return RoundStats(jnp.int32(0), *(records if drafts else ()))

    def after(
        self,
        tree: Tree,
        scores: Float[Array, "batch drafts"] | None,
        choices: Int[Array, "batch nodes"],
        emitted: Int[Array, " batch"],
    ) -> "RoundStats":
        if self.scores is None or scores is None:
            return self._replace(rounds=self.rounds + 1)
        missing = self.scores.shape[-1] - scores.shape[-1]
        scores = jnp.pad(scores, ((0, 0), (0, missing)), constant_values=-jnp.inf)
        accepted = jnp.maximum(emitted - 1, choices[:, 0] == tree.tokens[:, 1])
        pairs = zip(self[1:], (scores, tree.size - 1, accepted), strict=True)
        return RoundStats(self.rounds + 1, *(old.at[:, self.rounds].set(new) for old, new in pairs))
