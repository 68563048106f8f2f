"""A layer's configuration, and readers for the `config.json` keys that families share."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from specjax.layers.attention import AttentionConfig
from specjax.layers.basic import MLPConfig
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.layers.rope import USUAL_THETA, read_rope, read_rotated_share
from specjax.settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MAX_LAYERS = 1024
_Attention = TypeVar("_Attention", covariant=True)
_MLP = TypeVar("_MLP", covariant=True)


@dataclasses.dataclass(frozen=True)
class LayerConfig(Generic[_Attention, _MLP]):
    """The attention's tensors are stored under `attention_name`."""

    hidden_size: int
    attention: _Attention
    mlp: _MLP
    eps: float
    attention_name: str = "self_attn"
    norms_from_one: bool = False


AnyLayerConfig = LayerConfig[
    AttentionConfig | LatentConfig | DeltaConfig, MLPConfig | ExpertsConfig
]
BlockConfig = LayerConfig[AttentionConfig, MLPConfig]


def fill_absent(config: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Unlike `with_defaults`, this keeps a null, which for a window means that there is none."""
    return Settings({**defaults, **config.values}, config.source)


def read_layer_count(config: Settings) -> int:
    return config.integer("num_hidden_layers", limit=_MAX_LAYERS)


def read_kinds(
    config: Settings, key: str, default: Sequence[str], supported: Collection[str]
) -> tuple[str, ...]:
    """A list that names a kind for each layer."""
    kinds, count = config.sequence(key, str) or tuple(default), len(default)
    if len(kinds) != count:
        raise config.error(f"{key} has {len(kinds)} entries for {count} layers.")
    if unknown := set(kinds) - set(supported):
        choices = ", ".join(supported)
        raise config.error(f"layer type {min(unknown)!r} is not supported, only {choices}.")
    return kinds


def read_layer_types(config: Settings, first_sliding: int | None = None) -> tuple[str, ...]:
    """`layer_types`; without it, full attention below layer `first_sliding` or throughout."""
    count = read_layer_count(config)
    full = count if first_sliding is None else min(first_sliding, count)
    default = (FULL,) * full + (SLIDING,) * (count - full)
    return read_kinds(config, "layer_types", default, (FULL, SLIDING))


def has_window(config: Settings) -> bool:
    """In a family whose window is switched on by `use_sliding_window`."""
    return config.flag("use_sliding_window", False) and "sliding_window" in config


def check_window(config: Settings, layer_types: Sequence[str]) -> None:
    if SLIDING in layer_types and not has_window(config):
        raise config.error("sliding layers need use_sliding_window and sliding_window to be set.")


def read_qwen_types(config: Settings) -> tuple[str, ...]:
    """`layer_types`; without it, any window applies from layer `max_window_layers` on."""
    first = config.integer("max_window_layers", 28, least=0) if has_window(config) else None
    layer_types = read_layer_types(config, first)
    check_window(config, layer_types)
    return layer_types


def read_hybrid_types(config: Settings, period: int) -> tuple[str, ...]:
    """`layer_types`; without it, linear attention except in the last layer of every `period`."""
    default = [LINEAR if (i + 1) % period else FULL for i in range(read_layer_count(config))]
    types = read_kinds(config, "layer_types", default, (FULL, LINEAR))
    if FULL not in types:
        raise config.error(f"a model without any {FULL} layer is not supported.")
    return types


def read_attention(
    config: Settings,
    layer_type: str,
    *,
    head_size: int,
    max_positions: int,
    head_norms: bool,
    rotated_share: float | None = None,
    theta: float = USUAL_THETA,
) -> AttentionConfig:
    """The numbers are the family's defaults. Without `rotated_share`, RoPE covers whole heads."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", head_size)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} key-value heads.")
    if head_size % 2 or not 2 <= head_size <= 1024:
        raise config.error(f"head_dim must be even and at most 1024, not {head_size}.")
    share = read_rotated_share(config, layer_type, rotated_share) if rotated_share else 1
    turned = int(min(share, 2) * head_size)
    if turned % 2 or not 2 <= turned <= head_size:
        raise config.error(
            f"partial_rotary_factor = {share} must leave an even part of {head_size} channels."
        )
    max_positions = config.integer("max_position_embeddings", max_positions)
    return AttentionConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rope=read_rope(config, layer_type, turned, max_positions, share=share, theta=theta),
        window=config.integer("sliding_window") if layer_type == SLIDING else None,
        head_norms=head_norms,
        bias=config.flag("attention_bias", False),
    )


def read_gated_attention(config: Settings, *, has_experts: bool) -> AttentionConfig:
    """Qwen3.5's full attention, which its MTP head also uses."""
    config = config.with_defaults({"num_key_value_heads": 2 if has_experts else 4})
    config.require("attn_output_gate", True)
    attention = read_attention(
        config, FULL, head_size=256, max_positions=32768, head_norms=True, rotated_share=0.25
    )
    return dataclasses.replace(attention, gated=True, norms_from_one=True)


def read_mlp(config: Settings) -> MLPConfig:
    return MLPConfig(config.integer("intermediate_size"), config.flag("mlp_bias", False))


def read_layer(
    config: Settings, attention: _Attention, mlp: _MLP, **particulars: Any
) -> LayerConfig[_Attention, _MLP]:
    config.require("hidden_act", "silu", "swish")
    hidden, eps = config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6)
    return LayerConfig(hidden, attention, mlp, eps, **particulars)


def read_blocks(
    config: Settings,
    layer_types: Sequence[str],
    *,
    head_size: int,
    max_positions: int,
    head_norms: bool,
    theta: float = USUAL_THETA,
) -> tuple[BlockConfig, ...]:
    """Each layer's configuration. The numbers are the family's defaults."""

    def block(kind: str) -> BlockConfig:
        attention = read_attention(
            config,
            kind,
            head_size=head_size,
            max_positions=max_positions,
            head_norms=head_norms,
            theta=theta,
        )
        return read_layer(config, attention, read_mlp(config))

    blocks = {layer_type: block(layer_type) for layer_type in set(layer_types)}
    return tuple(blocks[layer_type] for layer_type in layer_types)
