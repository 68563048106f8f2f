"""Ling-3.0: Kimi Delta Attention, latent attention, and experts that are picked by groups."""

import math

from pallas_kernels import Routing
from specjax.layers.basic import MLPConfig
from specjax.layers.block import FULL, read_hybrid_types, read_kinds, read_layer, read_mlp
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.layers.rope import read_rope
from specjax.settings import Settings
from specjax.targets.decoder import DecoderConfig

# transformers saves some settings under other names than the releases have.
_ALIASES = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_local_experts": "num_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "n_shared_experts": "num_shared_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
}
# The releases state these. Any other value is another architecture.
_FIXED = {
    **dict.fromkeys(("score_function", "scoring_func"), "sigmoid"),
    **dict.fromkeys(("no_kda_lora", "rope_interleave", "moe_router_enable_expert_bias"), True),
    **dict.fromkeys(("linear_silu", "use_qk_norm"), True),
    **dict.fromkeys(("attention_bias", "use_bias", "use_qkv_bias", "use_kda_lora"), False),
    **dict.fromkeys(("use_mla_nope", "use_nGPT", "value_norm", "up_proj_norm"), False),
    "scale_router_input": False,
    "topk_method": "noaux_tc",
    "gated_attention_proj_granularity_type": "head_wise",
    "group_norm_size": 1,
}


def read_config(config: Settings) -> DecoderConfig:
    config = config.with_aliases(_ALIASES)
    for key, value in _FIXED.items():
        config.require(key, value)
    types = read_hybrid_types(config, config.integer("layer_group_size", 6))
    linear = _read_delta(config)
    full = _read_latent(config, linear.key_size)
    blocks = tuple(
        read_layer(config, full if kind == FULL else linear, mlp, attention_name="attention")
        for kind, mlp in zip(types, _read_mlps(config, len(types)), strict=True)
    )
    # The built-in drafter is stored as further layers.
    drafting = min(config.integer("num_nextn_predict_layers", 1, least=0), len(types))
    return DecoderConfig(
        vocab_size=config.integer("vocab_size"),
        layers=blocks,
        tied_head=config.flag("tie_word_embeddings", False),
        embedding_name="word_embeddings",
        skipped=tuple(f"model.layers.{len(types) + index}." for index in range(drafting)),
    )


def _read_delta(config: Settings) -> DeltaConfig:
    heads = config.integer("num_attention_heads")
    config.require("linear_num_heads", heads)
    config.require("num_key_value_heads", heads)
    config.require("num_kv_heads_for_linear_attn", 0, heads)
    # In saving, transformers overwrites `head_dim` with the size of the rope.
    size = config.integer("linear_head_dim", config.integer("head_dim", 128))
    floor = config.get("kda_lower_bound", -5.0)
    if type(floor) not in (int, float) or not -math.inf < floor < 0:
        raise config.error(f"kda_lower_bound must be a negative number, not {floor!r}.")
    return DeltaConfig(
        key_heads=heads,
        heads=heads,
        key_size=size,
        value_size=size,
        taps=config.integer("short_conv_kernel_size", 4, least=2),
        per_channel=True,
        decay_floor=float(floor) if config.flag("kda_safe_gate", True) else None,
        gate="sigmoid",
    )


def _read_latent(config: Settings, linear_size: int) -> LatentConfig:
    turned = config.integer("qk_rope_head_dim", 64)
    if turned % 2 or turned > 1024:
        raise config.error(f"qk_rope_head_dim must be even and at most 1024, not {turned}.")
    config.require("rotary_dim", turned)
    limit = config.integer("max_position_embeddings", 262_144)
    return LatentConfig(
        heads=config.integer("num_attention_heads"),
        rank=config.integer("kv_lora_rank", 512),
        query_rank=config.integer("q_lora_rank") if "q_lora_rank" in config else None,
        plain_size=config.integer("qk_nope_head_dim", 128),
        value_size=config.integer("v_head_dim", 128),
        # The releases restate the rope's size as a share of the linear layers' heads.
        rope=read_rope(config, FULL, turned, limit, share=turned / linear_size, theta=6e6),
    )


def _read_mlps(config: Settings, count: int) -> list[MLPConfig | ExpertsConfig]:
    first_sparse = config.integer("first_k_dense_replace", 2, least=0)
    default = ["dense" if index < first_sparse else "sparse" for index in range(count)]
    kinds = read_kinds(config, "mlp_layer_types", default, ("dense", "sparse"))
    limits = _read_limits(config, "expert_swiglu_limit_list", count)
    shared_limits = _read_limits(config, "share_expert_swiglu_limit_list", count)

    def experts(index: int) -> ExpertsConfig:
        width = config.integer("moe_intermediate_size")
        shared_width = config.integer("moe_shared_expert_intermediate_size", width)
        router = Routing(
            experts=config.integer("num_experts"),
            active=config.integer("num_experts_per_tok", 8),
            renormalize=config.flag("norm_topk_prob", True),
            sigmoid=True,
            scale=config.number("routed_scaling_factor", 2.5),
            groups=config.integer("n_group", 8),
            groups_kept=config.integer("topk_group", 4),
        )
        return ExpertsConfig(
            router=router,
            width=width,
            limit=limits[index],
            shared_width=shared_width * config.integer("num_shared_experts", 1),
            shared_name="shared_experts",
            shared_limit=shared_limits[index],
        )

    return [read_mlp(config) if kind == "dense" else experts(i) for i, kind in enumerate(kinds)]


def _read_limits(config: Settings, key: str, count: int) -> list[float | None]:
    """A limit for each layer. Zero is none."""
    limits = config.get(key, [0] * count)
    if (
        not isinstance(limits, list)
        or len(limits) != count
        or not all(type(limit) in (int, float) and 0 <= limit < math.inf for limit in limits)
    ):
        raise config.error(f"{key} must hold a number, at least 0, for each of {count} layers.")
    return [float(limit) or None for limit in limits]
