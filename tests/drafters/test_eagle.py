"""EAGLE-3: its logits and rounds against a twin, each layout's taps, and what is refused."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from specjax import SpecjaxError, core
from specjax.drafters.checkpoint import DrafterFiles, drafter_config
from specjax.settings import Settings
from specjax.training.plan import make_plan
from specjax.training.recipe import Recipe
from tests.support import slow
from tests.support.checkpoints import edit_tensors
from tests.support.eagle import CASES, IDS, Case, Twin, write_eagle

RANDOM = np.random.default_rng(0)
TEXTS, TAPS = RANDOM.integers(0, 256, (2, 33)), RANDOM.standard_normal((2, 32, 144), np.float32)
LENGTHS, DRAFTS = np.array([29, 9]), [7, 200, 31, 5]
PROMPT = list(range(40, 61))
# A random drafter is often right if both it and the target are held to three tokens.
FEW = Case("authors", tokens=np.array([5, 70, 200]))
OPTIONS = {"max_new_tokens": 40, "temperature": 2.0, "eos_token_id": []}
OPTIONS["logit_bias"] = dict.fromkeys(FEW.tokens.tolist(), 100)


@jax.jit
def logits_after_two_chunks(drafter, target):
    texts, lengths = jnp.asarray(TEXTS), jnp.asarray(LENGTHS)

    def observe(state, start):
        tokens = jax.lax.dynamic_slice_in_dim(texts, start, 17, 1)
        taps = jax.lax.dynamic_slice_in_dim(TAPS, start, 16, 1)
        features, size = core.Features(0 * taps[..., :48], taps), jnp.clip(lengths - start, 0, 16)
        accepted = core.Accepted(tokens[:, :-1], tokens[:, 1:], features, 0 * size + start, size)
        return drafter.observe(state, target, accepted), None

    state, _ = jax.lax.scan(observe, drafter.init_state(2, 32), jnp.array([0, 16]))
    paths = jnp.array(
        [[text[length], *DRAFTS] for text, length in zip(TEXTS, LENGTHS, strict=True)]
    )
    return drafter.draft_path(state, target, core.Cache((), lengths), paths)[0]


@pytest.mark.parametrize("name", CASES)
def test_logits_are_the_twins(plain, tiny_folder, tmp_path, name):
    twin = Twin(CASES[name], write_eagle(tmp_path, CASES[name]), tiny_folder)
    drafter = plain.with_drafter(tmp_path, nodes=7).drafter
    assert drafter.taps == (0, 2, 3) and drafter.rewinds == ("sliding" not in name)
    found = logits_after_two_chunks(drafter, plain.target)
    for row, length in enumerate(LENGTHS):
        expected = twin.follow(TAPS[row, :length], TEXTS[row, : length + 1], DRAFTS)
        np.testing.assert_allclose(found[row], expected, atol=1e-4)


def slow_rounds(twin, tokens, taps, text, first, shape):
    """What each round emits of `text`, from the anchor at `first` on."""
    rounds, anchor = [], first
    while anchor < len(text) - 1:

        @functools.cache
        def after(path, anchor=anchor):
            logits = twin.follow(taps[:anchor], text[: anchor + 1], tokens[list(path)])
            return log_softmax(logits[-1])

        tree = {tuple(tokens[list(path)]) for path in slow.descent(after, *shape)}
        rest = text[anchor + 1 : -1]
        rounds.append(1 + sum(tuple(rest[: n + 1]) in tree for n in range(len(rest))))
        anchor += rounds[-1]
    return rounds


def test_rounds_are_the_twins_also_after_a_cached_prefix(plain, tiny_folder, tmp_path):
    twin = Twin(FEW, write_eagle(tmp_path, FEW), tiny_folder)
    engine = plain.with_drafter(tmp_path, nodes=24, width=6)
    prompts = [PROMPT, [*PROMPT[:19], 9, 8, 7]]
    replies = [engine.generate(prompt, seed=i, **OPTIONS) for i, prompt in enumerate(prompts)]
    assert [reply.cached_tokens for reply in replies] == [0, 18]

    run = jax.jit(lambda target, x: target(core.Tree.chain(x), target.init_cache(1, 64), (0, 2, 3)))
    for prompt, reply in zip(prompts, replies, strict=True):
        text = [*prompt, *reply.tokens]
        taps = np.asarray(run(plain.target, np.resize(text, (1, 64)))[0].taps[0])
        assert reply.rounds == slow_rounds(twin, FEW.tokens, taps, text, len(prompt), (8, 24, 6, 6))
        assert len(set(reply.rounds)) > 2


def read(config, target, layers=4):
    target = dataclasses.replace(target.config, layers=target.config.layers[:1] * layers)
    return drafter_config(Settings(config, "config.json"), target)


@pytest.mark.parametrize(
    ("layout", "own", "taps"),
    [
        ("authors", {IDS: None}, (1, 17, 32)),
        ("specforge", {"eagle_config": None}, (1, 17, 32)),
        ("speculators", {IDS: None}, (1, 17, 32)),
        ("speculators", {IDS: [33, 1, 18, 36]}, (0, 17, 32, 35)),
        ("specforge", {"eagle_config": {IDS: [1, 17, 33]}}, (1, 17, 33)),
        ("specforge", {"eagle_config": {IDS: [2, 18, 33]}}, (1, 17, 32)),
        ("specforge", {"eagle_config": {IDS: [24, 30, 36]}}, (23, 29, 35)),
        ("specforge", {"eagle_config": {IDS: [2, 18, 33]}, IDS: [3, 19, 34]}, (2, 18, 33)),
    ],
)
def test_each_layout_numbers_the_layers_in_its_own_way(plain, layout, own, taps):
    assert read(Case(layout, own).config, plain.target, 36).taps == taps


@pytest.mark.parametrize(
    ("layout", "own", "layer", "cause"),
    [
        ("authors", {"draft_vocab_size": None}, {}, "EAGLE-1 or EAGLE-2"),
        ("authors", {"architectures": ["EagleLlamaForCausalLM"]}, {}, "EAGLE-1 or EAGLE-2"),
        ("speculators", {"speculators_model_type": "eagle"}, {}, "EAGLE-1 or EAGLE-2"),
        ("speculators", {"speculators_model_type": "peagle"}, {}, "type = 'peagle'"),
        ("specforge", {"architectures": ["PEagleDraftModel"]}, {}, "PEagleDraftModel is not"),
        ("speculators", {"transformer_layer_config": None}, {}, "layer_config is missing"),
        ("speculators", {}, {"model_type": "gemma3"}, "model_type = 'gemma3'"),
        ("speculators", {}, {"num_hidden_layers": 2}, "num_hidden_layers = 2"),
        ("speculators", {"fc_norm": True, "norm_before_fc": True}, {}, "exclude each other"),
        ("speculators", {IDS: [0, 1, 2]}, {}, r"\[0, 1, 2\], but .* from 1 to 4"),
        ("specforge", {"eagle_config": {IDS: [1, 2, 5]}}, {}, "from 0 to 3"),
        ("authors", {IDS: None}, {}, r"\[2, 2, 1\] by default"),
        ("specforge", {"eagle_config": {"use_aux_hidden_state": False}}, {}, "state = False"),
        ("specforge", {"eagle_config": {"colour": 1}}, {}, "unsupported settings: colour"),
        ("authors", {"logit_scale": 2}, {}, "logit_scale = 2"),
        ("authors", {"use_sliding_window": True}, {}, "use_sliding_window = True"),
        ("authors", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor = 0.5"),
        ("authors", {"rope_scaling": {"type": "mrope"}}, {}, "'mrope' is not supported"),
        ("authors", {"rope_scaling": {"type": "dynamic"}}, {}, "'dynamic' is not supported"),
        ("authors", {"hidden_size": 32}, {}, "for another target.* is 32"),
        ("authors", {"vocab_size": 32000}, {}, "vocab_size is 32000"),
    ],
)
def test_what_cannot_run_as_published_is_refused(plain, layout, own, layer, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(Case(layout, own, layer).config, plain.target)


@pytest.mark.parametrize(
    ("name", "removed", "cause"),
    [
        ("authors", "d2t", "d2t is missing"),
        ("authors", "lm_head.weight", "Missing tensors: lm_head.weight"),
        ("specforge, narrow", "embed_tokens.weight", "Missing tensors: embed_tokens.weight"),
        ("speculators, 3.1", "input_norm.weight", "Missing tensors: input_norm.weight"),
    ],
)
def test_a_missing_tensor_is_named(plain, tmp_path, name, removed, cause):
    edit_tensors(write_eagle(tmp_path, CASES[name]), lambda tensors: tensors.pop(removed))
    with pytest.raises(SpecjaxError, match=cause):
        plain.with_drafter(tmp_path)


def test_a_pickle_is_refused(plain, tmp_path):
    (write_eagle(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SpecjaxError, match=r"pickled ones \(\.bin, \.pt\) are never read"):
        plain.with_drafter(tmp_path)


def test_an_unfilled_mapping_of_the_whole_vocabulary_is_ignored(plain, tmp_path):
    unfilled = {"d2t": np.zeros(264, np.int64), "t2d": np.zeros(264, bool)}
    write_eagle(tmp_path, Case("authors", tokens=np.arange(264)))
    edit_tensors(tmp_path, lambda tensors: tensors.update(unfilled))
    assert DrafterFiles(tmp_path, plain.target.config).vocabulary is None


@pytest.mark.parametrize("kind", [None, "mtp"])
def test_training_refuses_it(plain, tmp_path, kind):
    files = DrafterFiles(write_eagle(tmp_path), plain.target.config)
    recipe = Recipe(target="t", data=("d",), out="o", init=str(tmp_path), kind=kind)
    with pytest.raises(
        SpecjaxError, match="EAGLE-3 drafter, which specjax runs and does not train"
    ):
        make_plan(recipe, plain.target.config, files)
