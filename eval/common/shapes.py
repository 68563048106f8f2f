"""The shapes of released models."""

QWEN3_4B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_hidden_layers": 36,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
QWEN3_5_4B = QWEN3_5 | {
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "tie_word_embeddings": True,
}
QWEN3_5_27B = QWEN3_5 | {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
}
QWEN3_5_35B = QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_experts": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_5_397B = QWEN3_5_35B | {
    "num_hidden_layers": 60,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_E4B = GEMMA4 | {
    "num_hidden_layers": 42,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "hidden_size_per_layer_input": 256,
}
GEMMA4_26B = GEMMA4 | {
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
LING_FLASH = {
    "model_type": "bailing_hybrid",
    "architectures": ["BailingMoeV3ForCausalLM"],
    "vocab_size": 157184,
    "num_hidden_layers": 42,
    "hidden_size": 2560,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_experts": 512,
    "moe_intermediate_size": 768,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "rotary_dim": 64,
}
LING_TINY = LING_FLASH | {
    "num_hidden_layers": 24,
    "hidden_size": 1536,
    "intermediate_size": 4608,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": 128,
    "moe_intermediate_size": 512,
    "layer_group_size": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 256,
}
