"""Random inputs for the delta rule, and its definition, token by token, in float64 NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import DeltaRule, DeltaState, DeltaWeights, Visibility
from pallas_kernels.delta.records import Deferred


class Case(NamedTuple):
    rule: DeltaRule
    projected: np.ndarray
    weights: DeltaWeights
    state: DeltaState
    parents: np.ndarray
    size: np.ndarray

    def operands(self):
        """The first arguments of `delta_verify`. Padding holds NaN, which must not spread."""
        batch, nodes = self.parents.shape
        mask = np.tile(np.eye(nodes, dtype=bool), (batch, 1, 1))
        for row, node in np.ndindex(batch, nodes):
            if 0 < node < self.size[row]:
                mask[row, node] |= mask[row, self.parents[row, node]]
        tree = (mask, mask.sum(-1, dtype=np.int32) - 1, self.size, np.zeros(batch, np.int32))
        projected = np.where(self.live()[..., None], self.projected, np.nan)
        return jnp.asarray(projected), self.weights, self.state, Visibility(*map(jnp.asarray, tree))

    def live(self):
        return np.arange(self.parents.shape[1]) < self.size[:, None]

    def part(self, index):
        """A view of the queries, keys, values, gates, decays or betas."""
        return np.split(self.projected, np.cumsum(self.rule.parts), axis=-1)[index]

    def deferring(self):
        """With a node that has yet to enter the state."""
        rng, room = np.random.default_rng(1), self.rule.empty_state(len(self.size), "pallas")
        keys, updates, decay = (rng.normal(0, 0.3, x.shape).astype("f4") for x in room.deferred)
        deferred = Deferred(*map(jnp.asarray, (keys, updates, -np.abs(decay))))
        return self._replace(state=self.state._replace(deferred=deferred))

    def path_to(self, ends):
        """The paths to a node of each row, or -1 for none, followed by indices out of range."""
        path = np.full(self.parents.shape, 10**6, np.int32)
        count = np.zeros(len(ends), np.int32)
        for row, node in enumerate(ends):
            nodes = []
            while node >= 0:
                nodes.insert(0, node)
                node = self.parents[row, node]
            path[row, : len(nodes)], count[row] = nodes, len(nodes)
        return jnp.asarray(path), jnp.asarray(count)


def random_parents(rng, nodes, reach):
    """A tree in which a parent is at most `reach` nodes before its child. 1 gives a chain."""
    return np.array([-1, *(rng.integers(max(0, i - reach), i) for i in range(1, nodes))], np.int32)


def random_case(rule, parents, size, seed=0):
    rng = np.random.default_rng(seed)
    parents = np.asarray(parents, np.int32)

    def normal(*shape, mean=0.0, scale=1.0):
        return jnp.asarray(rng.normal(mean, scale, shape).astype(np.float32))

    weights = DeltaWeights(
        normal(rule.taps, rule.channels, scale=0.5),
        jnp.asarray(rng.uniform(0.5, 2, rule.heads).astype(np.float32)),
        normal(rule.heads, rule.decays, mean=-3),
        normal(rule.value_size, mean=1, scale=0.2),
    )
    state = jax.tree.map(lambda x: normal(*x.shape), rule.empty_state(len(parents)))
    projected = np.array(normal(*parents.shape, sum(rule.parts)))
    return Case(rule, projected, weights, state, parents, np.asarray(size, np.int32))


def random_trees(rule, nodes, reach, sizes=None, seed=0):
    rng = np.random.default_rng(seed)
    parents = [random_parents(rng, nodes, x) for x in reach]
    return random_case(rule, parents, sizes or [nodes] * len(reach), seed)


def with_parallel_keys(case):
    """With beta near 1 and little decay, a solve by repeated squaring loses every digit here."""
    keys = case.part(1)
    keys[:] = keys[:, :1] + 0.01 * keys
    case.part(4)[:], case.part(5)[:] = -6, 8
    return case


def settled(state):
    """The recurrent state, with its deferred node, and the convolution's inputs."""
    recurrent, recent, deferred = jax.tree.map(lambda x: np.asarray(x, np.float64), state)
    if deferred is not None:
        recurrent = np.exp(deferred.log_decay)[..., None] * recurrent
        recurrent += np.einsum("bhk,bhv->bhkv", deferred.keys, deferred.updates)
    return recurrent, recent


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def feed(rule, weights, state, token):
    """One sequence's state after a projected token, and the token's output."""
    convolution, rate, bias, norm = (np.asarray(x, np.float64) for x in weights)
    recurrent, recent = state
    window = np.concatenate([recent, token[None, : rule.channels]])
    mixed = (window * convolution).sum(0)
    token = np.concatenate([mixed * sigmoid(mixed), token[rule.channels :]])
    q, k, v, gate, decay, beta = np.split(token, np.cumsum(rule.parts)[:-1])
    q, k = (x.reshape(rule.key_heads, -1).repeat(rule.group, 0) for x in (q, k))
    q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q, k))
    v, gate, decay, beta = (x.reshape(rule.heads, -1) for x in (v, gate, decay, beta))
    if rule.decay_floor is None:
        log_decay = -rate[:, None] * np.logaddexp(0, decay + bias)
    else:
        log_decay = rule.decay_floor * sigmoid(rate[:, None] * (decay + bias))

    recurrent = np.exp(log_decay)[:, :, None] * recurrent
    update = sigmoid(beta) * (v - np.einsum("hkv,hk->hv", recurrent, k))
    recurrent = recurrent + k[:, :, None] * update[:, None]
    output = np.einsum("hkv,hk->hv", recurrent, q) / np.sqrt(rule.key_size)

    output = output / np.sqrt((output * output).mean(1, keepdims=True) + rule.eps) * norm
    output *= sigmoid(gate) * (gate if rule.gate == "silu" else 1)
    return (recurrent, window[1:]), output.ravel()


