"""Llama and the models of its architecture, such as SmolLM2."""

from specjax.layers.block import FULL, read_blocks, read_layer_types
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_config(config: Settings) -> DecoderConfig:
    layer_types = read_layer_types(config)
    config.require("layer_types", [FULL] * len(layer_types))
    blocks = read_blocks(
        config,
        layer_types,
        head_size=config.integer("hidden_size") // config.integer("num_attention_heads"),
        max_positions=2048,
        head_norms=False,
    )
    tied = config.flag("tie_word_embeddings", False)
    return DecoderConfig(config.integer("vocab_size"), blocks, tied)
