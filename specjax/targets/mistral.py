"""Mistral: Llama's layer with an optional window."""

from specjax.layers.block import SLIDING, fill_absent, read_blocks, read_layer_types
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}


def read_config(config: Settings) -> DecoderConfig:
    # transformers builds no biases, whatever these keys say.
    config = fill_absent(config, _DEFAULTS).without("attention_bias", "mlp_bias")
    slides = "sliding_window" in config
    # Given `layer_types`, transformers builds its Ministral, which differs in nothing else.
    layer_types = read_layer_types(config, first_sliding=0 if slides else None)
    if SLIDING in layer_types and not slides:
        raise config.error("sliding layers need sliding_window to be set.")
    blocks = read_blocks(
        config,
        layer_types,
        head_size=config.integer("hidden_size") // config.integer("num_attention_heads"),
        max_positions=131072,
        head_norms=False,
    )
    return DecoderConfig(
        vocab_size=config.integer("vocab_size"),
        layers=blocks,
        tied_head=config.flag("tie_word_embeddings", False),
        # The releases declare Llama's, and transformers follows their tokenizer.json instead.
        tokenizer_class="TokenizersBackend",
    )
