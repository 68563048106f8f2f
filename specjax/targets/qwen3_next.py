"""Qwen3-Next: Qwen3.5's layers, with fused linear projections and experts in most layers or all."""

from pallas_kernels import Routing
from specjax.layers.basic import MLPConfig
from specjax.layers.experts import ExpertsConfig
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig
from specjax.targets.qwen3_5 import read_layers

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}


def read_config(config: Settings) -> DecoderConfig:
    config = config.with_defaults(_DEFAULTS)
    experts, dense = (
        config.integer("num_experts", 512, least=0),
        config.sequence("mlp_only_layers", int),
    )
    period = config.integer("decoder_sparse_step", 1)

    def mlp(index: int) -> MLPConfig | ExpertsConfig:
        if not experts or index in dense or (index + 1) % period:
            return MLPConfig(config.integer("intermediate_size", 5632))
        router = Routing(
            experts=experts,
            active=config.integer("num_experts_per_tok", 10),
            renormalize=config.flag("norm_topk_prob", True),
            shared_gate=True,
        )
        return ExpertsConfig(
            router=router,
            width=config.integer("moe_intermediate_size", 512),
            shared_width=config.integer("shared_expert_intermediate_size", 512),
        )

    layers = read_layers(config, mlp, interleaved=True)
    tied = config.flag("tie_word_embeddings", False)
    return DecoderConfig(config.integer("vocab_size"), layers, tied)
