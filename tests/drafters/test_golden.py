"""The rounds, trees and logits of the authors' own implementations."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import core
from specjax.data import read_prompts
from tests.support import slow
from tests.support.core import prefilled
from tests.support.thorough import THOROUGH


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "golden/expected.json").read_text())["targets"]["qwen3"]


@pytest.fixture(scope="module")
def target(shared):
    return specjax.load(shared / "golden/qwen3", None, dtype="float32")


@jax.jit
def first_round(drafter, target, state, anchor):
    """The first tree, and what the reference recorded on the way to it."""
    arguments = state.draft, target, state.cache.length, anchor
    logits, states = drafter.draft_logits(*arguments), drafter._block(*arguments, drafter._modes(1))
    found = {f"{drafter.kind}_logits": logits if drafter.kind == "mfd" else logits[0]}
    if drafter.kind == "mfd":
        found["mfd_gate_log_prior"] = drafter.log_prior(states)[0]
    if drafter.kind == "ubtree":
        hidden, norm = states[:, 0, 1:], drafter.norm.operand
        tokens, table = drafter.selector.transitions(target, anchor, hidden, norm, logits, 32)
        found |= {"ubtree_candidates": tokens[0], "ubtree_log_probs": table[0]}
    return drafter.propose(state.draft, target, state.cache, anchor), found


def by_token(arrays):
    """Neighbouring candidates can nearly tie, so their table is compared in the order of ids."""
    if "ubtree_candidates" not in arrays:
        return arrays
    order = np.argsort(arrays["ubtree_candidates"])
    table = np.take_along_axis(np.asarray(arrays["ubtree_log_probs"]), order[:, None], 2)
    table = np.take_along_axis(table, np.roll(order, 1, axis=0)[:, :, None], 1)
    tokens = np.sort(arrays["ubtree_candidates"])
    return arrays | {"ubtree_candidates": tokens, "ubtree_log_probs": table}


@pytest.mark.parametrize(
    "method",
    ["dflash", "ddtree_b15", "ddtree_b63", "mfd_b15", "mfd_b63", "ubtree_b15_w4", "ubtree_b63_w12"],
)
def test_round_for_round(shared, expected, target, method):
    settings = expected["methods"][method]
    shape = {"nodes": settings["budget"]} if "budget" in settings else {"width": 1}
    if method == "ubtree_b15_w4":  # The other's width is that of its config.json.
        shape["width"] = settings["width"]
    engine = target.with_drafter(shared / "golden" / settings["drafter"], **shape)
    recorded = np.load(shared / "golden/first_round.npz")
    request = core.Sampler.create(), core.Stop.create(320, 64)
    for index, case in enumerate(expected["cases"]):
        prompt, reference = case["prompt_ids"], case["methods"][method]
        assert engine.encode(case["messages"]) == prompt
        reply = engine.generate(case["messages"], max_new_tokens=64, eos_token_id=[])
        assert reply.tokens == case["output_ids"]
        assert reply.rounds == reference["rounds"]
        if method.endswith(("b15", "w4")):  # Its logits are those of the larger tree.
            continue

        prompts = jnp.array([prompt + [0] * (128 - len(prompt))]), jnp.array([len(prompt)])
        state = prefilled(engine.target, engine.drafter, *request, *prompts, capacity=128)
        tree, found = first_round(engine.drafter, engine.target, state, jnp.array(reply.tokens[:1]))
        assert set(slow.paths_of(tree)) == set(map(tuple, reference["first_tree"]))
        found["target_logits"] = target.logits(prompt)[-1]
        wanted = by_token({name: recorded[f"qwen3.{index}.{name}"] for name in found})
        for name, array in by_token(found).items():
            np.testing.assert_allclose(array, wanted[name], atol=1e-3, err_msg=name)


@THOROUGH
def test_twenty_long_replies_equal_plain_decoding(shared, target):
    prompts = [row.prompt for row in read_prompts(shared / "prompts/eval/gsm8k.jsonl")][:20]
    options = {"max_new_tokens": 256, "eos_token_id": []}
    expected = [reply.tokens for reply in target.generate_many(prompts, **options)]
    for drafter in ("lookup", shared / "golden/qwen3-dflash"):
        replies = target.with_drafter(drafter, nodes=15).generate_many(prompts, **options)
        assert [reply.tokens for reply in replies] == expected
        assert np.mean([reply.tokens_per_round for reply in replies]) > 1.2
