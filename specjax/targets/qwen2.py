"""Qwen2 and Qwen2.5: Llama's layer with biases on the queries, keys and values."""

from dataclasses import replace

from specjax.layers.block import fill_absent, read_blocks, read_qwen_types
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}


def read_config(config: Settings) -> DecoderConfig:
    # In transformers the biases are fixed, whatever these keys say.
    config = fill_absent(config, _DEFAULTS).with_values({"attention_bias": True, "mlp_bias": False})
    blocks = read_blocks(
        config,
        read_qwen_types(config),
        head_size=config.integer("hidden_size") // config.integer("num_attention_heads"),
        max_positions=32768,
        head_norms=False,
    )
    return DecoderConfig(
        vocab_size=config.integer("vocab_size"),
        layers=tuple(replace(b, attention=replace(b.attention, output_bias=False)) for b in blocks),
        tied_head=config.flag("tie_word_embeddings", False),
        # Some fine-tunes declare Llama's, and transformers overrules them.
        tokenizer_class="Qwen2Tokenizer",
    )
