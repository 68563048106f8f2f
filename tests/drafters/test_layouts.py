"""Every layout of one drafter reads the same, and what cannot be run as published is refused."""

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.drafters.checkpoint import DrafterFiles
from specjax.settings import Settings
from specjax.targets import read_target_config
from specjax.training.plan import make_plan
from specjax.training.recipe import check_recipe
from tests.support.checkpoints import DRAFTER, TARGET, write_json
from tests.support.published import (
    CONVOLUTIONS,
    DFLASH2_TENSORS,
    DSPARK_TENSORS,
    HIDDEN,
    LAYERS,
    MARKOV,
    NESTED,
    OWN_TABLES,
    REDUCED,
    REDUCED_TENSORS,
    flat,
    nested,
    speculators,
    write,
)

FOR = read_target_config(Settings(TARGET, "target"))
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
DFLASH2, DSPARK = nested("DFlash2DraftModel", **CONVOLUTIONS), nested("DSparkDraftModel", **MARKOV)
SMALL = speculators("dflash", draft_vocab_size=len(REDUCED))
MUSE = flat("MuseGlimmerAssistantModel", model_type="muse_glimmer_assistant", sliding_window=16)
MUSE_TENSORS = {
    **{"fc.weight": None, "encoder.fc.weight": (HIDDEN, 3 * HIDDEN)},
    **{"hidden_norm.weight": None, "encoder.output_norm_enc.weight": (HIDDEN,)},
}
MODES = {"mode_embed": (2, HIDDEN), "mode_gate.weight": (1, HIDDEN)}
SECTIONS = {
    **LAYERS,
    "architectures": ["DSparkDraftModel"],
    "attention_config": {"type": "gqa", "is_causal": None},
    "ffn_config": {"type": "dense"},
    "spec_config": {
        **{"schema_version": 1, "algorithm": "dspark", "block_size": 8, "shift_label": False},
        **NESTED,
        **MARKOV,
    },
}
RESAVED = {f"{k}.weight" if "codebook" in k else k: v for k, v in DFLASH2_TENSORS.items()}
SPECFORGE = {"projector_type": "dspark", "attention_mode": "gqa", "confidence_head_alpha": 1.0}


@pytest.fixture
def files(tmp_path):
    def opened(config, tensors=(), sliding=None):
        return DrafterFiles(write(tmp_path, config, tensors), FOR, sliding)

    return opened


@pytest.mark.parametrize(
    ("config", "tensors", "same"),
    [
        (speculators("dflash", {"model_type": "llama"}), {}, DRAFTER),
        (speculators("dflash", **SLIDING), {}, DRAFTER | SLIDING),
        (speculators("dflash2", **CONVOLUTIONS), DFLASH2_TENSORS, DFLASH2),
        (flat("DFlash2DraftModel", **CONVOLUTIONS), DFLASH2_TENSORS, DFLASH2),
        (speculators("dspark", **MARKOV, sample_from_anchor=True), DSPARK_TENSORS, DSPARK),
        (flat("Qwen3DSparkModel", **MARKOV, num_anchors=512), DSPARK_TENSORS, DSPARK),
        (nested("DFlashDraftModel", **MARKOV, **SPECFORGE), DSPARK_TENSORS, DSPARK),
        (SECTIONS, DSPARK_TENSORS, DSPARK),
    ],
)
def test_layouts_of_one_drafter_agree(files, caplog, config, tensors, same):
    assert files(config, tensors).config == files(same, tensors).config
    assert not caplog.records


def test_tensors_are_found_under_their_other_names(files):
    assert files(MUSE, MUSE_TENSORS).tensors["fc.weight"].name == "encoder.fc.weight"
    name = "candidate_selector.successor_codebook"
    assert files(DFLASH2, RESAVED).tensors[name].name == f"{name}.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "sliding", "layers"),
    [
        (DRAFTER | SLIDING, {}, None, [(16, True), (None, False)]),
        (DRAFTER | SLIDING, {}, "full", [(None, False), (None, False)]),
        (nested("DFlashDraftModel", use_swa=True, swa_window_size=9), {}, None, [(9, False)] * 2),
        (nested("DFlashDraftModel", num_modes=2) | SLIDING, MODES, None, [(None, False)] * 2),
        (
            nested("DFlashDraftModel", num_modes=2) | SLIDING,
            *(MODES, "causal", [(16, True), (None, False)]),
        ),
        (
            nested("DFlashDraftModel", num_modes=2) | SLIDING | {"is_causal": False},
            *(MODES, None, [(16, False), (None, False)]),
        ),
        (
            speculators("dflash", SLIDING, sliding_window_non_causal=False),
            *({}, None, [(16, True), (None, False)]),
        ),
        (
            speculators("dflash2", SLIDING, **CONVOLUTIONS),
            *(DFLASH2_TENSORS, None, [(16, False), (None, False)]),
        ),
        (MUSE, MUSE_TENSORS, None, [(17, False)] * 2),
        (MUSE | SLIDING, MUSE_TENSORS, "causal", [(16, True), (None, False)]),
    ],
)
def test_each_layers_window_and_causality(files, config, tensors, sliding, layers):
    read = files(config, tensors, sliding).config
    windows = [block.attention.window for block in read.layers]
    assert list(zip(windows, read.causal, strict=True)) == layers


def test_a_sliding_rule_needs_a_sliding_layer(files):
    with pytest.raises(SpecjaxError, match="no layer slides"):
        files(DRAFTER, sliding="full")


