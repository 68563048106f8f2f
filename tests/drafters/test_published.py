"""Other projects' drafters against direct computations. Wrong ones would give the right text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import core
from specjax.core.interfaces import Accepted, Cache, Features
from specjax.core.tree import select_tree
from specjax.drafters.noise import Noise
from tests.support import published, slow
from tests.support.checkpoints import DRAFTER
from tests.support.core import generate, padded, prefilled, rounds_of
from tests.support.published import (
    CONVOLUTIONS,
    DFLASH2_TENSORS,
    DSPARK_TENSORS,
    HIDDEN,
    MARKOV,
    OWN_TABLES,
    RANK,
    REDUCED,
    REDUCED_TENSORS,
    VOCABULARY,
    flat,
    nested,
    speculators,
    write,
)

# Two rows of different lengths. Neither anchor is in the reduced vocabulary.
LENGTHS, ANCHORS = (12, 7), (200, 17)
TAPS = np.random.default_rng(0).standard_normal((2, 12, 3 * HIDDEN), np.float32)
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
REDUCED_MARKOV = {
    **DSPARK_TENSORS,
    **REDUCED_TENSORS,
    "markov_head.markov_w2.weight": (len(REDUCED), RANK),
}


def observed(drafter, target):
    tokens, lengths = jnp.zeros((2, 12), jnp.int32), jnp.array(LENGTHS)
    features = Features(jnp.zeros((2, 12, HIDDEN)), jnp.asarray(TAPS))
    accepted = Accepted(tokens, tokens, features, jnp.zeros(2, jnp.int32), lengths)
    return drafter.observe(drafter.init_state(2, 16), target, accepted), lengths


@jax.jit
def logits_of(drafter, target):
    state, lengths = observed(drafter, target)
    return drafter.draft_logits(state, target, lengths, jnp.array(ANCHORS))


@jax.jit
def tree_of(drafter, target):
    state, lengths = observed(drafter, target)
    return drafter.propose(state, target, Cache((), lengths), jnp.array(ANCHORS))


@pytest.fixture
def expected(tiny_folder):
    """For each row, the drafter's tensors, and the states and logits of its predicting slots."""
    target = published.read(tiny_folder)

    def rows(folder, first_slot=1, visible=(None, None), embedding_scale=1):
        w = published.read(folder)
        for taps, length, anchor in zip(TAPS, LENGTHS, ANCHORS, strict=True):
            block = w.get("embed_tokens", target["model.embed_tokens"])[[anchor] + [259] * 7]
            hidden = published.hidden_states(w, taps[:length], embedding_scale * block, visible)
            hidden = hidden[first_slot:]
            yield w, hidden, hidden @ w.get("lm_head", target["lm_head"]).T

    return rows


def assert_trees(tree, steps, depth, nodes, width):
    for row, (step, anchor) in enumerate(zip(steps, ANCHORS, strict=True)):
        assert slow.paths_of(tree, row) == published.beam(step, anchor, depth, nodes, width)


@pytest.mark.parametrize(
    ("sliding", "rule"),
    [
        ("causal", lambda back: (back >= 0) & (back < 4)),
        ("window", lambda back: abs(back) <= 4),
    ],
    ids=["causal", "window"],
)
def test_the_sliding_rules(plain, expected, tmp_path, sliding, rule):
    write(tmp_path, {**DRAFTER, **SLIDING, "is_causal": False})
    drafter = plain.with_drafter(tmp_path, nodes=7, sliding=sliding).drafter
    wanted = [logits for *_, logits in expected(tmp_path, visible=(rule, None))]
    np.testing.assert_allclose(logits_of(drafter, plain.target), wanted, atol=2e-4)


def test_a_speculators_drafter_with_its_own_tables(plain, expected, tmp_path):
    config = speculators("dflash", draft_vocab_size=len(REDUCED), sample_from_anchor=True)
    write(tmp_path, config, OWN_TABLES | REDUCED_TENSORS)
    drafter = plain.with_drafter(tmp_path, nodes=20).drafter
    steps = [published.markov_step(*row, REDUCED) for row in expected(tmp_path, first_slot=0)]
    assert_trees(tree_of(drafter, plain.target), steps, 8, 20, 20)
    assert plain.with_drafter(tmp_path, nodes=20, width=1).nodes == 8


def test_copies_of_the_targets_tables_are_not_kept(plain, tiny_folder, tmp_path):
    target = published.read(tiny_folder)
    copies = {
        "embed_tokens.weight": target["model.embed_tokens"],
        "lm_head.weight": target["lm_head"],
    }
    drafter = plain.with_drafter(write(tmp_path, DRAFTER, copies)).drafter
    assert drafter.embed_tokens is None and drafter.head is None
    narrow = specjax.load(tiny_folder, tmp_path, quantize="int4")
    assert narrow.drafter.embed_tokens is None and narrow.drafter.head is None
    for table in copies.values():
        table[-1, -1] += 1
    drafter = plain.with_drafter(write(tmp_path, DRAFTER, copies)).drafter
    assert drafter.embed_tokens is not None and drafter.head is not None


