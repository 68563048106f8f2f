"""How much each mode of a drafter is used, so that a collapse shows."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

logger = logging.getLogger(__name__)


def mode_usage(wins: Sequence[Sequence[float]]) -> dict[str, Any]:
    """Log and return the modes' shares of the blocks won in some steps; nothing without modes.

    `effective_modes` is the exponential of their entropy: 1 after a collapse, and at best all.
    """
    if not np.sum(wins):
        return {}
    shares = np.sum(wins, axis=0) / np.sum(wins)
    effective = float(np.prod(shares**-shares))
    shown = " ".join(f"{share:.0%}" for share in shares)
    logger.info("Modes in use: %.1f of %d (%s)", effective, len(shares), shown)
    if effective < (1 + len(shares)) / 2:
        logger.warning("The modes are collapsing. If this lasts, train with fewer.")
    return {"mode_shares": shares.round(4).tolist(), "effective_modes": round(effective, 3)}
