"""What holds for every drafter, through each way of asking an engine."""

import pytest

import specjax
from specjax.evaluation.replay import record, replay
from tests.drafters.test_eagle import FEW, OPTIONS, PROMPT
from tests.support.checkpoints import write_drafter
from tests.support.eagle import write_eagle
from tests.support.kinds import MODES, SELECTOR, write_kind
from tests.support.thorough import thorough

PROMPTS = [PROMPT, [3], [5, 6, 7] * 4]
# From a new folder and the target's own, the arguments of `with_drafter`.
DRAFTERS = {
    "sibling": lambda new, own: {"drafter": [own, "lookup"], "quantize_drafter": "int4"},
    "eagle": lambda new, own: {"drafter": write_eagle(new, FEW)},
    "dflash": lambda new, own: {"drafter": [write_drafter(new), "lookup"]},
    "ubtree": lambda new, own: {"drafter": [write_kind(new, selector=SELECTOR), "lookup"]},
    "mfd": lambda new, own: {"drafter": [write_kind(new, MODES), "lookup"]},
    "lookup": lambda new, own: {"drafter": "lookup"},
}


@pytest.mark.parametrize("nodes", [12, thorough("auto")])
@pytest.mark.parametrize("name", ["sibling", *map(thorough, [*DRAFTERS][1:])])
def test_alone_in_a_batch_streamed_and_replayed(plain, tiny_folder, tmp_path, name, nodes):
    engine = plain.with_drafter(**DRAFTERS[name](tmp_path, tiny_folder), nodes=nodes)

    def alone(engine, **options):
        return [engine.generate(p, seed=i, **OPTIONS | options) for i, p in enumerate(PROMPTS)]

    def tokens(replies):
        return [reply.tokens for reply in replies]

    replies = engine.generate_many(PROMPTS, seed=0, **OPTIONS)
    assert tokens(replies) == tokens(alone(plain))
    for options in ({"temperature": 0}, {"temperature": 1.2, "top_k": 9, "presence_penalty": 0.5}):
        assert tokens(alone(engine, **options)) == tokens(alone(plain, **options))
    assert "".join(engine.stream(PROMPT, seed=0, **OPTIONS)) == replies[0].text
    if nodes != "auto":
        rounds = [reply.rounds for reply in replies]
        assert max(map(max, rounds)) > 1 and rounds == [reply.rounds for reply in alone(engine)]
        assert rounds == replay(engine, record(engine, PROMPTS, (0, 1, 2, 3), 0, **OPTIONS))


@pytest.mark.parametrize(
    ("dtype", "quantize", "given", "kind"),
    [
        ("bfloat16", None, None, "int8"),
        ("bfloat16", "int4", None, "int4"),
        ("bfloat16", "int4", "none", None),
        ("float32", None, None, None),
    ],
)
def test_a_sibling_is_quantised_where_that_is_faster(shared, dtype, quantize, given, kind):
    folder = shared / "golden/qwen3"
    engine = specjax.load(folder, folder, dtype=dtype, quantize=quantize, quantize_drafter=given)
    if engine.kernels in ("portable", "xla"):
        kind = None
    coding = engine.drafter.members[0].model.layers[0].mlp.down_proj.weight.get_value().coding
    assert (coding and coding.kind) == kind
    with pytest.raises(specjax.SpecjaxError, match="quantize_drafter would have no effect"):
        engine.with_drafter("lookup", quantize_drafter="int8")
