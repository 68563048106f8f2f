"""EAGLE-3's checkpoints in the layouts of its authors, of SpecForge and of speculators.

The first two are a Llama's `config.json` with more keys. speculators nests the layer's settings.
"""

import dataclasses
from typing import Any

from specjax.checkpoints.files import Checkpoint
from specjax.drafters.base import (
    EMBEDDING,
    HEAD,
    Layout,
    check_target,
    check_vocabulary,
    read_mapping,
)
from specjax.drafters.stepwise.base import StepConfig
from specjax.layers.block import (
    SLIDING,
    BlockConfig,
    read_blocks,
    read_layer_types,
)
from specjax.layers.rope import read_rotated_share
from specjax.settings import Settings
from specjax.targets import DecoderConfig

LAYER = "midlayer"
_ALGORITHM, _NESTED = "speculators_model_type", "transformer_layer_config"
_COLUMNS, _TAPS, _SECTION = "draft_vocab_size", "eagle_aux_hidden_state_layer_ids", "eagle_config"
_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM")
_EARLIER = ("LlamaForCausalLMEagle", "EagleLlamaForCausalLM", "EAGLEModel")
_NORMS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
# Settings of other engines, each with the value at which it changes nothing.
_NEUTRAL = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
    "logit_scale": 1,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "is_neox_style": True,
    "qkv_bias": False,
    "kv_lora_rank": None,
}
_FOR_TRAINING = ("verifier_lm_head.weight", "verifier_norm.weight")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagleConfig(StepConfig):
    norm_before_fc: bool  # one norm over the joined taps
    fc_norm: bool  # a norm for each tap
    norm_before_residual: bool  # The residual stream starts from the normed hidden state.
    norm_output: bool  # The next pass takes this one's output after the final norm.
    own_embedding: bool = False


def is_eagle(config: Settings) -> bool:
    """Of any generation, so that the earlier ones are refused by name."""
    if _ALGORITHM in config:
        return "eagle" in str(config.get(_ALGORITHM))
    names = config.sequence("architectures", str)
    # The authors keep the target's architecture.
    is_small = _COLUMNS in config or config.get("num_hidden_layers") == 1
    return any("eagle" in n.lower() or (is_small and n.endswith("ForCausalLM")) for n in names)


def read_eagle_fields(config: Settings, target: DecoderConfig) -> dict[str, Any]:
    """The fields that `EagleConfig` adds, with `layers` and `taps`."""
    _check_generation(config)
    section = config.section(_SECTION)
    if unknown := section.others({_TAPS, *_NORMS, *_NEUTRAL}):
        raise config.error(f"{_SECTION} has unsupported settings: {unknown}.")
    own, layer = config.merged(section.without(_TAPS)), _layer_settings(config)
    for key, neutral in _NEUTRAL.items():
        own.require(key, neutral)
        layer.require(key, neutral)
    width = {"target_hidden_size": own.get("target_hidden_size", layer.integer("hidden_size"))}
    check_target(own.with_values(width), target_hidden_size=target.hidden_size)
    check_vocabulary(layer, target.vocab_size)
    norms = {key: own.flag(key, False) for key in _NORMS}
    if norms["norm_before_fc"] and norms["fc_norm"]:
        raise config.error("norm_before_fc and fc_norm exclude each other. Remove one.")
    has_head_norms = _ALGORITHM in config and layer.get("model_type", "qwen3") == "qwen3"
    block = _read_layer(layer, target, head_norms=has_head_norms)
    return norms | {"layers": (block,), "taps": _read_taps(config, len(target.layers))}


def read_eagle_layout(checkpoint: Checkpoint, config: Settings, target: DecoderConfig) -> Layout:
    """A table that is not stored is the target's, which must then be as wide as the drafter."""
    stored = {
        name.replace("layers.0.", f"{LAYER}."): tensor
        for name, tensor in checkpoint.tensors().items()
        if name not in _FOR_TRAINING
    }
    size, hidden = target.vocab_size, _layer_settings(config).integer("hidden_size")
    config = config.with_defaults({_COLUMNS: 32_000 if _ALGORITHM in config else size})
    columns, d2t, t2d = config.integer(_COLUMNS), stored.pop("d2t", None), stored.pop("t2d", None)
    # With the whole vocabulary, the authors' class leaves `t2d` unfilled.
    vocabulary = read_mapping(config, d2t, None if columns == size else t2d, size)
    borrowable = {EMBEDDING: True, HEAD: vocabulary is None}
    tables = {
        name: (rows, hidden)
        for name, rows in ((EMBEDDING, size), (HEAD, columns))
        if name in stored or hidden != target.hidden_size or not borrowable[name]
    }
    return Layout(config, stored, tables=tables, vocabulary=vocabulary)


