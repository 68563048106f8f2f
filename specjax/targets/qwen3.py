"""Qwen3, dense: Llama's layer with a norm on each query and key head."""

from specjax.layers.block import read_blocks, read_qwen_types
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_config(config: Settings) -> DecoderConfig:
    config = config.with_values({"mlp_bias": None})  # transformers reads it only for Llama.
    layer_types = read_qwen_types(config)
    blocks = read_blocks(config, layer_types, head_size=128, max_positions=32768, head_norms=True)
    tied = config.flag("tie_word_embeddings", False)
    return DecoderConfig(config.integer("vocab_size"), blocks, tied)
