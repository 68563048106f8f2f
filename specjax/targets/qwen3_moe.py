"""Qwen3-MoE: Qwen3's attention, with experts in most layers or all."""

from pallas_kernels import Routing
from specjax.layers.basic import MLPConfig
from specjax.layers.block import (
    FULL,
    SLIDING,
    read_attention,
    read_layer,
    read_layer_count,
    read_mlp,
)
from specjax.layers.experts import ExpertsConfig
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_config(config: Settings) -> DecoderConfig:
    # A window of null is none, and only an absent one takes the default.
    window = config.values.get("sliding_window", 4096)
    config = config.with_aliases({"num_local_experts": "num_experts"})
    config = config.with_values({"mlp_bias": None})  # transformers reads it only for Llama.
    config = config.with_defaults({"num_key_value_heads": 4, "sliding_window": window})
    slides = config.flag("use_sliding_window", False) and window is not None
    layer_type, count = SLIDING if slides else FULL, read_layer_count(config)
    config.require("layer_types", [layer_type] * count)
    attention = read_attention(
        config,
        layer_type,
        head_size=config.integer("hidden_size") // config.integer("num_attention_heads"),
        max_positions=32768,
        head_norms=True,
    )
    dense, period = (
        config.sequence("mlp_only_layers", int),
        config.integer("decoder_sparse_step", 1),
    )

    def mlp(index: int) -> MLPConfig | ExpertsConfig:
        if index in dense or (index + 1) % period:
            return read_mlp(config)
        router = Routing(
            experts=config.integer("num_experts"),
            active=config.integer("num_experts_per_tok", 8),
            renormalize=config.flag("norm_topk_prob", False),
        )
        return ExpertsConfig(router, config.integer("moe_intermediate_size"))

    blocks = tuple(read_layer(config, attention, mlp(index)) for index in range(count))
    tied = config.flag("tie_word_embeddings", False)
    return DecoderConfig(config.integer("vocab_size"), blocks, tied)
