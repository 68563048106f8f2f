"""Tiny checkpoints of the families that vary another's layers, written by transformers."""

import copy

from tests.support import gemma
from tests.support.checkpoints import write_tokenizer
from tests.support.hybrids import EXPERTS, QWEN3_5, SIZES, YARN, torch, transformers

DENSE = {**SIZES, "head_dim": 16, "bos_token_id": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
NEXT = {**QWEN3_5, **EXPERTS, "shared_expert_intermediate_size": 40}
NEXT["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
UNIFIED = gemma.text_settings(
    gemma.MODELS["dense"], {"final_logit_softcapping": 3.0, "pad_token_id": 256}
)
EMBEDDERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "mm_posemb_size": 4},
    "audio_config": {"audio_embed_dim": 8},
}
MODELS = {
    "qwen2": ("qwen2", {**DENSE, **WINDOW, "max_window_layers": 1}),
    "mistral": ("mistral", {**DENSE, "sliding_window": 8}),
    # YaRN also scales the channels, which a layer without a rope must not do.
    "smollm3": ("smollm3", {**DENSE, "no_rope_layer_interval": 2, "rope_parameters": YARN}),
    "qwen3_next": ("qwen3_next", NEXT),
    "gemma4_unified": ("gemma4_unified", {"text_config": UNIFIED, **EMBEDDERS}),
}
VARIANTS = {
    "mistral without a window": ("mistral", {**DENSE, "sliding_window": None}),
    "mistral with layer types": (
        "mistral",
        {**DENSE, "sliding_window": 8, "layer_types": [gemma.FULL, gemma.SLIDING]},
    ),
    "smollm3 with biases and a window": (
        "smollm3",
        {**DENSE, **WINDOW, "no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True},
    ),
    "qwen3_next with a dense layer": (
        "qwen3_next",
        {**NEXT, "mlp_only_layers": [0], "norm_topk_prob": False, "attention_bias": True},
    ),
    "gemma4_unified as text, with shared keys": (
        "gemma4_unified_text",
        gemma.text_settings(gemma.MODELS["edge"]),
    ),
}


def write_family(folder, name):
    """Returns the model as transformers reads it back."""
    family, settings = copy.deepcopy((MODELS | VARIANTS)[name])
    config = transformers.AutoConfig.for_model(family, **settings)
    model = gemma.randomise(transformers.AutoModelForCausalLM.from_config(config))
    for key, weight in model.state_dict().items():
        if key.endswith("dt_bias"):  # Some heads forget slowly.
            weight.copy_(torch.linspace(-7, 1, len(weight)))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)
