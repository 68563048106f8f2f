"""UBTree, MFD and EAGLE-3 against direct computations: their trees, and the losses in training."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax, xlogy

from pallas_kernels import Backend
from specjax import SpecjaxError, core
from specjax.checkpoints.stored import StoredWeights
from specjax.core.interfaces import Cache
from specjax.drafters.block.election import draw_tickets, elect
from specjax.drafters.checkpoint import DrafterFiles, draft_head
from specjax.drafters.kinds import KINDS
from specjax.drafters.losses import Batch, Objective
from specjax.drafters.search import Search
from tests.support import slow
from tests.support.checkpoints import edit_tensors, write_json
from tests.support.eagle import CASES, Twin, write_eagle
from tests.support.kinds import MODES, SELECTOR, Direct, write_kind

XLA = Backend("float32", "xla")
RANDOM = np.random.default_rng(0)
TEXT = RANDOM.integers(0, 256, 21)
TAPS, STATES = (RANDOM.standard_normal((21, size), np.float32) for size in (144, 48))
ANCHORS = [3, 7, 8, 12, 15, 18, 19]
DRAFTED = np.flatnonzero(np.arange(264) % 5)  # A fifth of the tokens cannot be drafted.
CODEBOOKS = SELECTOR | {"token_factorizer": "lookup", "tree_depth_bonus": -0.5}


def observed(drafter, target, position, rows):
    tokens, hidden, taps, length = (jnp.stack([x] * rows) for x in (TEXT, STATES, TAPS, position))
    successors = jnp.roll(tokens, -1, axis=1)
    accepted = core.Accepted(tokens, successors, core.Features(hidden, taps), 0 * length, length)
    state = drafter.observe(drafter.init_state(rows, 32), target, accepted)
    return state, length, tokens[:, position]


@functools.partial(jax.jit, static_argnames="rows")
def tree_at(drafter, target, position, rows=1):
    state, length, anchor = observed(drafter, target, position, rows)
    return drafter.propose(state, target, core.Cache((), length), anchor)


@jax.jit
def candidates_at(drafter, target, position):
    state, length, anchor = observed(drafter, target, position, 1)
    return drafter.candidates(state, target, Cache((), length), anchor)


def path_scores(direct, position, hidden):
    """Of every path over each depth's three best tokens."""
    logits, selector = hidden[1:] @ direct.head.T, direct.config.get("ubtree_config")
    best, scores = np.argsort(-logits)[:, : 3 if selector else 9].tolist(), {(): 0.0}
    for depth in range(3):
        for path in itertools.product(*best[:depth]):
            steps = log_softmax(logits[depth])[best[depth]]
            if selector:
                pairs = direct.pair_scores(hidden, depth, (TEXT[position], *path)[-1])
                steps = log_softmax(pairs[best[depth]]) + selector.get("tree_depth_bonus", 0)
            scores |= {
                (*path, t): scores[path] + s for t, s in zip(best[depth], steps, strict=True)
            }
    return {path: score for path, score in scores.items() if path}


@pytest.mark.parametrize(
    ("modes", "selector", "prior"),
    [(None, CODEBOOKS, None), (MODES, None, "gate"), (MODES | {"mode_layer": 0}, SELECTOR, None)],
    ids=["ubtree", "mfd", "both"],
)
def test_the_tree_is_the_best_of_all_paths(plain, tiny_folder, tmp_path, modes, selector, prior):
    direct = Direct(write_kind(tmp_path, modes, selector), tiny_folder)
    drafter = plain.with_drafter(tmp_path, nodes=9, prior=prior).drafter
    for position in ANCHORS:
        hiddens = [direct.hidden(TAPS[:position], TEXT[position], mode) for mode in direct.modes]
        priors = log_softmax(direct.gate(hiddens)) if prior else np.zeros(len(hiddens))
        scores = {}
        for hidden, log_prior in zip(hiddens, priors, strict=True):
            for path, score in path_scores(direct, position, hidden).items():
                scores[path] = max(score + log_prior, scores.get(path, -np.inf))
        found = slow.paths_of(tree_at(drafter, plain.target, position))
        assert sorted(found) == sorted(slow.best_paths(scores, 9))


