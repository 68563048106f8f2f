"""The share of a round that goes into drafting and tree search.

Decoding is timed in turns with the drafter, and with a stand-in that replays the drafter's trees at
no cost. The target does the same work in both, and the drafter's weights are as cold as in use.
"""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np

import specjax
from eval.common.decoding import DecodeCall, mixed_prompts, prefilled
from eval.common.report import run
from eval.common.timing import take_turns, timed_on_copy
from specjax import core
from specjax.cli.flags import DEFAULT_TARGET
from specjax.core import loop
from specjax.machine import device_name
from specjax.serving.programs import FIRST_BUCKET, decode_program
from specjax.serving.state import FlatModules


class Replay(NamedTuple):
    """A drafter that proposes recorded trees, of which there is one for each cache length."""

    trees: core.Tree
    taps: tuple[int, ...] = ()

    def init_state(self, batch: int, capacity: int) -> None:
        return None

    def observe(self, state: None, target: core.Target, accepted: core.Accepted) -> None:
        return None

    def propose(self, state: None, target: Any, cache: core.Cache, anchor: Any) -> core.Tree:
        return core.Tree(*(part[cache.length] for part in self.trees))


@jax.jit
def next_tree(models: FlatModules, sampler: core.Sampler, state: core.State) -> core.Tree:
    target, drafter = models.modules()
    return loop.draft_tree(target, drafter, sampler, state)[0]


def replayed(target: core.Target, call: DecodeCall) -> DecodeCall:
    """The same call, with a drafter that replays the trees of the call's own."""
    models, sampler, _, state = call[:4]
    first, one = next_tree(models, sampler, state), np.int32(1)
    tables = [np.zeros((FIRST_BUCKET, *part.shape[1:]), np.int32) for part in first]
    for _ in range(call.max_rounds):
        for table, part in zip(tables, next_tree(models, sampler, state), strict=True):
            table[int(state.cache.length[0])] = part[0]
        state = timed_on_copy(decode_program, *call._replace(state=state, max_rounds=one))[1]
    models = FlatModules.of((target, Replay(core.Tree(*jax.device_put(tables)))))
    return call._replace(models=models, state=call.state._replace(draft=None))


def main(
    prompts: str,
    target: str = DEFAULT_TARGET,
    drafter: str = "auto",
    nodes: int | Literal["auto"] = 15,
    limit: int = 3,
    rounds: int = 12,
    repeats: int = 7,
) -> None:
    engine = specjax.load(target, drafter, nodes=nodes)

    def measure(call: DecodeCall) -> tuple[float, list[int]]:
        seconds, state = timed_on_copy(decode_program, *call)
        return seconds / rounds, state.rounds.tolist()

    seconds, shares = [], []
    for ids in mixed_prompts(engine, [prompts], limit, rounds):
        call = prefilled(engine, ids, FIRST_BUCKET, rounds)
        runs = take_turns(measure, (call, replayed(engine.target, call)), 1 + repeats)
        for drafted, replay in list(zip(*runs, strict=True))[1:]:  # The first call compiles.
            if drafted[1] != replay[1]:
                raise SystemExit("The replay took other rounds than the drafter.")
            seconds.append(drafted[0])
            shares.append(1 - replay[0] / drafted[0])
    low, middle, high = np.percentile(shares, (25, 50, 75))
    print(f"{device_name()}, {engine}: {1e3 * np.median(seconds):.1f} ms a round")
    print(f"Drafting and search: {middle:.1%} (quartiles {low:.1%} and {high:.1%})")


if __name__ == "__main__":
    run(main, __doc__)
