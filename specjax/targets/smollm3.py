"""SmolLM3: Llama's layer, with no rope in every fourth."""

from dataclasses import replace

from specjax.layers.block import (
    FULL,
    SLIDING,
    BlockConfig,
    check_window,
    fill_absent,
    has_window,
    read_blocks,
    read_kinds,
    read_layer_count,
)
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


def read_config(config: Settings) -> DecoderConfig:
    config = fill_absent(config, _DEFAULTS)
    rotating = _read_rotating(config)
    usual = [SLIDING if has_window(config) and not rotates else FULL for rotates in rotating]
    layer_types = read_kinds(config, "layer_types", usual, (FULL, SLIDING))
    check_window(config, layer_types)
    blocks = read_blocks(
        config,
        layer_types,
        head_size=config.integer("hidden_size") // config.integer("num_attention_heads"),
        max_positions=32768,
        head_norms=False,
        theta=2e6,
    )
    pairs = zip(blocks, rotating, strict=True)
    layers = tuple(block if rotates else _without_rope(block) for block, rotates in pairs)
    tied = config.flag("tie_word_embeddings", True)
    return DecoderConfig(config.integer("vocab_size"), layers, tied)


def _read_rotating(config: Settings) -> list[bool]:
    """Despite its name, `no_rope_layers` holds 1 for each layer that has a rope."""
    count = read_layer_count(config)
    if "no_rope_layers" not in config:
        period = config.integer("no_rope_layer_interval", 4)
        return [(index + 1) % period != 0 for index in range(count)]
    listed = config.sequence("no_rope_layers", int)
    if len(listed) < count:
        raise config.error(f"no_rope_layers has {len(listed)} entries for {count} layers.")
    return [entry != 0 for entry in listed[:count]]


def _without_rope(block: BlockConfig) -> BlockConfig:
    return replace(block, attention=replace(block.attention, rope=block.attention.rope.stopped()))
