"""Tiny hybrid and MoE checkpoints, written by transformers."""

import copy

import pytest

from tests.support.checkpoints import write_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 264,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "eos_token_id": None,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
QWEN3_5 = {
    **SIZES,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
        **{"mrope_section": [3, 3, 2], "mrope_interleaved": True},
    },
}
LING = {
    **SIZES,
    **EXPERTS,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "layer_group_size": 2,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
    "n_group": 4,
    "topk_group": 2,
    "rope_theta": 100.0,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
MODELS = {
    "qwen3_5": ("qwen3_5", {"text_config": QWEN3_5, "tie_word_embeddings": True}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {
            "text_config": {
                **QWEN3_5,
                **EXPERTS,
                "shared_expert_intermediate_size": 40,
                "attention_bias": True,
                "rope_parameters": {**QWEN3_5["rope_parameters"], **YARN},
            }
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {
            **SIZES,
            **EXPERTS,
            **{"head_dim": 16, "decoder_sparse_step": 2},
            **{"use_sliding_window": True, "sliding_window": 24},
        },
    ),
    "ling": (
        "bailing_hybrid",
        {
            **LING,
            "q_lora_rank": 20,
            "expert_swiglu_limit_list": [0, 0.5],
            "share_expert_swiglu_limit_list": [0, 0.8],
        },
    ),
    "ling with plain queries": (
        "bailing_hybrid",
        {
            **LING,
            **{"kda_safe_gate": False, "short_conv_kernel_size": 3, "num_shared_experts": 2},
            "rope_parameters": {**YARN, "rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 0.7},
        },
    ),
}


def random_model(name):
    """Every norm, bias and decay is far from its initial value, and some heads forget slowly."""
    family, settings = copy.deepcopy(MODELS[name])
    torch.manual_seed(0)
    if "text_config" in settings:
        config = transformers.AutoConfig.for_model(family, vision_config=VISION, **settings)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.state_dict().items():
        noise = torch.randn_like(weight)
        if key.endswith("A_log"):
            weight.copy_(torch.linspace(-0.5, 0.7, len(weight)))
        elif key.endswith("dt_bias"):
            weight.copy_(torch.linspace(-7, 1, len(weight)) + 0.3 * noise)
        elif "conv1d" in key:
            weight.copy_(0.5 * noise)
        else:
            weight.copy_(0.15 * noise + 0.5 * ("norm" in key))
    return model.eval()


def write_hybrid(folder, name):
    model = random_model(name)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model
