"""Gemma 4 12B's text model: Gemma 4's dense layers, with defaults of its own."""

from specjax.settings import Settings
from specjax.targets import gemma4
from specjax.targets.decoder import DecoderConfig

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
}
# transformers builds neither part for this family, whatever these keys say.
_ABSENT_PARTS = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}


def read_config(config: Settings) -> DecoderConfig:
    return gemma4.read_config(config.with_defaults(_DEFAULTS).with_values(_ABSENT_PARTS))