def test_eagles_tree_is_that_of_the_slow_descent(plain, tiny_folder, tmp_path):
    case = CASES["speculators, 3.1"]
    twin = Twin(case, write_eagle(tmp_path, case), tiny_folder)
    drafter = plain.with_drafter(tmp_path, nodes=12, width=3).drafter

    def after(position, columns):
        drafts = case.tokens[list(columns)]
        return log_softmax(twin.follow(TAPS[:position], TEXT[: position + 1], drafts)[-1])

    for position in ANCHORS:
        best = slow.descent(functools.partial(after, position), 8, 12, 3, 3)
        found = slow.paths_of(tree_at(drafter, plain.target, position))
        assert set(found) == {tuple(case.tokens[list(path)]) for path in best}
        assert max(map(len, found)) >= 4


def test_beside_another_drafter_the_modes_add_up(plain, tiny_folder, tmp_path):
    direct = Direct(write_kind(tmp_path, MODES, SELECTOR), tiny_folder)
    drafter, _ = plain.with_drafter([tmp_path, "lookup"], nodes=9, width=9).drafter.members
    modes = [path_scores(direct, 12, direct.hidden(TAPS[:12], TEXT[12], m)) for m in direct.modes]
    firsts = {path for scores in modes for path in scores if len(path) == 1}
    expected = {path[0]: np.mean([np.exp(s.get(path, -np.inf)) for s in modes]) for path in firsts}
    tokens, _, scores = (np.asarray(x)[0, 0] for x in candidates_at(drafter, plain.target, 12))
    found = {token: np.exp(s) for token, s in zip(tokens, scores, strict=True) if s > -np.inf}
    assert found == pytest.approx(expected, abs=1e-4) and len(found) < 9


def test_mfd_d_drops_its_modes_from_three_rows(plain, tiny_folder, tmp_path):
    direct = Direct(write_kind(tmp_path, MODES | {"mode_switch": 3}), tiny_folder)
    without = set(slow.best_first(direct.hidden(TAPS[:12], TEXT[12], 0)[1:] @ direct.head.T, 9))

    def paths(rows, **given):
        drafter = plain.with_drafter(tmp_path, nodes=9, **given).drafter
        return set(slow.paths_of(tree_at(drafter, plain.target, 12, rows), rows - 1))

    assert paths(3) == paths(1, mode_switch=1) == without != paths(2)


