import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from specjax.core.tree import Tree, accept, write

NODES = 13
parents = st.tuples(*(st.integers(max(i - 3, 0), i) | st.integers(0, i) for i in range(NODES - 1)))
tokens = st.lists(st.integers(0, 1), min_size=NODES, max_size=NODES)  # Siblings are often equal.
rows = st.lists(st.tuples(parents, tokens, tokens, st.integers(0, NODES)), min_size=2, max_size=2)


@jax.jit
def derived(tree, choices):
    return tree.ancestors(), tree.depths(), accept(tree, choices)


@given(rows, st.integers(-2, 20))
def test_ancestors_depths_and_the_walk_follow_the_parents(rows, junk):
    links = [[-1, *row[0]][: row[3]] + [junk] * (NODES - row[3]) for row in rows]
    _, drafts, choices, sizes = (jnp.array(column) for column in zip(*rows, strict=True))
    ancestors, depths, path = jax.device_get(
        derived(Tree(drafts, jnp.array(links), sizes), choices)
    )
    for row, (_, drafted, chosen, size) in enumerate(rows):
        for node in range(NODES):
            line = [node]
            while node < size and line[-1]:
                line.append(links[row][line[-1]])
            assert np.flatnonzero(ancestors[row, node]).tolist() == sorted(line)
            assert depths[row, node] == len(line) - 1
        walk = [0] if size else []
        for node in range(1, size):
            if links[row][node] == walk[-1] and drafted[node] == chosen[walk[-1]]:
                walk.append(node)
        assert path.nodes[row, : path.length[row]].tolist() == walk


def test_the_deepest_node_of_a_long_chain_sees_the_anchor():
    for nodes in (1, 2, 3, 64, 65, 66):
        depths = jax.jit(Tree.depths)(Tree.chain(jnp.zeros((1, nodes), jnp.int32)))
        assert depths[0].tolist() == list(range(nodes))


@given(st.integers(0, 9), st.integers(0, 4))
def test_a_write_changes_its_slots_and_never_wraps_or_shifts(start, count):
    expected = np.zeros(16, int)
    expected[start : start + count] = [1, 2, 3, 4][:count]
    arguments = [[0] * 8], [start], [[1, 2, 3, 4]], [count]
    assert jax.jit(write)(*map(jnp.array, arguments))[0].tolist() == expected[:8].tolist()
