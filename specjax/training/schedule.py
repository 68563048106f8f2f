"""What a step trains and how fast, from the share of the run that is done."""

import dataclasses
import math
from typing import NamedTuple

from specjax.drafters.losses import Objective
from specjax.training.plan import Plan


class Phase(NamedTuple):
    """`rates` are shares of the peak rate: the proposer's, and that of what joins it later."""

    objective: Objective
    rates: tuple[float, float]


def phase_at(progress: float, plan: Plan, objective: Objective) -> Phase:
    """A drafter with a selector or modes has two stages, each with its own rise and fall.

    In the first it trains as DFlash does.
    """
    if plan.proposer_share is None:
        rate = rate_at(progress, plan.warmup)
        return Phase(objective, (rate, rate))
    if progress < plan.proposer_share:
        alone = dataclasses.replace(objective, has_modes=False)
        return Phase(alone, (rate_at(progress / plan.proposer_share, plan.warmup), 0.0))
    rate = rate_at((progress - plan.proposer_share) / (1 - plan.proposer_share), plan.warmup)
    weights = plan.selector_weights or plan.position_weights
    joint = dataclasses.replace(objective, selects=True, position_weights=weights)
    slower = (plan.proposer_learning_rate or plan.learning_rate) / plan.learning_rate
    return Phase(joint, (rate * slower, rate))


def rate_at(progress: float, warmup: float) -> float:
    """The share of the peak rate: a linear rise, and then a cosine down to zero."""
    if progress < warmup:
        return progress / warmup
    return 0.5 + 0.5 * math.cos(math.pi * (progress - warmup) / max(1 - warmup, 1e-9))
