"""Qwen3.5 and the later models of its architecture: Gated DeltaNet layers, and gated attention."""

from collections.abc import Callable

from pallas_kernels import Routing
from specjax.layers.basic import MLPConfig
from specjax.layers.block import (
    FULL,
    LINEAR,
    AnyLayerConfig,
    read_gated_attention,
    read_hybrid_types,
    read_layer,
)
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_dense_config(config: Settings) -> DecoderConfig:
    return _read(config, MLPConfig(config.integer("intermediate_size")))


def read_moe_config(config: Settings) -> DecoderConfig:
    config.require("mlp_only_layers", [])
    config.require("decoder_sparse_step", 1)
    config.require("norm_topk_prob", True)
    experts = ExpertsConfig(
        router=Routing(
            config.integer("num_experts"),
            config.integer("num_experts_per_tok", 8),
            shared_gate=True,
        ),
        width=config.integer("moe_intermediate_size"),
        shared_width=config.integer("shared_expert_intermediate_size"),
    )
    return _read(config, experts)


def read_layers(
    config: Settings, mlp: Callable[[int], MLPConfig | ExpertsConfig], *, interleaved: bool = False
) -> tuple[AnyLayerConfig, ...]:
    """Each layer, with the `mlp` of its index. `interleaved` is that of `DeltaConfig`."""
    config.require("output_gate_type", "silu", "swish")
    full = read_gated_attention(config, has_experts=isinstance(mlp(0), ExpertsConfig))
    key_heads = config.integer("linear_num_key_heads", 16)
    heads = config.integer("linear_num_value_heads", 32)
    if heads % key_heads:
        raise config.error(f"{heads} linear value heads cannot share {key_heads} key heads.")
    linear = DeltaConfig(
        key_heads=key_heads,
        heads=heads,
        key_size=config.integer("linear_key_head_dim", 128),
        value_size=config.integer("linear_value_head_dim", 128),
        taps=config.integer("linear_conv_kernel_dim", 4, least=2),
        interleaved=interleaved,
    )

    def layer(index: int, kind: str) -> AnyLayerConfig:
        attention, name = {FULL: (full, "self_attn"), LINEAR: (linear, "linear_attn")}[kind]
        return read_layer(config, attention, mlp(index), norms_from_one=True, attention_name=name)

    types = read_hybrid_types(config, config.integer("full_attention_interval", 4))
    return tuple(layer(index, kind) for index, kind in enumerate(types))


def _read(config: Settings, mlp: MLPConfig | ExpertsConfig) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=config.integer("vocab_size"),
        layers=read_layers(config, lambda _: mlp),
        tied_head=config.flag("tie_word_embeddings", False),
        names_end_of_turn=False,
        # The releases declare Qwen2's, which cuts words at their combining marks.
        tokenizer_class="Qwen3_5Tokenizer",
    )
