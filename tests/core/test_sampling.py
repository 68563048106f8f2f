"""Sampling follows the target's distribution under any tree (fault 9)."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from scipy import stats

import specjax
from pallas_kernels.sampling.noise import threefry
from specjax import core
from specjax.core import loop, sampling
from specjax.core.tree import pick
from tests.support import slow
from tests.support.checkpoints import edit_tensors, write_target
from tests.support.core import generate, prefilled

DRAWS, BATCH, VOCABULARY, PROMPT = 50_000, 500, 6, [1, 4]
OPTIONS = {"temperature": 0.7, "top_k": 4, "top_p": 0.8}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fixed:
    """Always two children of the anchor, each with one child."""

    drafts: jax.Array
    taps = ()

    def init_state(self, batch, capacity):
        return None

    def observe(self, state, target, accepted):
        return None

    def propose(self, state, target, cache, anchor):
        tokens = jnp.concatenate([anchor[:, None], self.drafts[anchor]], axis=1)
        parents = jnp.broadcast_to(jnp.array([-1, 0, 0, 1, 2]), tokens.shape)
        return core.Tree(tokens, parents, jnp.full(len(anchor), 5))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = write_target(tmp_path_factory.mktemp("six"), vocab_size=VOCABULARY, **shape)
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"] / 4}))
    return specjax.load(folder, None, dtype="float32")


def exact(engine, **options):
    """The probability of each reply of three tokens."""
    found = {}
    for reply in itertools.product(range(VOCABULARY), repeat=3):
        rows = engine.logits([*PROMPT, *reply])[len(PROMPT) - 1 :]
        found[reply] = np.prod([slow.filtered(rows[i], **options)[reply[i]] for i in range(3)])
    return found


def trees(engine, kind):
    """Drafts for each anchor: the likeliest, the least likely, or one token twice."""
    drafts = []
    for anchor in range(VOCABULARY):
        order = np.argsort(-engine.logits([*PROMPT, anchor])[-1])
        children = {"good": order[:2], "bad": order[-2:], "duplicate": order[[0, 0]]}[kind]
        below = [engine.logits([*PROMPT, anchor, child])[-1].argmax() for child in children]
        drafts.append([*children, *below])
    return Fixed(jnp.array(drafts))


def draw(engine, drafter, generate=generate, **options):
    stop = core.Stop.create(VOCABULARY, 3, batch=BATCH)
    prompts = jnp.tile(jnp.array(PROMPT), (BATCH, 1)), jnp.full(BATCH, len(PROMPT))
    replies, rounds = collections.Counter(), 0
    for first in range(0, DRAWS, BATCH):
        request = core.Sampler.create(range(first, first + BATCH), **options), stop
        state = prefilled(engine.target, drafter, *request, *prompts, capacity=5, chunk=2)
        state = generate(engine.target, drafter, *request, state)
        replies.update(map(tuple, np.asarray(state.tokens)[:, 2:].tolist()))
        rounds += np.sum(np.asarray(state.round_count))
    return replies, 2 * DRAWS / rounds


def p_value(replies, probabilities):
    """Of Pearson's test, with rare replies pooled. A reply that was filtered out gives 0."""
    if any(probabilities[reply] == 0 for reply in replies):
        return 0.0
    cells = collections.defaultdict(lambda: np.zeros(2))
    for reply, probability in probabilities.items():
        if probability:
            cells[reply if probability * DRAWS > 10 else None] += (
                replies[reply],
                probability * DRAWS,
            )
    assert len(cells) >= 5
    return stats.chisquare(*np.transpose(list(cells.values()))).pvalue


@pytest.mark.parametrize("kind", ["good", "bad", "duplicate"])
@pytest.mark.parametrize("options", [OPTIONS, {"temperature": 1.5, "min_p": 0.02}])
@pytest.mark.cases(2)
def test_replies_follow_the_targets_distribution(small, kind, options):
    replies, tokens_per_round = draw(small, trees(small, kind), **options)
    assert p_value(replies, exact(small, **options)) > 1e-3
    assert kind == "bad" or tokens_per_round > 1.1


def test_top_k_of_one_is_greedy(small):
    replies, _ = draw(small, trees(small, "good"), temperature=2.0, top_k=1)
    assert list(replies) == [tuple(small.generate(PROMPT, max_new_tokens=3).tokens)]