def test_an_unknown_setting_of_speculators_is_reported(files, caplog):
    files(speculators("dflash", norm_before_fc=True))
    assert "does not know: norm_before_fc." in caplog.text


def test_dspark_may_lack_both_heads(files):
    config = files(flat("Qwen3DSparkModel", markov_rank=0, enable_confidence_head=False)).config
    assert (config.kind, config.depth) == ("dspark", 8)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        (DFLASH2, DFLASH2_TENSORS | {"layers.1.mlp_conv.base_kernel": None}, "Missing.*1.mlp_conv"),
        (DFLASH2, DFLASH2_TENSORS | RESAVED, "Unexpected.*predecessor_codebook"),
        (DRAFTER, DFLASH2_TENSORS, "Unexpected.*candidate_selector"),
        (DSPARK, DSPARK_TENSORS | {"confidence_head.proj.bias": None}, "Missing.*proj.bias"),
        (DSPARK, DSPARK_TENSORS | {"markov_head.markov_w2.weight": None}, "Missing.*markov_w2"),
        (DRAFTER, DSPARK_TENSORS, "Unexpected.*confidence_head"),
        (MUSE, {}, "Missing.*encoder.fc.weight.*Unexpected.*fc.weight"),
        (DRAFTER, {"embed_tokens.weight": (260, HIDDEN)}, r"embed_tokens.weight is \[260, 48\]"),
        (SMALL, REDUCED_TENSORS | {"lm_head.weight": None}, "Missing tensors: lm_head.weight"),
        (SMALL, REDUCED_TENSORS | {"d2t": None}, "d2t is missing"),
        (SMALL, REDUCED_TENSORS | {"d2t": np.zeros(5, np.int64)}, r"d2t is I64 \[5\]"),
        (SMALL, REDUCED_TENSORS | {"d2t": REDUCED}, "does not name the target's tokens"),
        (SMALL, REDUCED_TENSORS | {"d2t": -2 * np.arange(53) + 99}, "rising order"),
        (SMALL, REDUCED_TENSORS | {"d2t": 0 * REDUCED}, "name different tokens"),
        (SMALL, REDUCED_TENSORS | {"t2d": np.ones(320, bool)}, r"t2d is BOOL \[320\]"),
        (speculators("mlp"), {}, "speculators_model_type = 'mlp'"),
        (speculators("dflash", aux_hidden_state_layer_ids=[0, 1, 2]), {}, "numbers from 1"),
        (speculators("dflash", aux_hidden_state_layer_ids=None), {}, "layer_ids is missing"),
        (speculators("dflash", target_hidden_size=64), {}, "target_hidden_size is 64"),
        (speculators("dspark", markov_head_type="rnn"), {}, "markov_head_type = 'rnn'"),
        (nested("DFlashDraftModel", projector_type="domino"), {}, "projector_type = 'domino'"),
        (nested("DSparkDraftModel", attention_mode="mla"), {}, "attention_mode = 'mla'"),
        (SECTIONS | {"ffn_config": {"type": "moe"}}, {}, "ffn_config: type = 'moe'"),
        (SECTIONS | {"attention_config": {"sinks": True}}, {}, "attention_config: sinks = True"),
        (flat("Gemma4DSparkModel", **MARKOV), {}, "Gemma4DSparkModel is not a supported"),
        (DRAFTER | {"is_neox_style": False}, {}, "is_neox_style = False"),
        (DRAFTER | {"logit_scale": 30}, {}, "logit_scale = 30"),
        (nested("DFlash2DraftModel", **CONVOLUTIONS | {"conv_group_size": 5}), {}, "must divide"),
        (nested("DFlash2DraftModel", **CONVOLUTIONS | {"conv_kernel_size": 9}), {}, "size is 9"),
    ],
)
def test_what_cannot_run_as_published_is_refused(files, config, tensors, cause):
    with pytest.raises(SpecjaxError, match=cause):
        files(config, tensors)


@pytest.mark.parametrize("name", ["mask_embedding.pt", "draft_vocabulary.json"])
def test_a_file_that_cannot_be_honoured_is_refused(files, tmp_path, name):
    write_json(tmp_path / name, {"format": 1, "token_ids": [1, 2]})
    with pytest.raises(SpecjaxError, match=name):
        files(SMALL, REDUCED_TENSORS)


def planned(init):
    return make_plan(check_recipe({"target": "t", "data": "d", "out": "o"}), FOR, init, "cpu")


def test_training_turns_a_speculators_drafter_into_dflashs_layout(files, caplog):
    init = files(SMALL, OWN_TABLES | REDUCED_TENSORS)
    assert init.vocabulary.tolist() == REDUCED.tolist()
    config = planned(init).config
    assert "embed_tokens.weight and lm_head.weight" in caplog.text
    assert config["num_target_layers"] == 4
    exported = files(config)
    assert exported.config == files(DRAFTER).config
    assert init.tensors.keys() == exported.tensors.keys()


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        (speculators("dflash", sample_from_anchor=True), {}, "sample_from_anchor"),
        (DFLASH2, DFLASH2_TENSORS, "init is a DFlash 2 drafter"),
    ],
)
def test_training_refuses_what_it_cannot_continue(files, config, tensors, cause):
    with pytest.raises(SpecjaxError, match=cause):
        planned(files(config, tensors))