def direct_loss(direct, objective):
    """The papers' formulas, a block and a mode at a time: the total, and each mode's wins."""
    teacher = STATES / np.sqrt((STATES**2).mean(-1, keepdims=True) + 1e-6) * direct.norm
    teacher = (teacher @ direct.head.T)[:, DRAFTED] / objective.label_temperature
    total, wins = 0.0, np.zeros(len(direct.modes))

    def block(anchor, hidden, tilt=np.zeros((3, 1))):  # noqa: B008
        losses, chances = [], []
        for i, label in enumerate(TEXT[anchor + 1 : anchor + 4]):
            logits, taught = (direct.head @ hidden[i + 1])[DRAFTED], teacher[anchor + i] + tilt[i]
            wanted = softmax(taught) if objective.labels == "soft" else label == DRAFTED
            loss, chance = -log_softmax(logits) @ wanted, softmax(logits) @ (label == DRAFTED)
            if objective.selects:
                support = np.argsort(-logits)[: objective.support]
                p = softmax(taught[support])
                q = softmax(direct.pair_scores(hidden, i, TEXT[anchor + i])[DRAFTED][support])
                loss, chance = xlogy(p, p / q).sum() + 0.1 * loss, q @ (DRAFTED[support] == label)
            losses.append(loss)
            chances.append(chance)
        reached = np.cumprod(0.5 * np.array(chances) + 0.5)
        weights = np.cumsum(reached[::-1])[::-1] if objective.position_weights == "dpace" else 1
        return np.sum(weights * np.array(losses))

    for anchor in ANCHORS:
        hiddens = [direct.hidden(TAPS[:anchor], TEXT[anchor], mode) for mode in direct.modes]
        if len(hiddens) == 1:
            total, wins = total + block(anchor, hiddens[0]), wins + 1
            continue
        slots = objective.election_slots or 4
        short = [direct.hidden(TAPS[:anchor], TEXT[anchor], mode, slots) for mode in direct.modes]
        q = softmax((np.array(short)[:, 1:] @ direct.head.T)[..., DRAFTED], axis=-1)
        tilts, so_far, reached, coverages = np.zeros((3, 3, len(DRAFTED))), np.ones(3), 1, 0
        for i, label in enumerate(TEXT[anchor + 1 : anchor + slots]):
            tilts[:, i] = log_softmax(3 * np.log(so_far[:, None] * q[:, i]), axis=0)
            chances = q[:, i] @ (label == DRAFTED)
            so_far, reached = so_far * (chances if label in DRAFTED else 1), reached * chances
            coverages = coverages + reached
        ticket = int(draw_tickets(jnp.array([anchor]), jnp.array([TEXT[anchor]]))[0])
        trained, winner = ticket % 3, coverages.argmax()
        if coverages.any():
            trained = winner if ticket > 100 else (winner + 1 + ticket % 2) % 3
            total -= 0.1 * log_softmax(direct.gate(short))[winner]
            wins[winner] += 1
        total += block(anchor, hiddens[trained], tilts[trained])
        if "mode_switch" in direct.config["dflash_config"]:
            total += block(anchor, direct.hidden(TAPS[:anchor], TEXT[anchor], 0))
    return total, wins


def trainable(folder, target):
    files, head = DrafterFiles(folder, target.config), draft_head(target, DRAFTED, XLA)
    drafter = KINDS[files.config.kind](StoredWeights(XLA, files.tensors), files.config, Search(4))
    drafter.tabulate(target, head, training=True)
    return drafter, target, head


def loss_of(drafter, target, head, objective, anchors=ANCHORS):
    features, anchors = core.Features(STATES[None], TAPS[None]), np.array([[*anchors, 0]])
    batch = Batch(TEXT[None], np.array([21]), features, anchors, np.array([anchors.size - 1]))
    return drafter.loss(target, head, jax.tree.map(jnp.asarray, batch), objective)


MFD = Objective("hard", 0.8, "dpace", 4.0, 2**30, False)
UBTREE = dataclasses.replace(MFD, position_weights="uniform", support=20, selects=True)


@pytest.mark.parametrize(
    ("modes", "selector", "objective"),
    [
        (None, SELECTOR, UBTREE),
        (
            MODES | {"mode_switch": 3},
            None,
            dataclasses.replace(MFD, labels="soft", election_slots=3),
        ),
        (MODES, SELECTOR, dataclasses.replace(MFD, support=150, selects=True, chunk_logits=6000)),
    ],
    ids=["ubtree", "mfd-d", "both in chunks"],
)
def test_each_loss_is_its_formula(plain, tiny_folder, tmp_path, modes, selector, objective):
    direct = Direct(write_kind(tmp_path, modes, selector), tiny_folder)
    direct.norm = np.asarray(plain.target.norm.operand.weight)
    loss = jax.jit(loss_of, static_argnums=3)(*trainable(tmp_path, plain.target), objective)
    total, wins = direct_loss(direct, objective)
    assert float(loss.total) == pytest.approx(total, rel=1e-4)
    assert loss.wins.tolist() == wins.tolist() and (not modes or np.count_nonzero(wins) > 1)


