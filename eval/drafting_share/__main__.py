"""The share of a round that goes into drafting and tree search.

Decoding is timed in turns with the drafter, and with a stand-in that replays the drafter's trees at
no cost. The target does the same work in both, and the drafter's weights are as cold as in use.
"""

import itertools
import statistics
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from eval.common.timing import time_rounds

import specjax
from specjax import core
from specjax.cli.flags import DEFAULT_TARGET
from specjax.core import loop
from specjax.data import read_prompts
from specjax.machine import device_name
from specjax.serving import programs

CAPACITY = programs.FIRST_BUCKET


class Replay(NamedTuple):
    """`trees` has a tree for each length of the cache."""

    trees: core.Tree
    taps: tuple[int, ...] = ()

    def init_state(self, batch: int, capacity: int) -> None:
        return None

    def observe(self, state: None, target: core.Target, accepted: core.Accepted) -> None:
        return None

    def propose(self, state: None, target: Any, cache: core.Cache, anchor: Any) -> core.Tree:
        return core.Tree(*(part[cache.length] for part in self.trees))


@jax.jit
def next_tree(models: programs.FlatModules, sampler: core.Sampler, state: core.State) -> core.Tree:
    target, drafter = models.modules()
    return loop.draft_tree(target, drafter, sampler, state)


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
    request = core.Sampler.create(), core.Stop.create(engine.vocab_size, CAPACITY)
    real, ratios, seconds = programs.FlatModules.of((engine.target, engine.drafter)), [], []
    for row in itertools.islice(read_prompts(prompts), limit):
        ids = engine.encode(row.prompt)
        prompt = programs.padded([ids], 1, CAPACITY)
        start = programs.prefill_program(real, *request, *prompt)
        state = jax.tree.map(jnp.copy, start)
        trees = [
            np.zeros((CAPACITY, *x.shape[1:]), np.int32) for x in next_tree(real, request[0], state)
        ]
        for _ in range(rounds):
            for table, part in zip(trees, next_tree(real, request[0], state), strict=True):
                table[int(state.cache.length[0])] = part[0]
            state = programs.decode_program(real, *request, state, np.int32(1))
        replay = programs.FlatModules.of((engine.target, Replay(core.Tree(*jax.device_put(trees)))))

        def timed(
            models: programs.FlatModules, start: core.State, end: core.State = state
        ) -> float:
            spent, state = time_rounds(programs.decode_program, (models, *request, start), rounds)
            if not np.array_equal(state.rounds, end.rounds):
                raise SystemExit("The replay took other rounds than the drafter.")
            return spent

        arms = (real, start), (replay, start._replace(draft=None))
        for repeat in range(repeats + 1):
            times = {arm: timed(*arms[arm]) for arm in (repeat % 2, 1 - repeat % 2)}
            if repeat:  # The first has to compile.
                ratios.append(times[1] / times[0])
                seconds.append(times[0] / rounds)
    low, middle, high = (1 - ratio for ratio in reversed(statistics.quantiles(ratios)))
    print(f"{device_name()}, {engine}: {1e3 * statistics.median(seconds):.1f} ms a round")
    print(f"Drafting and search: {middle:.1%} (quartiles {low:.1%} and {high:.1%})")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