def expected(case, ends):
    """Every node's output, and each row's state after the node in `ends`."""
    outputs = np.zeros((*case.parents.shape, case.rule.parts[2]))
    committed = []
    for row, end in enumerate(ends):
        states = {-1: tuple(x[row] for x in settled(case.state))}
        for node in range(case.size[row]):
            token = case.projected[row, node].astype(np.float64)
            before = states[case.parents[row, node]]
            states[node], outputs[row, node] = feed(case.rule, case.weights, before, token)
        committed.append(states[end])
    return outputs, [np.stack(x) for x in zip(*committed, strict=True)]


def errors(case, ends, verify, commit):
    """The largest errors of the outputs and of the committed state, each relative to its peak."""
    outputs, pending = verify(*case.operands())
    state = commit(case.state, pending, *case.path_to(ends))
    wanted, (recurrent, recent) = expected(case, ends)
    assert np.isfinite(outputs).all()
    np.testing.assert_array_equal(state.recent, recent)
    idle = np.asarray(ends) < 0
    if case.state.deferred is None:
        np.testing.assert_array_equal(state.recurrent[idle], case.state.recurrent[idle])
    outputs = np.where(case.live()[..., None], np.asarray(outputs), 0)
    return tuple(
        np.abs(np.asarray(got) - want).max() / max(np.abs(want).max(), 1e-9)
        for got, want in ((outputs, wanted), (settled(state)[0], recurrent))
    )


def assert_rounds_alternate(rule, verify, commit):
    """Trees and single nodes on one state that defers. The second row refuses some of them."""
    state = random_trees(rule, 1, [1, 1]).deferring().state
    rounds = [(1, [0, 0]), (1, [0, -1]), (5, [4, -1]), (1, [0, 0]), (5, [-1, 2]), (1, [-1, 0])]
    weights, wanted = random_trees(rule, 1, [1]).weights, state
    for seed, (nodes, ends) in enumerate(rounds):
        case = random_trees(rule, nodes, [2, 2], seed=seed)._replace(weights=weights, state=state)
        outputs, pending = verify(*case.operands())
        state = commit(state, pending, *case.path_to(ends))
        right, after = expected(case._replace(state=wanted), ends)
        wanted = DeltaState(*after)
        assert np.abs(outputs - right).max() < 5e-6 * np.abs(right).max()
    np.testing.assert_allclose(settled(state)[0], wanted.recurrent, atol=1e-5)
    np.testing.assert_array_equal(state.recent, wanted.recent)


def assert_a_refused_node_leaves_no_trace(rule, verify, commit):
    """Nor does one that is never committed, and the state that it saw stays valid."""
    case, other = random_trees(rule, 1, [1, 1]).deferring(), random_trees(rule, 1, [1, 1], seed=1)
    first = verify(*case.operands())[0]
    _, pending = verify(*case._replace(projected=other.projected).operands())
    after = commit(case.state, pending, *case.path_to([-1, 0]))
    np.testing.assert_array_equal(verify(*case.operands())[0], first)
    later = verify(*case._replace(state=after).operands())[0]
    np.testing.assert_array_equal(later[0], first[0])
    assert not np.allclose(later[1], first[1], atol=1e-2)
