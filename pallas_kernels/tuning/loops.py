"""Whether a whole loop becomes one CUDA graph, so that the host need not wait for each turn."""

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_kernels.tuning.contest import (
    Clock,
    is_out_of_memory,
    require_memory,
    summary,
    timed,
    working_bytes,
)
from pallas_kernels.tuning.tuner import current_tuner
from pallas_kernels.tuning.verdicts import XLA, Verdict

ONE_GRAPH = "one CUDA graph"
# XLA refuses "+WHILE" here, and captures nothing unless a graph may be as small as one launch.
GRAPH_OPTIONS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
}
_NAME = "decoding loop"


def compile_loop(
    lowered: Any,
    kind: str,
    facts: str,
    arguments: Callable[[], tuple[Any, ...]],
    outcome: Callable[[Any], Any],
) -> Any:
    """Compile a program for one card, as one graph if that is right and faster for its kind.

    `facts` tell apart kinds of one name. `arguments` makes new ones for a trial of a few turns, and
    `outcome` picks those of its results that must not change at all.
    """
    if not ((tuner := current_tuner()) and tuner.device):
        return lowered.compile()
    loop = _Loop(lowered, arguments, outcome, tuner.device)
    choice = tuner.decide(Verdict(_NAME, kind), facts, [ONE_GRAPH], loop).choice
    if choice == ONE_GRAPH and choice not in loop.programs:
        try:  # The verdict came from other shapes, and a graph is only built when it first runs.
            loop.run(loop.compile(choice))
        except Exception as error:
            choice = XLA
            if not is_out_of_memory(error):
                tuner.set_aside(_NAME, f"fails as {ONE_GRAPH} ({summary(error)})")
    return loop.programs.get(choice) or lowered.compile()


class _Loop:
    def __init__(
        self,
        lowered: Any,
        arguments: Callable[[], tuple[Any, ...]],
        outcome: Callable[[Any], Any],
        device: Any,
    ) -> None:
        self._lowered, self._arguments, self._outcome = lowered, arguments, outcome
        self._device, self._compiling = device, threading.Lock()
        self.programs: dict[str, Any] = {}

    def prepare(self) -> None:
        """Every call donates its arguments, and so makes its own."""

    def compile(self, name: str) -> Any:
        with self._compiling:  # The second then reuses XLA's choice of products, and its rounding.
            self.programs[name] = self._lowered.compile(
                GRAPH_OPTIONS if name == ONE_GRAPH else None
            )
        return self.programs[name]

    def run(self, program: Any) -> Any:
        require_memory(self._device, working_bytes(program))
        return jax.device_get(jax.tree.leaves(self._outcome(program(*self._arguments()))))

    def compare(self, actual: Any, wanted: Any) -> tuple[float, float]:
        pairs = zip(actual, wanted, strict=True)
        return float(sum(np.sum(ours != theirs) for ours, theirs in pairs)), 0.0

    def seconds(self, program: Any, clock: Clock) -> float:
        return timed(clock, program, *jax.block_until_ready(self._arguments()))
