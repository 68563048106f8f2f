"""Planted faults are found and placed, and rounding is not taken for one."""

import copy
import dataclasses
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.core import Tree
from specjax.serving.options import Options
from specjax.targets import Decoder
from tests.parity.conftest import PROMPTS, failed, named
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.thorough import THOROUGH, thorough

DTYPES = pytest.mark.parametrize("dtype", ["float32", thorough("bfloat16")])
LOGITS, TREES = ("transformers", "logits"), ("plain decoding", "logits in trees")


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


@pytest.mark.parametrize("dtype", [thorough("float32"), "bfloat16"])
def test_without_a_fault_drafted_decoding_passes(engines, saved, dtype):
    found = engines(dtype).compare(saved, samples=64, batch_size=1)
    assert found.passed, found
    assert (found.first_divergence, found.notes) == (None, [])
    assert found.tokens_per_round > 1.2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("tensor", "part", "steps", "stage"),
    [
        thorough("model.layers.2.mlp.down_proj", ..., (1e-3, 0.08), "layer 2"),
        thorough("model.layers.0.self_attn.v_proj", 5, (0.01, -2), "layer 0"),
        ("model.layers.3.mlp.up_proj", (7, 7), (0.05, 30), "layer 3"),
        thorough("model.embed_tokens", ord("W"), (1e-3, 0.02), "embedding"),
        thorough("lm_head", 100, (1e-3, 0.2), "head"),
    ],
)
def test_a_fault_in_a_weight(folder, saved, dtype, tensor, part, steps, stage):
    def scale(tensors):
        name, step = f"{tensor}.weight", steps[dtype == "bfloat16"]
        weight = tensors[name].astype(np.float32)
        weight[part] *= 1 + step
        # A tensor of another type compiles anew, but bfloat16 cannot hold a small step.
        tensors[name] = weight if abs(step) < 0.02 else weight.astype(tensors[name].dtype)

    edit_tensors(folder, scale)
    found = specjax.load(folder, None, dtype=dtype).compare(saved, samples=0)
    assert LOGITS in failed(found)
    assert {against for against, _ in failed(found)} == {"transformers"}
    assert found.first_divergence == stage
    assert tensor in found.notes[0]


@pytest.mark.parametrize(("dtype", "theta"), [("float32", 10_010), thorough("bfloat16", 12_000)])
def test_a_fault_in_the_rope(folder, saved, dtype, theta):
    edit_json(folder / "config.json", rope_theta=theta)
    found = specjax.load(folder, None, dtype=dtype).compare(saved, samples=0)
    assert LOGITS in failed(found)
    assert found.first_divergence == "layer 0"


class WrongMask(Decoder):
    """Each fault leaves chains as they are. `fault` is traced, so that all share their programs."""

    FAULTS = "none", "causal", "siblings", "one stray key", "positions"

    def __call__(self, tree, cache, taps=()):
        right, depths, index = tree.ancestors(), tree.depths(), jnp.arange(tree.tokens.shape[1])
        earlier = (index < index[:, None]) & tree.live()[..., None]
        siblings = earlier & (tree.parents[:, :, None] == tree.parents[:, None])
        is_late_fork = (index[:, None] >= 24) & (depths != index)[..., None]
        masks = [right | earlier, right | siblings, right | earlier & is_late_fork & (index == 16)]
        mask = jnp.stack([right, *masks, right])[self.fault]
        places = jnp.where(self.fault == 4, index * tree.live(), depths)

        class WrongTree(Tree):
            def ancestors(self):
                return mask

            def depths(self):
                return places

        return super().__call__(WrongTree(*tree), cache, taps)


@DTYPES
@pytest.mark.parametrize(
    "fault",
    ["none", thorough("causal"), thorough("siblings"), "one stray key", thorough("positions")],
)
def test_a_fault_in_the_tree_mask_even_if_no_draft_is_accepted(engines, saved, dtype, fault):
    engine, is_planted = engines(dtype, None), fault != "none"
    target = copy.copy(engine.target)
    object.__setattr__(target, "__class__", WrongMask)
    target.fault = jnp.int32(WrongMask.FAULTS.index(fault))
    faulty = specjax.Engine(engine.model._replace(target=target), engine.drafter)
    alone = faulty.compare("plain", PROMPTS, max_new_tokens=24, samples=0)
    for found in (faulty.compare(saved, samples=0), alone):
        assert failed(found) == ({TREES} if is_planted else set())
        assert found.first_divergence == ("layer 0" if is_planted else None)


