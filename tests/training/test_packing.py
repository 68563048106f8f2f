"""Packed passes against one sequence a pass, and tiled attention against the reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import KeyValues, Packed, Visibility, tree_attention
from pallas_kernels.attention import reference
from specjax.checkpoints.weights import RandomWeights
from specjax.drafters.checkpoint import draft_head
from specjax.drafters.kinds import KINDS
from specjax.drafters.search import Search
from specjax.training.dataset.answers import Rollout
from specjax.training.dataset.batches import Batches
from specjax.training.dataset.packing import Size, pack
from specjax.training.dataset.prefills import prefilled
from specjax.training.dataset.store import TokenRow, TokenTable
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from specjax.training.schedule import phase_at
from specjax.training.step import as_batch
from tests.drafters.test_losses import XLA


@settings(max_examples=40)
@given(
    st.lists(st.builds(Size, st.integers(1, 8), st.integers(2, 30)), min_size=1), st.integers(1, 3)
)
def test_every_sequence_gets_one_place_that_has_room(sizes, batch):
    passes = pack(sizes, Size(8, 30), batch)
    rows = [row for each in passes for row in each]
    assert sorted(place for row in rows for place in row) == list(range(len(sizes)))
    assert {len(each) for each in passes} == {batch} and len(rows) < len(sizes) + batch
    for row in rows:
        assert sum(sizes[i].anchors for i in row) <= 8 and sum(sizes[i].tokens for i in row) <= 30


@pytest.mark.parametrize(("window", "most_scores"), [(None, 2**20), (None, 900), (7, 900)])
def test_attention_to_a_packed_cache_is_attention_to_each_blocks_own(window, most_scores):
    random = np.random.default_rng(0)
    start, length = np.array([[0, 0, 17, 17, 17], [0, 0, 0, 30, 30]]), [0, 16, 1, 9, 23] * 2
    length = np.minimum(length, 40 - start.ravel())
    shapes = [(10, 3, 4, 8)] * 2 + [(10, 2, 3, 8)] * 2 + [(2, 2, 40, 8)] * 2
    weights, *arrays = (jnp.asarray(random.normal(size=shape), "f4") for shape in shapes)
    mask, depths = np.tri(3, dtype=bool)[None].repeat(10, 0), np.indices((10, 3))[1]
    sees = Visibility(*map(jnp.asarray, (mask, depths, np.full(10, 3), length)))

    def packed(queries, new, rows):
        cache = Packed(*rows, jnp.asarray(start), most_scores)
        return tree_attention(
            queries, new, cache, sees, scale=0.4, window=window, implementation="xla"
        )

    def apart(queries, new, rows):
        def own(x):
            return jnp.stack([jnp.roll(x[i // 5], -at, 1) for i, at in enumerate(start.flat)])

        return reference.tree_attention(queries, new, KeyValues(*map(own, rows)), sees, 0.4, window)

    def with_slopes(attend):
        mixed, pull = jax.vjp(attend, arrays[0], KeyValues(*arrays[1:3]), KeyValues(*arrays[3:]))
        return mixed, pull(weights)

    found, expected = (jax.jit(with_slopes, static_argnums=0)(f) for f in (packed, apart))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "mtp"},
        {"kind": "dflash", "layers": 1, "window": 8},
        {"kind": "ubtree", "layers": 1, "support": 20},
        {"kind": "mfd", "layers": 1, "modes": 2},
    ],
    ids=lambda changes: changes["kind"],
)
@pytest.mark.cases(1)
def test_packing_tiles_and_remat_change_neither_loss_nor_gradient(plain, tmp_path, changes):
    target, random = plain.target, np.random.default_rng(1)
    values = {"target": "x", "data": "x", "out": "x", "steps": 1, "block_size": 4, **changes}
    plan = make_plan(check_recipe(values), target.config, None)
    setup, head = plan.setup(target.config), draft_head(target, np.arange(0, 264, 2), XLA)
    whole = phase_at(0.9, plan, setup.objective).objective
    drafter = KINDS[setup.config.kind](RandomWeights(XLA), setup.config, Search(4))
    drafter.tabulate(target, head, training=True)

    table, rollout = TokenTable(tmp_path / "t"), Rollout(target, setup.config.taps)
    sizes = (5, 4), (9, 7), (3, 13), (12, 3), (4, 5), (20, 9), (2, 2)
    table.append([TokenRow(random.integers(0, 256, a + b, np.int32), a) for a, b in sizes])

    @jax.jit(static_argnums=2)
    def slopes(drafter, given, objective):
        def total(drafter):
            loss = drafter.loss(target, head, as_batch(given, "float32", 48), objective)
            return loss.total, loss

        return jax.grad(total, has_aux=True)(drafter)

    def summed(passes, objective):
        found = (slopes(drafter, given, objective) for given in passes)
        return jax.tree.leaves(jax.tree.map(lambda *x: sum(x), *found))

    def wide(layouts):
        return prefilled(rollout, layouts, 2, 32, None)

    def alone(layouts):
        """Without the copies that `prefilled` makes."""
        return (rollout.features([x.rows[0][0].text], 1, x.capacity) for x in layouts)

    packed = list(Batches(table, 7, 12, 0, wide).take(range(7), 2)[0])
    assert len(packed) == 2
    single = Batches(table, 7, 12, 0, alone)
    apart = [next(single.take(range(i, i + 1), 1)[0])._replace(positions=None) for i in range(7)]
    tiled = dataclasses.replace(whole, chunk_logits=2000, remat=True)
    for a, b in zip(summed(packed, tiled), summed(apart, whole), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max() + 1e-7)
