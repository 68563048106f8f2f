"""Drafters meet hybrid and MoE targets as they meet any other."""

import json
import math

import pytest

import specjax
from eval.common import shapes
from specjax import core
from specjax.drafters.checkpoint import drafter_config
from specjax.drafters.kinds import tensor_shapes
from specjax.settings import Settings
from specjax.targets import read_target_config
from specjax.training import estimate
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from tests.support.core import generate, new_tokens, padded, prefilled, rounds_of
from tests.support.thorough import THOROUGH

NEEDED = {"target": "t", "data": "d", "out": "o"}


def read(config):
    return read_target_config(Settings(config, "target"))


def test_qwen3_5_round_for_round(shared):
    """All cases in one batch. The methods share a drafter, and so a prefill."""
    expected = json.loads((shared / "golden/expected.json").read_text())["targets"]["qwen3_5"]
    plain, cases = specjax.load(shared / "golden/qwen3_5", None, dtype="float32"), expected["cases"]
    prompts, rows = [plain.encode(case["messages"]) for case in cases], range(len(cases))
    assert prompts == [case["prompt_ids"] for case in cases]
    request, first = (core.Sampler.create(rows), core.Stop.create(320, 64, batch=len(rows))), None
    for method in ("dflash", "ddtree_b15", "ddtree_b63"):
        settings = expected["methods"][method]
        shape = {"nodes": settings["budget"]} if "budget" in settings else {"width": 1}
        drafter = plain.with_drafter(shared / "golden" / settings["drafter"], **shape).drafter
        first = first or prefilled(plain.target, drafter, *request, *padded(prompts), capacity=256)
        state = generate(plain.target, drafter, *request, first)
        for row, case in enumerate(cases):
            assert new_tokens(state, row) == case["output_ids"]
            assert rounds_of(state, row) == case["methods"][method]["rounds"]


def test_the_released_ling_drafters_have_their_published_sizes(shared):
    path = shared / "model-configs/not-hub/Ling-3.0-flash-UBTree.fixture.json"
    flash = json.loads(path.read_text())
    taps = {"num_target_layers": 24, "target_layer_ids": [4, 8, 12, 16, 22]}
    tiny = flash | {
        **{"hidden_size": 1536, "intermediate_size": 4608},
        **{"num_attention_heads": 16, "num_key_value_heads": 16},
        "dflash_config": flash["dflash_config"] | taps,
    }
    for drafter, target, count in (
        (flash, shapes.LING_FLASH, 481_983_774),
        (tiny, shapes.LING_TINY, 183_127_326),
    ):
        config = drafter_config(Settings(drafter, "drafter"), read(target))
        assert (config.kind, config.width, config.depth) == ("ubtree", 12, 15)
        assert sum(map(math.prod, tensor_shapes(config).values())) == count
    other = flash | {"ubtree_config": flash["ubtree_config"] | {"architecture": "tucker"}}
    with pytest.raises(specjax.SpecjaxError, match="architecture = 'tucker'"):
        drafter_config(Settings(other, "drafter"), read(shapes.LING_FLASH))


@pytest.mark.parametrize(
    ("model", "released"),
    [
        ("QWEN3_5_4B", (32, 8, 128, 9216)),
        ("QWEN3_5_35B", (32, 4, 128, 6144)),
        ("LING_FLASH", (32, 32, 128, 6144)),
        ("LING_TINY", (16, 16, 128, 4608)),
    ],
)
@pytest.mark.cases(2)
def test_a_new_drafter_has_the_layers_of_the_released_one(model, released):
    target = read(getattr(shapes, model))
    block = make_plan(check_recipe(NEEDED), target, None, "gpu").drafter(target).layers[0]
    attention = block.attention
    assert (attention.heads, attention.kv_heads, attention.head_size, block.mlp.width) == released


@THOROUGH
def test_a_plan_counts_picked_experts_for_time_and_all_for_memory():
    sparse = read(shapes.QWEN3_30B)
    full = read(shapes.QWEN3_30B | {"num_experts_per_tok": 128})
    assert round(sparse.active_parameter_count() / 1e9, 2) == 3.35
    plans = [make_plan(check_recipe(NEEDED), target, None, "gpu") for target in (sparse, full)]
    assert plans[0].examples > 8 * plans[1].examples
    assert round(estimate.memory_needs(plans[0], sparse, "bfloat16")["target"] / 1e9) == 61
