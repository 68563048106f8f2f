"""Gemma 4's text model: dense, with experts, and the edge models."""

from specjax.layers.gemma import DEFAULTS, borrow, donors, read_layers
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig


def read_config(config: Settings) -> DecoderConfig:
    config = config.with_defaults(DEFAULTS)
    blocks, vocab_size = read_layers(config), config.integer("vocab_size")
    if blocks[0].input_size:
        config.require("vocab_size_per_layer_input", vocab_size)
    own = len(blocks) - config.integer("num_kv_shared_layers", 0, least=0)
    lenders = donors(blocks[: max(own, 0)])
    if {block.attention.window for block in blocks} - lenders.keys():
        raise config.error(
            f"num_kv_shared_layers is {len(blocks) - own} of {len(blocks)}, which leaves a type of "
            "layer with none to take its keys from."
        )
    shared = [borrow(config, b, blocks, lenders[b.attention.window]) for b in blocks[own:]]
    unused = [  # The releases store these for layers that never compute them.
        f"model.layers.{index}.self_attn.{name}."
        for index in range(own, len(blocks))
        for name in ("k_proj", "v_proj", "k_norm")
    ]
    capped = "final_logit_softcapping" in config
    return DecoderConfig(
        vocab_size=vocab_size,
        layers=(*blocks[:own], *shared),
        tied_head=config.flag("tie_word_embeddings", True),
        skipped=tuple(unused),
        names_end_of_turn=False,
        logit_cap=config.number("final_logit_softcapping") if capped else None,
        embedding_scale=blocks[0].hidden_size ** 0.5,
    )
