"""The choices of `nodes="auto"`, on a simulated drafter and with set costs."""

import functools

import numpy as np
import pytest

from specjax.serving.auto.costs import Grid
from specjax.serving.auto.policy import Account, Policy, Situation
from specjax.serving.budgets import Seen, tree_sizes
from tests.support.costs import made_up

NODES = 15
MACHINES = {
    "cpu": ("avx512bf16", {"drafting": 0.12, "node": 0.07, "row": 0.07}),
    "gpu": ("pallas", {"drafting": 0.15, "node": 0.003, "row": 0.003}),
}


class World:
    """A drafter of chains. It claims that each node is right with the chance `claim`."""

    def __init__(self, machine, batch, claim=0.7):
        kernels, self.prices = MACHINES[machine]
        self.batch, self.sizes = batch, tree_sizes(NODES, batch, kernels)
        self.skips = machine == "cpu"
        self.costs = made_up(Grid.of(self.sizes, batch, skips_padding=self.skips), **self.prices)
        self.chances = claim ** np.arange(1, self.sizes[0] + 1)
        self.random, self.account = np.random.default_rng(0), Account(batch)
        self.policy, self.budgets = Policy(batch, self.sizes), []

    def play(self, budget, rounds, right):
        """What was seen, and its time in plain rounds. A node is right with the chance `right`."""
        shape, room = (self.batch, rounds), (self.batch, self.sizes[0])
        likely = self.chances[: budget.nodes] > np.full(room, budget.floors)[:, : budget.nodes]
        verified = np.broadcast_to(likely.sum(axis=1, keepdims=True), shape)
        verified = np.maximum(verified, budget.least * (budget.nodes > 0))
        runs = self.random.geometric(1 - np.broadcast_to(right, self.batch)[:, None], shape)
        chances = np.broadcast_to(self.chances, (*shape, len(self.chances)))
        time = self.costs.of(self.batch, budget.nodes, verified.mean()) / self.costs.of(
            self.batch, 0
        )
        return Seen(rounds, chances, verified, np.minimum(runs, verified + 1)), rounds * time

    def speedup(self, right, rounds, request=None, left=None):
        """Of the policy. A new request comes every `request` rounds."""
        now = Situation(np.arange(self.batch), left, self.costs, self.account)
        done, tokens, time, request = 0, 0, 0, request or rounds
        while done < rounds:
            if done % request == 0 and request < rounds:
                self.policy.admit(0)
            budget, stretch = self.policy.choose(now)
            seen, spent = self.play(budget, min(stretch, request - done % request), right)
            self.policy.learn(seen)
            self.budgets += [budget] * seen.rounds
            done, time = done + seen.rounds, time + spent
            tokens += seen.emitted.sum() / self.batch
        return tokens / time

    def best_fixed(self, right):
        def expected(nodes):
            cost = self.costs.of(self.batch, self.sizes[0] if self.skips else nodes, nodes)
            return np.sum(right ** np.arange(nodes + 1)) * self.costs.of(self.batch, 0) / cost

        return max(1, *map(expected, range(1, self.sizes[0] + 1) if self.skips else self.sizes))


everywhere = functools.partial(pytest.mark.parametrize, "machine", MACHINES)


@everywhere()
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("claim", [0.05, 0.95])
@pytest.mark.parametrize("request_rounds", [None, 25])
def test_a_useless_drafter_costs_under_two_percent(machine, batch, claim, request_rounds):
    assert World(machine, batch, claim).speedup(0.0, 800, request_rounds) > 0.98


@everywhere()
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("right", [0.3, 0.7, 0.9])
def test_it_comes_within_five_percent_of_the_best_budget(machine, batch, right):
    world = World(machine, batch, claim=0.8)
    assert world.speedup(right, 800) > 0.95 * world.best_fixed(right)


@everywhere()
def test_it_stops_and_starts_again_as_the_text_changes(machine):
    world = World(machine, 1)
    assert world.speedup(0.8, 200) > 1.5
    world.speedup(0.0, 600)
    assert np.mean([budget.nodes == 0 for budget in world.budgets[-400:]]) > 0.9
    world.speedup(0.8, 200)
    assert world.speedup(0.8, 100) > 1.5


def test_a_new_request_is_tried_at_once():
    world = World("cpu", 1)
    world.speedup(0.0, 1000)
    world.account.balance = -0.9
    assert world.speedup(0.0, 9) == 1
    world.policy.admit(0)
    assert world.speedup(0.95, 20) > 1.5


def test_each_row_gets_the_tree_that_its_own_text_repays():
    world = World("cpu", 2)
    world.speedup(np.array([0.9, 0.05]), 100)
    good, bad = world.budgets[-1].floors[:, 0]
    assert bad > 2 * good


def test_the_row_that_would_end_last_gets_the_larger_tree():
    world = World("cpu", 2)
    world.speedup(0.7, 1, left=np.array([20, 60]))
    ahead, behind = world.budgets[0].floors[:, 0]
    assert ahead > 3 * behind


def test_where_padding_costs_a_poor_drafter_gets_the_narrow_tree():
    found = []
    for right in (0.35, 0.95):
        world = World("gpu", 8, claim=right)
        world.speedup(right, 100)
        found.append(world.budgets[-1].nodes)
    assert found == [3, 15]


def test_a_batch_that_is_bound_by_arithmetic_does_not_even_try_at_first():
    world = World("cpu", 32)
    world.costs = made_up(world.costs.grid, drafting=1.2, node=0.07, row=0.07)
    world.policy.admit(0)
    assert world.speedup(0.7, 64) == 1


def test_a_single_row_takes_the_nodes_that_are_cheap_and_asks_more_of_the_rest():
    world = World("cpu", 1, claim=0.5)
    world.costs = world.costs._replace(seconds=np.array([[1, 1.1, 1.11, 1.12, 3]]))
    world.speedup(0.5, 40)
    (floors,) = world.budgets[-1].floors
    assert floors[3] < 0.05 and floors[5] > 0.25


def test_calls_that_cost_more_than_drafting_gains_make_it_rest():
    resting = []
    for call in (0, 20):
        world = World("cpu", 1)
        world.costs = world.costs._replace(call=call)
        world.speedup(0.7, 200)
        resting.append(np.mean([budget.nodes == 0 for budget in world.budgets]))
    assert resting[0] == 0 and resting[1] > 0.8


def test_a_costly_drafter_that_is_accurate_is_used_from_the_first_request():
    world = World("gpu", 1, claim=0.9)
    world.costs = made_up(world.costs.grid, drafting=2.5, node=0.003)
    assert world.speedup(0.9, 128) > 0.85 * world.best_fixed(0.9) > 1.5