def _check_generation(config: Settings) -> None:
    if _ALGORITHM in config:
        if config.get(_ALGORITHM) != "eagle":
            return config.require(_ALGORITHM, "eagle3")
    else:
        names = set(config.sequence("architectures", str))
        if others := {n for n in names if "eagle" in n.lower()} - {*_ARCHITECTURES, *_EARLIER}:
            raise config.error(
                f"{min(others)} is not a supported drafter. Use an EAGLE-3 checkpoint in the "
                "layout of its authors, SpecForge or speculators."
            )
        if names & {*_ARCHITECTURES} or (_COLUMNS in config and not names & {*_EARLIER}):
            return None
    raise config.error(
        "this looks like an EAGLE-1 or EAGLE-2 drafter, which is not supported. Use an EAGLE-3 "
        "checkpoint, or lookup."
    )


def _layer_settings(config: Settings) -> Settings:
    if _ALGORITHM not in config:
        return config
    layer = config.section(_NESTED)
    if not layer.values:
        raise config.error(f"{_NESTED} is missing. Restore the file from the original checkpoint.")
    layer.require("model_type", "llama", "qwen3")
    # Of ropes for several types of layer, speculators always takes this one.
    if sliding := layer.section("rope_parameters").get(SLIDING):
        return layer.with_values({"rope_parameters": sliding})
    return layer


def _read_layer(layer: Settings, target: DecoderConfig, *, head_norms: bool) -> BlockConfig:
    layer.require("num_hidden_layers", 1)
    if "layer_types" not in layer:
        layer.require("use_sliding_window", False)
    types = read_layer_types(layer)
    # Trainers turn whole heads whatever this says, and engines do not.
    if (share := read_rotated_share(layer, types[0], 1)) != 1:
        raise layer.error(f"partial_rotary_factor = {share} is not supported, only 1.")
    even_share = layer.integer("hidden_size") // layer.integer("num_attention_heads")
    head_size = 128 if head_norms else even_share
    (block,) = read_blocks(
        layer, types, head_size=head_size, max_positions=2048, head_norms=head_norms
    )
    ropes = (layer.section(key) for key in ("rope_scaling", "rope_parameters"))
    is_dynamic = any(rope.get("rope_type", rope.get("type")) == "dynamic" for rope in ropes)
    if is_dynamic and block.attention.rope.max_positions < target.max_positions:
        raise layer.error(
            "rope type 'dynamic' is not supported beyond the drafter's max_position_embeddings, "
            f"and the target's texts may have {target.max_positions} tokens. Use another drafter."
        )
    return block


def _read_taps(config: Settings, layers: int) -> tuple[int, ...]:
    """The layers whose outputs it reads, counted from 0. Every engine joins them in rising order.

    The authors, speculators and vLLM number a state by the layer that it enters. SpecForge's
    `eagle_config` numbers it by the layer that it leaves, but others write that section too: their
    lists are known by starting at 2, as SGLang assumes, or by naming a layer past the last.
    """
    stated, shift = config.sequence(_TAPS, int), 1
    if not stated and (stated := config.section(_SECTION).sequence(_TAPS, int)):
        shift = int(min(stated) == 2 or max(stated) == layers)
    numbers = stated or (2, layers // 2, layers - 3)
    taps = sorted({number - shift for number in numbers})
    if len(taps) < len(numbers) or taps[0] < 0 or taps[-1] >= layers:
        raise config.error(
            f"{_TAPS} is {list(numbers)}{'' if stated else ' by default'}, but must name different "
            f"layers of the target, from {shift} to {layers - 1 + shift}. Use a drafter trained "
            "for this target."
        )
    return tuple(taps)
