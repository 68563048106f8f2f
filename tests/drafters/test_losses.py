"""The training pass against decoding, and each loss against its formula."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import specjax
from pallas_kernels import Backend, Norm
from specjax import core
from specjax.checkpoints.stored import StoredWeights
from specjax.core.interfaces import Features
from specjax.drafters import DFlash
from specjax.drafters.checkpoint import DrafterFiles, draft_head
from specjax.drafters.chunks import chunked_sum
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Criterion, Objective, block_loss
from specjax.drafters.search import Search
from specjax.serving.programs import padded
from specjax.training.dataset.answers import Rollout
from specjax.training.dataset.batches import Pass
from specjax.training.dataset.store import TokenRow
from specjax.training.step import as_batch
from tests.support.checkpoints import write_drafter, write_target
from tests.support.core import padded as padded_prompts
from tests.support.core import prefilled

XLA = Backend("float32", "xla")
SOFT = Objective("soft", 0.7, "dpace", 4.0, 2**30, False)
RANDOM = np.random.default_rng(0)
TEXTS = [RANDOM.integers(0, 256, length) for length in (45, 37)]
ANCHORS = [[5, 20, 43], [30, 35]]


@jax.jit
def blocks(drafter, target, batch):
    return drafter._at_anchors(target, batch, drafter._rows(batch), None, SOFT)


def batch_of(target, taps, texts=TEXTS):
    bits = Rollout(target, taps).features([TokenRow(text, 5) for text in texts], 2, 48)
    return as_batch(Pass(*padded(texts, 2, 48), bits, *padded(ANCHORS, 2, 3)), "float32", 48)


def trainable(folder, target):
    files = DrafterFiles(folder, target.config)
    return DFlash(StoredWeights(XLA, files.tensors), files.config, Search(7))


@pytest.fixture(scope="module")
def batch(plain):
    return batch_of(plain.target, (2, 0, 3))


@pytest.mark.parametrize(
    "changes", [{}, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}]
)
def test_training_computes_the_logits_of_decoding(plain, batch, tmp_path, changes):
    folder, target = write_drafter(tmp_path, **changes), plain.target
    drafter, decoding = trainable(folder, target), plain.with_drafter(folder, nodes=7).drafter
    hidden = blocks(drafter, target, batch)
    request = core.Sampler.create(), core.Stop.create(264, 5)
    draft_logits = jax.jit(DFlash.draft_logits)
    for row, text in enumerate(TEXTS):
        for place, anchor in enumerate(ANCHORS[row]):
            state = prefilled(target, decoding, *request, *padded_prompts([text[:anchor]]), 128)
            token = jnp.array([text[anchor]], jnp.int32)
            expected = draft_logits(decoding, state.draft, target, state.cache.length, token)
            found = target.logits(hidden[row, place, :, 1:], norm=drafter.norm.operand)
            np.testing.assert_allclose(found, expected, atol=2e-4)


def test_a_block_sees_nothing_after_its_anchor(plain, batch, drafter_folder):
    drafter, later = trainable(drafter_folder, plain.target), jnp.arange(48) >= 20
    changed = batch._replace(
        tokens=batch.tokens.at[:, 21:].set(1),
        features=Features(*(jnp.where(later[:, None], 3.0, part) for part in batch.features)),
    )
    before, after = (blocks(drafter, plain.target, b)[0] for b in (batch, changed))
    np.testing.assert_array_equal(before[:2], after[:2])
    assert np.abs(before[2] - after[2]).max() > 0.01


@pytest.mark.parametrize("tied", [False, True])
def test_the_teacher_is_the_target(tmp_path, tied):
    engine = specjax.load(write_target(tmp_path, tie_word_embeddings=tied), None, dtype="float32")
    tokens = np.arange(3, 264, 2)
    found = draft_head(engine.target, tokens, XLA)(batch_of(engine.target, (1,)).features.hidden)
    np.testing.assert_allclose(found[0, :44], engine.logits(TEXTS[0])[:44, tokens], atol=1e-3)


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
def test_features_do_not_depend_on_the_kernels(tiny_folder, batch, monkeypatch, kernels):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    other = batch_of(specjax.load(tiny_folder, None, dtype="float32").target, (2, 0, 3))
    for found, expected in zip(other.features, batch.features, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def direct_loss(logits, teacher, tokens, objective):
    """The formulas, an anchor at a time. Returns the total, the divisor and the hits by depth."""
    total, weight, hits, tokens = 0.0, 0.0, np.zeros(7), list(tokens)
    for row, text in enumerate(TEXTS):
        for place, anchor in enumerate(ANCHORS[row]):
            labels = text[anchor + 1 : anchor + 8]
            log_q = log_softmax(logits[row, place], axis=-1)
            q = [
                math.exp(log_q[i, tokens.index(y)]) if y in tokens else 0
                for i, y in enumerate(labels)
            ]
            reached = np.cumprod([0.5 * chance + 0.5 for chance in q])
            for i, label in enumerate(labels):
                w = {"dpace": reached[i:].sum(), "decay": math.exp(-i / 4), "uniform": 1}[
                    objective.position_weights
                ]
                hits[i] += tokens[log_q[i].argmax()] == label
                if objective.labels == "soft":
                    total -= w * softmax(teacher[row, anchor + i] / 0.7) @ log_q[i]
                elif label in tokens:
                    total -= w * log_q[i, tokens.index(label)]
                else:
                    continue
                weight += w
    return total, 2 if objective.position_weights == "dpace" else weight, hits


@functools.partial(jax.jit, static_argnames="objective")
def loss_and_slopes(hidden, weight, head, batch, objective):
    def total(hidden, weight):
        loss = block_loss(
            hidden[:, :, None], Norm(weight, 1e-6), head, batch, objective, Criterion()
        )
        return loss.total, loss

    return jax.grad(total, (0, 1), has_aux=True)(hidden, weight)


@pytest.fixture(scope="module")
def inputs(plain, batch):
    """States that lean towards their labels, and a head that lacks a fifth of the tokens."""
    head = draft_head(plain.target, np.flatnonzero(np.arange(264) % 5), XLA)
    labels = jnp.stack(
        [batch.tokens[i][batch.anchors[i][:, None] + 1 + jnp.arange(7)] for i in (0, 1)]
    )
    noise = np.random.default_rng(1).standard_normal((2, 3, 7, 48), np.float32)
    rows = plain.target.head_rows(labels.ravel()).reshape(noise.shape)
    return rows + 0.6 * noise, jnp.linspace(0.5, 1.5, 48), head, batch


@pytest.mark.parametrize(
    ("labels", "weights"),
    [("soft", "dpace"), ("hard", "dpace"), ("hard", "decay"), ("soft", "uniform")],
)
def test_each_loss_is_its_formula(inputs, labels, weights):
    hidden, weight, head, batch = inputs
    objective = dataclasses.replace(SOFT, labels=labels, position_weights=weights)
    _, loss = loss_and_slopes(*inputs, objective)
    logits = np.float64(head(hidden.reshape(6, 7, 48), Norm(weight, 1e-6))).reshape(2, 3, 7, -1)
    teacher = np.float64(head(batch.features.hidden))
    total, divisor, hits = direct_loss(
        logits, teacher, np.asarray(head.tokens.get_value()), objective
    )
    np.testing.assert_allclose([loss.total, loss.divisor], [total, divisor], rtol=1e-4)
    assert loss.hits.tolist() == hits.tolist()
    assert 0 < hits.sum() < loss.labels.sum()
    assert loss.labels.tolist() == [5, 3, 3, 3, 3, 3, 2]


def test_chunks_change_neither_loss_nor_gradients(inputs):
    whole = loss_and_slopes(*inputs, SOFT)
    chunked = loss_and_slopes(*inputs, dataclasses.replace(SOFT, chunk_logits=2 * 7 * 211))
    for found, expected in zip(*map(jax.tree.leaves, (chunked, whole)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    assert np.abs(whole[0][0][1, 2]).max() == 0  # The third anchor of the second row is padding.


def test_chunks_need_not_divide_the_rows():
    def total(shared, rows, chunk):
        def terms(shared, rows, given):
            return jnp.sum(given * jnp.cos(shared * rows)), given.sum()

        return chunked_sum(terms, shared, rows, jnp.arange(7.0), chunk)

    found, expected = (
        jax.value_and_grad(total, (0, 1), has_aux=True)(0.3, jnp.arange(7.0), chunk)
        for chunk in (3, 7)
    )
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_the_logits_never_exist_at_once(plain):
    vocabulary, anchors, depth = 248_320, 512, 15

    def shapes():
        tokens, rows = jnp.arange(vocabulary), jnp.zeros((1, 1024), jnp.int32)
        head = DraftHead(tokens, jnp.zeros((vocabulary, 48)), plain.target.norm, XLA)
        features = Features(*jnp.zeros((2, 1, 1024, 48)))
        batch = Batch(rows, rows[:, 0], features, rows[:, :anchors], rows[:, 0])
        return jnp.zeros((1, anchors, depth, 48)), jnp.ones(48), head, batch

    objective = dataclasses.replace(SOFT, chunk_logits=2**24)
    program = loss_and_slopes.lower(*jax.eval_shape(shapes), objective).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * vocabulary * anchors * depth / 20
