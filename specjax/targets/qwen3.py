"""Qwen3, dense: Llama's layer with a norm on each query and key head."""

from specjax.layers.block import SLIDING, read_blocks, read_layer_types
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_config(config: Settings) -> DecoderConfig:
    config = config.with_values({"mlp_bias": None})  # transformers reads it only for Llama.
    slides = config.flag("use_sliding_window", False) and "sliding_window" in config
    first_sliding = config.integer("max_window_layers", 28, least=0) if slides else None
    layer_types = read_layer_types(config, first_sliding)
    if SLIDING in layer_types and not slides:
        raise config.error("sliding layers need use_sliding_window and sliding_window to be set.")
    blocks = read_blocks(config, layer_types, head_size=128, max_positions=32768, head_norms=True)
    tied = config.flag("tie_word_embeddings", False)
    return DecoderConfig(config.integer("vocab_size"), blocks, tied)
