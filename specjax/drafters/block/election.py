"""Which mode of an MFD drafter each block trains.

The mode that best foresees a block's true tokens wins it, and is to take 0.9 of its loss. Here it
takes the whole loss of nine blocks in ten instead, so that a block needs only one gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_LOSERS_SHARE, _TICKETS = 0.1, 1009
_DECISIVENESS = 3.0  # The power of the modes' likelihoods that stands in for winning.


class Election(NamedTuple):
    """`wins` is one-hot, or zero if no mode can draft the block's first token.

    The target's distribution would teach every mode the same. Added to its logits, `tilt` favours
    the tokens with which the `trained` mode would lead.
    """

    wins: Float[Array, "blocks modes"]
    trained: Int[Array, " blocks"]
    tilt: Float[Array, "blocks depth columns"]


def elect(
    logits_of: Callable[[Array], Array],
    hidden: Float[Array, "blocks modes depth hidden"],
    columns: Int[Array, "blocks depth"],
    known: Bool[Array, "blocks depth"],
    tickets: Int[Array, " blocks"],
    chunk: int,
) -> Election:
    """The winner has the greatest expected accepted length. `chunk` blocks are scored at once."""
    modes = hidden.shape[1]

    def one(block: tuple[Array, ...]) -> Election:
        hidden, columns, known, ticket = block
        log_q = jax.nn.log_softmax(logits_of(hidden))
        right = jnp.where(known, log_q[:, jnp.arange(len(columns)), jnp.maximum(columns, 0)], 0)
        coverage = jnp.cumprod(jnp.exp(right) * known, axis=-1).sum(axis=-1)
        winner, is_decided = jnp.argmax(coverage), coverage.max() > 0
        loser = (winner + 1 + ticket % max(modes - 1, 1)) % modes
        trained = jnp.where(ticket < _LOSERS_SHARE * _TICKETS, loser, winner)
        trained = jnp.where(is_decided, trained, ticket % modes)
        so_far = jnp.cumsum(right, axis=-1) - right
        lead = jax.nn.log_softmax(_DECISIVENESS * (log_q + so_far[..., None]), axis=0)
        return Election(jax.nn.one_hot(winner, modes) * is_decided, trained, lead[trained])

    return lax.map(one, (hidden, columns, known, tickets), batch_size=min(chunk, len(hidden)))


def draw_tickets(
    positions: Int[Array, " blocks"], tokens: Int[Array, " blocks"]
) -> Int[Array, " blocks"]:
    """As good as random, and the same however the anchors are packed or dealt to devices."""
    return (positions % _TICKETS * 623 + tokens % _TICKETS * 389) % _TICKETS
