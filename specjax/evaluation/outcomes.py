"""The stored measurements of a speculative and a plain reply, from which all figures come."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.serving.reply import Reply

_SHORTEST_LOOP = 32


class Pace(NamedTuple):
    """`rounds[k]` is the number of rounds that emitted `k` tokens. The rest are seconds."""

    rounds: list[int]
    prefill: float
    decode: float
    compile: float

    @staticmethod
    def of(reply: Reply) -> "Pace":
        rounds = np.bincount(np.array(reply.rounds, int)).tolist()
        return Pace(rounds, reply.prefill_seconds, reply.decode_seconds, reply.compile_seconds)

    @property
    def emitted(self) -> int:
        """All tokens but the first, which prefill emits."""
        return sum(size * count for size, count in enumerate(self.rounds))


class Outcome(NamedTuple):
    drafted: Pace
    plain: Pace
    same: bool
    loops: bool
    is_cut: bool
    chimeras: tuple[int, int] = (0, 0)
    """Chimeras and draft nodes, if they were counted."""
    text: str = ""
    """The plain reply's text, if a later turn needs it."""

    @staticmethod
    def of(drafted: Reply, plain: Reply) -> "Outcome":
        same, is_cut = drafted.tokens == plain.tokens, drafted.finish_reason == "length"
        return Outcome(Pace.of(drafted), Pace.of(plain), same, ends_in_loop(drafted.tokens), is_cut)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"drafted": self.drafted._asdict(), "plain": self.plain._asdict()}

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Outcome":
        paces = {side: Pace(**values[side]) for side in ("drafted", "plain")}
        return Outcome(**{**values, **paces, "chimeras": tuple(values["chimeras"])})


def ends_in_loop(tokens: Sequence[int]) -> bool:
    """Whether, for some period, the last 32 tokens and the whole last period are repetitions."""
    text = np.array(tokens)
    for period in range(1, len(text) // 2 + 1):
        tail = max(period, _SHORTEST_LOOP)
        if np.array_equal(text[-tail:], text[-tail - period : -period]):
            return True
    return False
