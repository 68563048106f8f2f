"""Other projects' ways to describe a block drafter, translated to DFlash's own layout."""

import logging
from collections.abc import Collection
from typing import Any

from specjax.drafters.block.config import SLIDING_RULE
from specjax.layers.block import SLIDING
from specjax.settings import Settings

logger = logging.getLogger(__name__)

_DFLASH, _MUSE = "DFlashDraftModel", "muse_glimmer_assistant"
_ARCHITECTURES = {"dflash": _DFLASH, "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
# What speculators assumes of a key that is absent. DSpark's `sample_from_anchor` is not among them:
# checkpoints without it are older than the key, and were trained with it off.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "input_embedding_scale": None,
        "output_multiplier": None,
        "final_logit_softcapping": None,
    },
    "dspark": {
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
_SPECULATORS_KEYS = {
    *("speculators_model_type", "speculators_config", "speculators_version", "architectures"),
    *("transformer_layer_config", "aux_hidden_state_layer_ids", "sliding_window_non_causal"),
    *("auto_map", "dtype", "torch_dtype", "transformers_version", "model_type", "max_anchors"),
    *("tie_word_embeddings", "has_no_defaults_at_init"),
}
_LAYER_KEYS = (
    *("draft_vocab_size", "target_hidden_size"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
)


def translate(config: Settings) -> Settings:
    """The same drafter's settings, with its own at the top level or in `dflash_config`."""
    if "speculators_model_type" in config:
        return _from_speculators(config)
    if "spec_config" in config:
        return _from_specforge(config)
    return _from_muse(config) if config.get("model_type") == _MUSE else config


def stored_name(name: str, config: Settings, stored: Collection[str]) -> str:
    """What a checkpoint with this `config.json` and these tensors calls a tensor."""
    if config.get("model_type") == _MUSE:
        names = {
            "fc.weight": "encoder.fc.weight",
            "hidden_norm.weight": "encoder.output_norm_enc.weight",
        }
        return names.get(name, name)
    # DFlash 2's codebooks gain the suffix when its PyTorch class saves them again.
    is_resaved = name.endswith("_codebook") and f"{name}.weight" in stored
    return f"{name}.weight" if is_resaved else name


def _from_speculators(config: Settings) -> Settings:
    config.require("speculators_model_type", *_ARCHITECTURES)
    algorithm = config.get("speculators_model_type")
    for key in ("transformer_layer_config", "aux_hidden_state_layer_ids"):
        if not config.get(key):
            raise config.error(f"{key} is missing. Restore the file from the original checkpoint.")
    inputs = config.sequence("aux_hidden_state_layer_ids", int)
    if min(inputs) < 1:
        raise config.error(
            f"aux_hidden_state_layer_ids is {list(inputs)}, but only the layers' outputs can be "
            "read, which it numbers from 1. Use another drafter."
        )
    defaults = {"block_size": 8, "mask_token_id": None, **_SPECULATORS_DEFAULTS[algorithm]}
    draft = {key: config.get(key, default) for key, default in defaults.items()}
    draft["target_layer_ids"] = [index - 1 for index in inputs]
    draft["sample_from_anchor"] = config.flag("sample_from_anchor", False)
    # Its full layers see the whole block whatever this says.
    if config.flag("sliding_window_non_causal", algorithm == "dflash2"):
        draft["causal"] = False
    if unknown := config.others({*_SPECULATORS_KEYS, *_LAYER_KEYS, *draft}):
        logger.warning(
            "%s has settings that specjax does not know: %s. If they change the drafter's "
            "arithmetic, fewer drafts will be accepted.",
            *(config.source, unknown),
        )
    outer = Settings({key: config.get(key) for key in _LAYER_KEYS}, config.source)
    return _renamed(config.section("transformer_layer_config").merged(outer), algorithm, draft)


def _from_specforge(config: Settings) -> Settings:
    """SpecForge's sectioned layout. Its other one is DFlash's."""
    draft = config.section("dflash_config").merged(config.section("spec_config"))
    draft.require("schema_version", 1)
    draft.require("algorithm", *_ARCHITECTURES)
    sections = {
        "attention_config": ("gqa", "mha"),
        "residual_config": ("standard",),
        "ffn_config": ("dense",),
    }
    for name, types in sections.items():
        section = Settings(config.section(name).values, f"{config.source}, {name}")
        section.require("type", *types)
        for key in section.values.keys() - {"type", "is_causal"}:
            section.require(key, None)
    causal = {"is_causal": config.section("attention_config").get("is_causal")}
    layers = _without(config.merged(Settings(causal, config.source)), "spec_config", *sections)
    own = _without(draft, "schema_version", "algorithm")
    return _renamed(layers, draft.get("algorithm", "dflash"), dict(own.values))


def _from_muse(config: Settings) -> Settings:
    """transformers' layout, in which layers slide unless it says otherwise."""
    defaults = {"rms_norm_eps": 1e-5, "sliding_window": 2048, "is_causal": False}
    values = {**config.values, **{key: config.get(key, value) for key, value in defaults.items()}}
    if "rope_theta" not in config and "rope_theta" not in config.section("rope_parameters"):
        values["rope_theta"] = 500_000.0
    types = config.sequence("layer_types", str)
    if not types or SLIDING in types:
        values[SLIDING_RULE] = "window"
    return _renamed(Settings(values, config.source), "dflash", {} if types else {"use_swa": True})


def _renamed(layers: Settings, algorithm: str, draft: dict[str, Any]) -> Settings:
    """A drafter's layers are Qwen3's, whichever family's settings they were copied from."""
    names = {"architectures": [_ARCHITECTURES[algorithm]], "model_type": "qwen3"}
    own = {key: value for key, value in draft.items() if value is not None}
    return layers.with_values({**names, "dflash_config": own})


def _without(config: Settings, *keys: str) -> Settings:
    return Settings({k: v for k, v in config.values.items() if k not in keys}, config.source)
