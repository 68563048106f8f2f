"""Gemma 4's settings as layers, for its text model and for its assistant."""

import dataclasses

from pallas_kernels import Routing
from specjax.layers.attention import AttentionConfig
from specjax.layers.basic import MLPConfig
from specjax.layers.block import FULL, SLIDING, read_attention, read_kinds, read_layer_count
from specjax.layers.experts import ExpertsConfig
from specjax.layers.sandwich import SandwichConfig
from specjax.settings import Settings

DEFAULTS = {
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_key_value_heads": 4,
    "sliding_window": 512,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}


def read_layers(config: Settings) -> list[SandwichConfig]:
    """Every layer's configuration, before any of them share keys and values."""
    config = config.with_defaults(DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", "vision")
    config.require("attn_logit_softcapping", None)
    count = read_layer_count(config)
    usual = [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    # transformers makes the last layer a full one, whatever the list says.
    types = [*read_kinds(config, "layer_types", usual, (FULL, SLIDING))[:-1], FULL]
    return [
        SandwichConfig(
            hidden_size=config.integer("hidden_size"),
            attention=_read_attention(config.with_values(own), kind),
            mlp=MLPConfig(config.integer("intermediate_size"), gelu=True),
            eps=config.number("rms_norm_eps", 1e-6),
            experts=_read_experts(config) if config.flag("enable_moe_block", False) else None,
            input_size=config.integer("hidden_size_per_layer_input", least=0),
        )
        for kind, own in zip(types, _per_layer_settings(config, types), strict=True)
    ]


def donors(blocks: list[SandwichConfig]) -> dict[int | None, int]:
    """For each window, or None, the last layer that has it and keeps keys and values."""
    layers = enumerate(block.attention for block in blocks)
    return {attention.window: index for index, attention in layers if attention.donor is None}


def borrow(
    config: Settings, block: SandwichConfig, lenders: list[SandwichConfig], donor: int
) -> SandwichConfig:
    """Make a layer attend to the keys and values of `lenders[donor]`."""
    own, lent = block.attention, lenders[donor].attention
    if (own.kv_heads, own.head_size) != (lent.kv_heads, lent.head_size):
        raise config.error(
            f"a layer with {own.kv_heads} key-value heads of size {own.head_size} cannot read "
            f"those of layer {donor}, which has {lent.kv_heads} of size {lent.head_size}."
        )
    width = block.mlp.width * (1 + config.flag("use_double_wide_mlp", False))
    return dataclasses.replace(
        block,
        attention=dataclasses.replace(own, donor=donor),
        mlp=dataclasses.replace(block.mlp, width=width),
    )


def _per_layer_settings(config: Settings, types: list[str]) -> list[dict[str, int]]:
    """The releases name the full layers' sizes, and newer exports list each layer's."""
    if "per_layer_config" not in config:
        full = {"head_dim": config.integer("global_head_dim", 512)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config.integer("num_global_key_value_heads")
        return [full if kind == FULL else {} for kind in types]
    listed, settings = config.section("per_layer_config"), [{} for _ in types]
    for key in listed.values:
        if not str(key).isdecimal() or int(key) >= len(types):
            raise config.error(f"per_layer_config names layer {key!r} of {len(types)} layers.")
        own = listed.section(key)
        if unknown := {name for name in own.values if own.get(name)} - _PER_LAYER_KEYS:
            raise config.error(f"per_layer_config cannot set {', '.join(sorted(unknown))}.")
        settings[int(key)] = {name: own.integer(name) for name in _PER_LAYER_KEYS if name in own}
    return settings


def _read_attention(config: Settings, kind: str) -> AttentionConfig:
    attention = read_attention(config, kind, head_size=256, max_positions=131072, head_norms=True)
    keys_as_values = kind == FULL and config.flag("attention_k_eq_v", False)
    return dataclasses.replace(attention, scale=1.0, value_norm=True, keys_as_values=keys_as_values)


def _read_experts(config: Settings) -> ExpertsConfig:
    config = config.with_aliases({"expert_intermediate_size": "moe_intermediate_size"})
    count, active = config.integer("num_experts"), config.integer("top_k_experts")
    if active > count:
        raise config.error(f"top_k_experts is {active}, and there are only {count} experts.")
    return ExpertsConfig(Routing(count, active), config.integer("moe_intermediate_size"))
