"""A tiny checkpoint of each family of targets, written without PyTorch, which is slow to import."""

import numpy as np
from safetensors.numpy import save_file

from specjax.checkpoints.weights import Inventory
from specjax.drafters.checkpoint import drafter_config
from specjax.drafters.kinds import tensor_shapes
from specjax.settings import Settings
from specjax.targets import Decoder, read_target_config
from tests.support.checkpoints import TARGET, write_json, write_tokenizer

SIZES = {k: v for k, v in TARGET.items() if k not in ("architectures", "rope_theta")}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 40}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
CONFIGS = {
    "llama": SIZES
    | {"model_type": "llama", "num_hidden_layers": 1, "tie_word_embeddings": True}
    | {"attention_bias": True, "mlp_bias": True}
    # Eight devices divide none of these sizes.
    | {"num_attention_heads": 12, "num_key_value_heads": 6, "intermediate_size": 36}
    | {"vocab_size": 262},
    "qwen3_moe": SIZES | EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 1},
    "qwen3_5_moe": SIZES
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 40}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "ling": SIZES
    | EXPERTS
    | {"model_type": "bailing_hybrid", "layer_group_size": 2, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 8, "n_group": 4, "topk_group": 2, "q_lora_rank": 20}
    | {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 20}
    | {"expert_swiglu_limit_list": [0, 0.5], "share_expert_swiglu_limit_list": [0, 0.8]},
    "gemma4": SIZES
    | {"model_type": "gemma4_text", "num_hidden_layers": 3, "num_kv_shared_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
    | {"sliding_window": 4, "global_head_dim": 32, "final_logit_softcapping": 3.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 264}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 24},
}
STEP_DRAFTERS = {
    "qwen3_5_moe": CONFIGS["qwen3_5_moe"] | {"model_type": "qwen3_5_mtp"},
    "gemma4": {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": SIZES["hidden_size"],
        # With fewer heads than the target, it is cut into fewer pieces than the cache it reads.
        "text_config": CONFIGS["gemma4"]
        | {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
        | {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
    },
}
SEPARATE_EXPERTS = {"ling": ["model.layers.1.mlp.experts.0.up_proj.weight"]}


def write_family(folder, name):
    wanted = Inventory(SEPARATE_EXPERTS.get(name, ()))
    Decoder(wanted, read_target_config(Settings(CONFIGS[name], name)))
    _write(folder, CONFIGS[name], wanted.shapes)
    write_json(folder / "generation_config.json", {"eos_token_id": []})
    write_tokenizer(folder)
    return folder


def write_step_drafter(folder, family):
    """The family's token-by-token drafter."""
    target = read_target_config(Settings(CONFIGS[family], family))
    config = drafter_config(Settings(STEP_DRAFTERS[family], "drafter"), target)
    _write(folder, STEP_DRAFTERS[family], tensor_shapes(config))
    return folder


def _write(folder, config, shapes):
    random, tensors = np.random.default_rng(0), {}
    for key, shape in shapes.items():
        noise = random.standard_normal(shape)
        values = 0.3 * noise + ("norm" in key) if len(shape) == 1 else noise * shape[-1] ** -0.5
        tensors[key] = values.astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", config)
