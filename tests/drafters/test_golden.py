"""The rounds, trees and logits of the authors' own implementations."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import core
from specjax.data import read_prompts
from specjax.drafters import DFlash
from tests.support import slow
from tests.support.core import prefilled


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "golden/expected.json").read_text())["targets"]["qwen3"]


@pytest.fixture(scope="module")
def target(shared):
    return specjax.load(shared / "golden/qwen3", None, dtype="float32")


@pytest.mark.parametrize("method", ["dflash", "ddtree_b15", "ddtree_b63"])
def test_round_for_round(shared, expected, target, method):
    settings = expected["methods"][method]
    shape = {"nodes": settings["budget"]} if "budget" in settings else {"width": 1}
    engine = target.with_drafter(shared / "golden" / settings["drafter"], **shape)
    first_round = np.load(shared / "golden/first_round.npz")
    request = core.Sampler.create(), core.Stop.create(320, 64)
    for index, case in enumerate(expected["cases"]):
        prompt, reference = case["prompt_ids"], case["methods"][method]
        assert engine.encode(case["messages"]) == prompt
        reply = engine.generate(case["messages"], max_new_tokens=64, eos_token_id=[])
        assert reply.tokens == case["output_ids"]
        assert reply.rounds == reference["rounds"]

        prompts = jnp.array([prompt + [0] * (128 - len(prompt))]), jnp.array([len(prompt)])
        state = prefilled(engine.target, engine.drafter, *request, *prompts, capacity=128)
        models, anchor = (engine.drafter, state.draft, engine.target), jnp.array(reply.tokens[:1])
        tree = jax.jit(DFlash.propose)(*models, state.cache, anchor)
        assert set(slow.paths_of(tree)) == set(map(tuple, reference["first_tree"]))
        logits = jax.jit(DFlash.draft_logits)(*models, state.cache.length, anchor)[0]
        np.testing.assert_allclose(logits, first_round[f"qwen3.{index}.dflash_logits"], atol=1e-3)
        wanted = first_round[f"qwen3.{index}.target_logits"]
        np.testing.assert_allclose(engine.logits(prompt)[-1], wanted, atol=1e-3)


def test_fault_11_twenty_long_replies_equal_plain_decoding(shared, target):
    prompts = [row.prompt for row in read_prompts(shared / "prompts/eval/gsm8k.jsonl")][:20]
    options = {"max_new_tokens": 256, "eos_token_id": []}
    expected = [reply.tokens for reply in target.generate_many(prompts, **options)]
    for drafter in ("lookup", shared / "golden/qwen3-dflash"):
        replies = target.with_drafter(drafter, nodes=15).generate_many(prompts, **options)
        assert [reply.tokens for reply in replies] == expected
        assert np.mean([reply.tokens_per_round for reply in replies]) > 1.2