@pytest.fixture
def misread(monkeypatch):
    """Makes the loop run with other options than those asked for."""
    for_loop = Options.for_loop

    def plant(change):
        def wrong(options, *arguments):
            return for_loop(dataclasses.replace(options, **change(options)), *arguments)

        monkeypatch.setattr(Options, "for_loop", wrong)

    return plant


@DTYPES
def test_a_wrong_temperature_fails_the_distribution(engines, misread, dtype):
    misread(lambda options: {"temperature": 2 * options.temperature})
    asked = {"max_new_tokens": 2, "temperature": 1, "samples": 128, "batch_size": 1}
    found = engines(dtype, None).compare("plain", PROMPTS, **asked)
    assert {name for _, name in failed(found)} == {"seeded samples", "sampled distribution"}
    assert found.first_divergence is None


@THOROUGH
@pytest.mark.parametrize(
    "change",
    [
        lambda options: {"temperature": 1.03 * options.temperature},
        lambda options: {"top_k": options.top_k and options.top_k + 1},
        lambda options: {"presence_penalty": 0},
    ],
)
def test_a_slight_fault_in_the_sampler_fails_the_seeded_samples(engines, misread, change):
    misread(change)
    found = engines("bfloat16").compare("plain", PROMPTS, max_new_tokens=2, batch_size=1)
    assert ("plain decoding", "seeded samples") in failed(found)


def test_the_margin_tells_a_tie_from_a_fault(engines, saved, folder, misread):
    """Another token gets nearly the row of a reply's token, so bfloat16 cannot tell them apart."""
    tokens = engines("float32", None).generate(PROMPTS[1], max_new_tokens=8).tokens
    token = next(token for token in tokens if token)

    def add_a_twin(tensors):
        tensors["lm_head.weight"] = head = tensors["lm_head.weight"].astype(np.float32)
        head[0] = head[token] * (1 - 5e-4)

    edit_tensors(folder, add_a_twin)
    found = specjax.load(folder, None, dtype="bfloat16").compare(
        prompts=PROMPTS[1:], max_new_tokens=8, samples=0
    )
    check = named(found, "greedy tokens")
    tie = check.differences[0]
    assert found.passed, found
    assert (tie.position, tie.token, tie.expected) == (tokens.index(token), 0, token)
    assert (tie.kind, check.figures["tokens"]) == ("tie", 8)
    assert 0 < tie.margin < 5e-3

    misread(lambda options: {"repetition_penalty": 2.0})
    found = engines("bfloat16").compare(saved, samples=0)
    assert failed(found) == {("transformers", "greedy tokens")}
    assert named(found, "greedy tokens").differences[-1].kind == "fault"


@THOROUGH
def test_text_past_an_end_token_is_a_fault(engines, folder, misread):
    tokens = engines("float32", None).generate(PROMPTS[1], max_new_tokens=3).tokens
    edit_json(folder / "generation_config.json", eos_token_id=tokens[-1])
    engine, asked = specjax.load(folder, None, dtype="float32"), {"samples": 0, "max_new_tokens": 8}
    assert engine.compare(prompts=PROMPTS[1:], **asked).passed
    misread(lambda options: {"eos_token_id": ()})
    found = engine.compare(prompts=PROMPTS[1:], **asked)
    assert failed(found) == {("transformers", "greedy tokens")}
    assert "for the end: fault" in str(found)


def test_a_weight_that_is_not_a_number_is_a_mismatch(folder, saved):
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill(np.nan))
    found = specjax.load(folder, None, dtype="float32").compare(saved, samples=8, batch_size=1)
    assert found.first_divergence == "layer 1"
    assert found.to_dict()["checks"][0]["figures"]["largest_error"] is None


def test_another_engine_may_differ_in_its_dtype_but_not_in_a_weight(engines, folder):
    engine, asked = engines("bfloat16"), {"max_new_tokens": 8, "samples": 0}
    assert engine.compare(engines("float32", None), PROMPTS, **asked).passed
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill(0))
    other = specjax.load(folder, None, dtype="float32")
    assert engine.compare(other, PROMPTS, **asked).first_divergence == "layer 1"
