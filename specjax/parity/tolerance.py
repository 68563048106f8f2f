"""How much of a difference rounding explains.

Models differ widely in how they amplify rounding, so the limits follow from a measurement: how far
transformers in bfloat16 is from transformers in float32, on the same model and the same texts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from specjax.parity.result import Stage
from specjax.parity.trace import Trace, errors, stage_names

# Our quantile over the positions may be this many times that quantile of the measured errors. The
# first two hold even where some tokens went to other experts.
_ROBUST_RULES = ((0.5, 0.5, 2.0), (0.8, 0.95, 2.0))
_RULES = (*_ROBUST_RULES, (1.0, 1.0, 3.0))
_BFLOAT16 = 2.0**-9  # the error of one rounding
# float32 has 16 more bits. Half of them are left for long sums and for libraries' functions.
_FLOAT32_SHARE = 2.0**-8
# A rope's angle is rounded too, and its error grows with the position.
_SHORT_TEXT = 1024
# In float32, a router whose last pick leads by this share of its score picks the same everywhere.
_CLEAR_ROUTING = 5e-5
_REROUTED_SHARE = 0.02
# Rounding a run of 32 normal values to 8 bits moves them this many times as far as bfloat16 does.
_COARSE = 3.0


class Rounding(NamedTuple):
    """What bfloat16 does to a model, over the probes of all texts.

    `gap` is the most by which it moved the lead of a reply's best token over the next best.
    `routing` is the narrowest lead in any choice of experts that an entry depends on, or infinity.
    """

    errors: Float[np.ndarray, "probes stages"]
    gap: Float[np.ndarray, ""]
    routing: Float[np.ndarray, "probes stages"]

    @staticmethod
    def measured(
        rounded: Sequence[Trace], exact: Sequence[Trace], routing: Sequence[np.ndarray]
    ) -> "Rounding":
        pairs = list(zip(rounded, exact, strict=True))
        moves = [
            abs(ours.margin(index, token) - theirs.margin(index, token))
            for ours, theirs in pairs
            for index, token in enumerate(theirs.candidates[:, 1])
        ]
        found = np.concatenate([errors(*pair) for pair in pairs])
        least = 2 * _BFLOAT16 * _largest_logit(exact)
        return Rounding(found, np.array(max(*moves, least)), np.concatenate(routing))

    @staticmethod
    def usual(traces: Sequence[Trace], *, has_experts: bool, coarse: bool = False) -> "Rounding":
        """Without transformers: what is usual for a model of this depth with such logits.

        It is `coarse` if one side rounds the inputs of its products to 8 bits.
        """
        step = _BFLOAT16 * (_COARSE if coarse else 1)
        count, depth = sum(len(trace.streams) for trace in traces), traces[0].streams.shape[1]
        logit = 8 * step * _largest_logit(traces)
        row = [*(4 * step * np.sqrt(np.arange(depth))), logit, logit / 4]
        routing = np.full((count, len(row)), 0.0 if has_experts else np.inf)
        return Rounding(np.tile(row, (count, 1)), np.array(logit), routing)


class Tolerance:
    """The limits between two sides. They are `exact` if neither rounds to bfloat16 on its own.

    Rounding can tip a router's choice of experts, which changes a token's results by far more than
    the rounding itself. Where that may have happened, a few outliers are no fault.

    Attributes:
        margin: Two tokens whose logits are this close are tied.
        logprob: The most by which a token's log-probability may differ.
    """

    def __init__(self, rounding: Rounding, longest: int, *, exact: bool) -> None:
        growth = max(1.0, longest / _SHORT_TEXT)
        self._scale = min(1.0, _FLOAT32_SHARE * growth) if exact else 1.0
        self._errors = np.maximum(rounding.errors, _BFLOAT16)
        self._is_clear = rounding.routing >= (_CLEAR_ROUTING * growth if exact else np.inf)
        self._has_experts = bool(np.isfinite(rounding.routing).any())
        self.margin = 2 * self._scale * float(rounding.gap)
        self.logprob = 2 * float(rounding.gap) if self._has_experts else self.margin

    def rerouted(self, tokens: int) -> int:
        """How many of so many tokens may be past the limits because they went to other experts."""
        return max(1, int(_REROUTED_SHARE * tokens)) if self._has_experts else 0

    def judge(self, found: Sequence[Trace], expected: Sequence[Trace]) -> list[Stage]:
        table = np.concatenate([errors(*pair) for pair in zip(found, expected, strict=True)])
        names = stage_names(found[0].streams.shape[1] - 1)
        columns = zip(names, table.T, self._errors.T, self._is_clear.T, strict=True)
        return [
            Stage(name, _quantile(ours, 0.5), _quantile(ours, 1), self._share(ours, *limits))
            for name, ours, *limits in columns
        ]

    def _share(
        self,
        ours: Float[np.ndarray, " probes"],
        measured: Float[np.ndarray, " probes"],
        is_clear: Bool[np.ndarray, " probes"],
    ) -> float:
        """Of the tightest limit."""
        cases = [(ours, 1.0, _ROBUST_RULES), (ours[is_clear], self._scale, _RULES)]
        return max(
            _quantile(values, own) / (scale * factor * _quantile(measured, theirs))
            for values, scale, rules in cases
            for own, theirs, factor in rules
            if len(values)
        )


def _quantile(values: np.ndarray, share: float) -> float:
    return float(np.quantile(values, share, method="lower"))


def _largest_logit(traces: Sequence[Trace]) -> float:
    """At a typical position."""
    largest = np.concatenate([np.abs(trace.logits).max(axis=-1) for trace in traces])
    return max(1.0, float(np.median(np.nan_to_num(largest, posinf=0.0))))