def test_the_test_fails_on_a_bias_towards_the_draft(small, monkeypatch):
    def lenient(sampler, stop, history, tree, logits, *rest):
        favoured = jax.nn.one_hot(tree.tokens[:, 1:2], VOCABULARY)
        return sampling.choose(sampler, stop, history, tree, logits + 0.2 * favoured, *rest)

    monkeypatch.setattr(loop, "choose", lenient)
    biased = jax.jit(lambda *arguments: core.generate(*arguments))
    replies, _ = draw(small, trees(small, "good"), biased, temperature=1.5)
    assert p_value(replies, exact(small, temperature=1.5)) < 1e-6


def test_the_test_fails_on_a_temperature_that_is_a_little_off(small):
    replies, _ = draw(small, trees(small, "good"), temperature=0.53)
    assert p_value(replies, exact(small, temperature=0.5)) < 1e-6


def test_the_generator_is_jaxs_threefry():
    words = jnp.asarray(np.random.default_rng(0).integers(2**32, size=(3, 50), dtype=np.uint32))
    key = words[0, 0], words[0, 1]
    expected = threefry_2x32(key, words[1:])[0]
    np.testing.assert_array_equal(threefry(key, (words[1], words[2])), expected)


choose = jax.jit(sampling.choose, static_argnames="implementation")
some_options = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from([1e-30, 0.5, 2.0]),
        "top_k": st.sampled_from([1, 5, 1000]),
        "top_p": st.sampled_from([0.0, 0.6, 0.95]),
        "min_p": st.sampled_from([0.1, 1.0]),
        "repetition_penalty": st.sampled_from([0.7, 3.0]),
        "presence_penalty": st.sampled_from([-1.0, 2.0]),
    },
)


@pytest.mark.parametrize(
    ("implementation", "examples"), [("xla", 40), ("portable", 40), ("interpret", 8)]
)
def test_each_visited_node_chooses_as_its_own_text_demands(implementation, examples):
    @settings(max_examples=examples)
    @given(st.tuples(some_options, some_options), st.integers(0, 2**32 - 1))
    def check(options, seed):
        check_choices(implementation, options, seed)

    check()


def check_choices(implementation, options, seed):
    """Rows have their own options. With "interpret" all nodes choose, and otherwise the walk's."""
    random, nodes, vocabulary = np.random.default_rng(seed), 9, 150
    logits = random.normal(size=(2, nodes, vocabulary)).astype(np.float32)
    logits[..., -3:] += 5  # Three tokens are likely, so drafts are accepted and tokens repeat.
    parents = [[-1, 0, 0, 0, 1, 2, 3, 3, 7]] * 2
    drafts, text = (random.integers(147, 150, (2, n)) for n in (nodes, 8))
    tree = core.Tree(*map(jnp.array, (drafts, parents, [9, 7])))
    history = sampling.History(*map(jnp.array, (text, [1, 2], [2, 3])))
    rows = [core.Sampler.create([seed], logprobs=True, **row) for row in options]
    sampler = jax.tree.map(lambda *row: np.concatenate(row), *rows)
    stop = core.Stop.create(vocabulary, 99, eos_token_id=[149], min_new_tokens=2, batch=2)
    choices = choose(sampler, stop, history, tree, logits, implementation)
    path = jax.jit(core.accept)(tree, choices.tokens)
    chosen, logprobs = (np.asarray(jax.jit(pick)(array, path.nodes)) for array in choices)

    for row, given_options in enumerate(options):
        prompt, reply = text[row, : row + 1].tolist(), [int(text[row, row + 1])]
        penalties = {k: v for k, v in given_options.items() if k.endswith("penalty")}
        filters = {k: v for k, v in given_options.items() if k not in penalties}
        for depth, node in enumerate(path.nodes[row].tolist()[: int(path.length[row])]):
            scores = slow.penalised(logits[row, node], prompt, reply, **penalties)
            scores[149] -= np.inf if len(reply) < 2 else 0
            if "temperature" in filters:
                position = jnp.array([[len(prompt) + len(reply)]])
                noise = sampling.gumbel_noise(rows[row].seed, position, vocabulary)[0, 0]
                with np.errstate(divide="ignore"):
                    scores = np.log(slow.filtered(scores, **filters)) + np.asarray(noise)
            assert chosen[row, depth] == scores.argmax()
            expected = slow.log_softmax(logits[row, node])[scores.argmax()]
            assert logprobs[row, depth] == pytest.approx(expected, abs=1e-4)
            reply.append(int(scores.argmax()))