def test_the_winner_is_trained_on_nine_blocks_in_ten_and_the_others_share_the_rest():
    tickets = draw_tickets(jnp.arange(3000) % 150, jnp.asarray(RANDOM.zipf(1.3, 3000) % 49152))
    logits = jnp.zeros((3000, 3, 1, 2)).at[:, 1, 0, 0].set(1)
    right = jnp.zeros((3000, 1), int)
    found = elect(lambda x: x, logits, right, right == 0, tickets, 700)
    assert found.wins.sum(axis=0).tolist() == [0, 3000, 0]
    assert np.bincount(found.trained) / 3000 == pytest.approx([0.05, 0.9, 0.05], abs=0.015)


def test_training_has_the_pair_scores_of_decoding(plain, tmp_path):
    """With a flat teacher on three tokens, the loss is a sum of entries of decoding's table."""
    folder, target = write_kind(tmp_path, None, SELECTOR), plain.target
    write_json(folder / "draft_vocabulary.json", {"format": 1, "token_ids": DRAFTED.tolist()})
    drafter = plain.with_drafter(folder, nodes=39, width=27).drafter

    tokens, prefixes, scores = (np.asarray(part)[0] for part in candidates_at(drafter, target, 12))
    text, place, above, expected = TEXT.copy(), 0, 0.0, 0.0
    for depth in range(3):
        children = np.flatnonzero((prefixes[depth] == place) & np.isfinite(scores[depth]))
        expected += np.mean(-np.log(3) - (scores[depth, children] - above))
        place = children[1]
        text[13 + depth], above = tokens[depth, place], scores[depth, place]

    @jax.jit
    def trained(drafter, head):
        features = core.Features(jnp.zeros((1, 21, 48)), jnp.asarray(TAPS[None]))
        batch = Batch(
            jnp.asarray(text[None]), jnp.array([21]), features, jnp.array([[12]]), jnp.array([1])
        )
        both = (dataclasses.replace(UBTREE, support=3, selects=on) for on in (True, False))
        joint, proposer = (drafter.loss(target, head, batch, objective).total for objective in both)
        return joint - 0.1 * proposer

    model, _, head = trainable(folder, target)
    assert float(trained(model, head)) == pytest.approx(expected, abs=1e-3) and expected > 0.1


@pytest.mark.parametrize(
    ("modes", "selector", "cause"),
    [
        (MODES | {"num_modes": 4}, None, r"mode_embed is \[3, 48\], not \[4, 48\]"),
        (MODES | {"num_modes": 65}, None, "the limit is 64"),
        (MODES | {"mode_layer": 2}, None, "the layers are 0 to 1"),
        (MODES | {"mode_type": "head"}, None, "mode_type = 'head' is not supported"),
        (None, SELECTOR | {"depth_condition_count": 15}, "depth_condition_count = 15"),
        (None, SELECTOR | {"adds_unary_logits": False}, "adds_unary_logits"),
        (None, SELECTOR | {"tree_depth_bonus": 1}, "at most 0"),
        (None, SELECTOR | {"candidate_k": 2000}, "the limit is 1024"),
        (None, SELECTOR | {"colour": 1}, "unsupported settings: colour"),
    ],
)
def test_a_bad_config_is_named(plain, tmp_path, modes, selector, cause):
    with pytest.raises(SpecjaxError, match=cause):
        plain.with_drafter(write_kind(tmp_path, modes, selector))


def test_a_missing_weight_is_named(plain, tmp_path):
    edit_tensors(write_kind(tmp_path, MODES), lambda tensors: tensors.pop("mode_gate.weight"))
    with pytest.raises(SpecjaxError, match=r"Missing.*mode_gate"):
        plain.with_drafter(tmp_path)


def test_the_package_refuses_modes_with_a_selector(plain, tmp_path, monkeypatch):
    monkeypatch.delitem(KINDS, "mfd+ubtree")
    with pytest.raises(SpecjaxError, match="Qwen3UBTreeModel"):
        plain.with_drafter(write_kind(tmp_path, MODES, SELECTOR))