def test_dflash2_drafts_the_published_chain(plain, expected, tmp_path):
    scales = {"input_embedding_scale": 1.5, "output_multiplier": 0.7, "final_logit_softcapping": 3}
    config = nested("DFlash2DraftModel", **CONVOLUTIONS, **scales) | SLIDING | {"is_causal": False}
    drafter = plain.with_drafter(write(tmp_path, config, DFLASH2_TENSORS), nodes=20).drafter
    rows = expected(tmp_path, visible=(lambda back: abs(back) < 4, None), embedding_scale=1.5)
    rows = [(w, hidden, 3 * np.tanh(0.7 * logits / 3)) for w, hidden, logits in rows]
    logits, tree = jax.jit(lambda *a: (logits_of(*a), tree_of(*a)))(drafter, plain.target)
    np.testing.assert_allclose(logits, [row[2] for row in rows], atol=1e-3)
    steps = [published.selector_step(*row, np.arange(VOCABULARY)) for row in rows]
    assert_trees(tree, steps, 7, 7, 1)


def test_dflash2_drafts_a_tree_from_a_reduced_vocabulary(plain, expected, tmp_path):
    config = speculators("dflash2", **CONVOLUTIONS, draft_vocab_size=len(REDUCED))
    write(tmp_path, config, DFLASH2_TENSORS | REDUCED_TENSORS)
    drafter = plain.with_drafter(tmp_path, nodes=20, width=4).drafter
    steps = [published.selector_step(*row, REDUCED) for row in expected(tmp_path)]
    assert_trees(tree_of(drafter, plain.target), steps, 7, 20, 4)


def test_dspark_drafts_the_published_chain(plain, expected, tmp_path):
    write(tmp_path, flat("Qwen3DSparkModel", **MARKOV), DSPARK_TENSORS | OWN_TABLES)
    drafter = plain.with_drafter(tmp_path, nodes=20).drafter
    every = np.arange(VOCABULARY)
    steps = [published.markov_step(*row, every) for row in expected(tmp_path, first_slot=0)]
    assert_trees(tree_of(drafter, plain.target), steps, 8, 8, 1)


def test_gated_dspark_drafts_a_tree_from_a_reduced_vocabulary(plain, expected, tmp_path):
    markov = {**MARKOV, "markov_head_type": "gated"}
    gate = {
        "markov_head.gate_proj.weight": (RANK, HIDDEN + RANK),
        "markov_head.gate_proj.bias": (RANK,),
    }
    config = speculators("dspark", **markov, draft_vocab_size=len(REDUCED))
    write(tmp_path, config, REDUCED_MARKOV | gate)
    drafter = plain.with_drafter(tmp_path, nodes=20, width=4).drafter
    steps = [published.markov_step(*row, REDUCED) for row in expected(tmp_path)]
    assert_trees(tree_of(drafter, plain.target), steps, 7, 20, 4)


def test_dspark_adds_the_samplers_noise_after_its_bias(plain, tmp_path):
    write(tmp_path, nested("DSparkDraftModel", **MARKOV), DSPARK_TENSORS)
    drafter, w = plain.with_drafter(tmp_path, nodes=20, width=3).drafter, published.read(tmp_path)
    logits, bonus = np.random.default_rng(2).standard_normal((2, 2, 8, VOCABULARY), np.float32)
    noise, anchors = Noise(jnp.full((2, 1, 1), 0.5), jnp.asarray(bonus)), jnp.array(ANCHORS)

    @jax.jit
    def tree(drafter, target):
        found = drafter._grow(target, anchors, jnp.ones((2, 8, HIDDEN)), jnp.asarray(logits), noise)
        return select_tree(anchors, found, 20, -np.inf)[0]

    w["markov_head.markov_w2"] *= 0.5
    steps = [published.markov_step(w, None, s, np.arange(VOCABULARY)) for s in logits / 2 + bonus]
    assert_trees(tree(drafter, plain.target), steps, 8, 20, 3)


def test_a_round_of_dspark_can_accept_its_whole_block(plain, tmp_path):
    write(tmp_path, nested("DSparkDraftModel", **MARKOV), DSPARK_TENSORS)
    models = plain.target, plain.with_drafter(tmp_path, nodes=15, noise_aware=True).drafter
    # So hot that the noise alone decides, and a drafter that reads it cannot miss.
    request = core.Sampler.create(temperature=1e6), core.Stop.create(VOCABULARY, 19)
    state = generate(*models, *request, prefilled(*models, *request, *padded([[1, 2, 3]]), 32))
    assert rounds_of(state) == [9, 9]
