"""The choices of `nodes="auto"`, on a simulated drafter and with set costs."""

import jax.numpy as jnp
import numpy as np
import pytest

from specjax.core.budget import Budget, RoundStats
from specjax.core.tree import Tree
from specjax.serving.auto.costs import CostGrid, tree_sizes
from specjax.serving.auto.policy import Policy
from tests.support.costs import made_up

NODES = 15
MACHINES = {
    "cpu": ("avx512bf16", {"drafting": 0.12, "node": 0.07, "row": 0.07}),
    "gpu": ("pallas", {"drafting": 0.15, "node": 0.003, "row": 0.003}),
}
everywhere = pytest.mark.parametrize("machine", MACHINES)


def slow_cut(budget, scores):
    """The drafts that `Budget.cut` keeps of one row."""
    chances = np.exp(budget.power * scores)
    return np.argmax([chances[:count].sum() - price for count, price in enumerate(*budget[0])])


class World:
    """A drafter of chains. It claims that each node is right with the chance `claim`."""

    def __init__(self, machine, batch, claim=0.7, **prices):
        kernels, usual = MACHINES[machine]
        grid = CostGrid.of(tree_sizes(NODES, batch, kernels), batch, skips_padding=machine == "cpu")
        self.batch, self.curves = batch, made_up(grid, **usual | prices).curves(batch)
        self.times = {room: curve / 1.05 for room, curve in self.curves.items()}
        self.scores = np.log(claim) * np.arange(1, grid.widest + 1)
        self.random, self.policy, self.rooms = (
            np.random.default_rng(0),
            Policy(batch, grid.widest),
            [],
        )

    def speedup(self, right, rounds):
        """A node is right with the chance `right`."""
        tokens = time = 0
        while rounds:
            budget, stretch = self.policy.choose(self.curves)
            shape = self.batch, min(stretch, rounds)
            drafts = slow_cut(budget, self.scores)
            runs = self.random.geometric(1 - right, shape) - 1
            scores = np.broadcast_to(self.scores, (*shape, len(self.scores)))
            records = scores, np.full(shape, drafts), np.minimum(runs, max(drafts, 1))
            self.policy.learn(RoundStats(shape[1], *records), self.curves.get(budget.room))
            tokens += (1 + np.minimum(runs, drafts)).sum() / self.batch
            time += shape[1] * (self.times[budget.room][drafts] if budget.room else 1)
            rounds, self.rooms = rounds - shape[1], self.rooms + [budget.room] * shape[1]
        return tokens / time

    def best_fixed(self, right):
        rates = [np.cumsum(right ** np.arange(len(t))) / t for t in self.times.values()]
        return max(1, *map(np.max, rates))


def test_a_cut_equals_its_slow_twin():
    random = np.random.default_rng(0)
    for _ in range(10):
        scores = np.float32(-np.cumsum(random.exponential(0.4, (4, 9)), axis=1))
        prices = np.float32(np.cumsum(random.exponential(0.2, (1, 7)), axis=1))
        budget = Budget(prices, np.float32(random.uniform(0.5, 2)))
        tree = budget.cut(Tree.chain(jnp.zeros((4, 10), jnp.int32)), jnp.asarray(scores))
        assert tree.tokens.shape == (4, 7)
        assert tree.size.tolist() == [1 + slow_cut(budget, row) for row in scores]


@everywhere
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("claim", [0.05, 0.95])
def test_a_useless_drafter_costs_under_two_percent(machine, batch, claim):
    assert World(machine, batch, claim).speedup(0.0, 800) > 0.98


@everywhere
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("right", [0.3, 0.7, 0.9])
def test_it_comes_within_five_percent_of_the_best_budget(machine, batch, right):
    world = World(machine, batch, claim=0.8)
    assert world.speedup(right, 3000) > 0.95 * world.best_fixed(right)


@everywhere
def test_it_stops_and_starts_again_as_the_text_changes(machine):
    world = World(machine, 1)
    assert world.speedup(0.8, 200) > 1.5
    world.speedup(0.0, 1500)
    assert np.mean(np.array(world.rooms[-400:]) == 0) > 0.9
    world.speedup(0.8, 400)
    assert world.speedup(0.8, 100) > 1.5


def test_one_hard_answer_does_not_stop_a_good_drafter():
    world = World("cpu", 1)
    world.speedup(0.7, 60)
    world.speedup(0.05, 128)
    assert 0 not in world.rooms


def test_where_padding_costs_a_poor_drafter_gets_the_narrow_tree():
    found = []
    for right in (0.35, 0.95):
        world = World("gpu", 8, claim=right)
        world.speedup(right, 100)
        found.append(world.rooms[-1])
    assert found == [3, 15]


def test_a_costly_drafter_that_is_accurate_is_used_from_the_first_request():
    world = World("gpu", 1, claim=0.9, drafting=2.5)
    assert world.speedup(0.9, 128) > 0.85 * world.best_fixed(0.9) > 1.5


def test_a_sibling_that_is_sure_and_wrong_rests_for_its_passes_too():
    """Its rounds were timed without them, and would seem to cost next to nothing."""

    def share_of_drafting(*passes):
        world = World("gpu", 1, claim=0.95, drafting=0.0)
        world.policy = Policy(1, NODES, *passes)
        world.speedup(0.3, 2000)
        return np.mean(np.array(world.rooms) > 0)

    assert share_of_drafting() > 0.9 and share_of_drafting(0.4, 0.1) < 0.05
