"""How far quantisation has moved a model's distributions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Divergence(NamedTuple):
    """`kl` is the mean of KL(wide || narrow) in nats, at temperature 1.

    `agreement` is the share of the positions at which both have the same likeliest token.
    """

    kl: float
    agreement: float
    positions: int


def divergence(
    wide: Iterable[Float[np.ndarray, " vocabulary"]],
    narrow: Iterable[Float[np.ndarray, " vocabulary"]],
) -> Divergence:
    """From two models' logits at the same positions, such as `Engine.logits` of one text.

    Rows are taken one at a time, so they may come from generators.
    """
    found = []
    for ours, theirs in zip(narrow, wide, strict=True):
        p, q = (np.asarray(row, np.float64) - np.max(row) for row in (theirs, ours))
        p, q = (row - np.log(np.exp(row).sum()) for row in (p, q))
        possible = p != -np.inf
        kl = np.sum(np.exp(p[possible]) * (p[possible] - q[possible]))
        found.append((kl, p.argmax() == q.argmax()))
    if not found:
        raise ValueError("A divergence needs at least one position.")
    kl, agreement = np.mean(found, axis=0).tolist()
    return Divergence(kl, agreement, len(found))
