"""Random inputs for the delta rule, and its definition, token by token, in float64 NumPy."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import (
    DeltaRule,
    DeltaState,
    DeltaWeights,
    Visibility,
    delta_commit,
    delta_verify,
)
from pallas_kernels.delta.gpu import commit as commit_kernel
from pallas_kernels.delta.gpu import verify as verify_kernel
from tests.kernels.gpu_cases import watch_memory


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
    state = DeltaState(*(normal(*x.shape) for x in rule.empty_state(len(parents))))
    projected = np.array(normal(*parents.shape, sum(rule.parts)))
    return Case(rule, projected, weights, state, parents, np.asarray(size, np.int32))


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
        states = {-1: tuple(np.asarray(x, np.float64)[row] for x in case.state)}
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
    for row in np.flatnonzero(np.asarray(ends) < 0):
        np.testing.assert_array_equal(state.recurrent[row], case.state.recurrent[row])
    outputs = np.where(case.live()[..., None], np.asarray(outputs), 0)
    return tuple(
        np.abs(np.asarray(got) - want).max() / max(np.abs(want).max(), 1e-9)
        for got, want in ((outputs, wanted), (state.recurrent, recurrent))
    )


def assert_gpu_kernels_stay_in_bounds(rule, nodes, dtype):
    """And give the right results. The interpreter would hide a stray index by clamping it."""
    rng, sizes = np.random.default_rng(0), [nodes, nodes // 2 + 1]
    case = random_case(rule, [random_parents(rng, nodes, 3) for _ in sizes], sizes)
    verify = functools.partial(delta_verify, rule=rule, dtype=dtype, implementation="interpret")
    commit = functools.partial(delta_commit, implementation="interpret")

    def forget_traces():
        verify_kernel.verify.clear_cache()
        commit_kernel.commit.clear_cache()

    forget_traces()
    try:
        with watch_memory() as accesses:
            outputs, state = errors(case, [nodes - 1, 0], verify, commit)
    finally:
        forget_traces()
    assert outputs < (5e-6 if dtype == "float32" else 2**-8) and state < 5e-6
    assert accesses.loads and accesses.out_of_bounds() == []
    assert (accesses.times_stored(case.state.recurrent.shape) == 1).all()
