"""The families of targets. A new one is a file with `read_config` and a line in `_FAMILIES`."""

import re

from specjax.checkpoints.quantization import check_quantization
from specjax.checkpoints.weights import Weights
from specjax.settings import Settings
from specjax.targets import (
    gemma4,
    gemma4_unified,
    ling3,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from specjax.targets.decoder import Decoder, DecoderConfig

__all__ = ["Decoder", "DecoderConfig", "build_target", "read_target_config"]

# model_type: the classes that checkpoints name, and the reader.
_FAMILIES = {
    "llama": (["LlamaForCausalLM"], llama.read_config),
    "mistral": (["MistralForCausalLM"], mistral.read_config),
    "smollm3": (["SmolLM3ForCausalLM"], smollm3.read_config),
    "qwen2": (["Qwen2ForCausalLM"], qwen2.read_config),
    "qwen3": (["Qwen3ForCausalLM"], qwen3.read_config),
    "qwen3_moe": (["Qwen3MoeForCausalLM"], qwen3_moe.read_config),
    "qwen3_next": (["Qwen3NextForCausalLM"], qwen3_next.read_config),
    "qwen3_5": (
        ["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"],
        qwen3_5.read_dense_config,
    ),
    "qwen3_5_moe": (
        ["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"],
        qwen3_5.read_moe_config,
    ),
    "gemma4": (["Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"], gemma4.read_config),
    "gemma4_unified": (
        ["Gemma4UnifiedForConditionalGeneration", "Gemma4UnifiedForCausalLM"],
        gemma4_unified.read_config,
    ),
    # Ling 2 has this type too, and is told apart by its class.
    "bailing_hybrid": (["BailingMoeV3ForCausalLM", "BailingHybridForCausalLM"], ling3.read_config),
}


def read_target_config(config: Settings) -> DecoderConfig:
    """Read a target's `config.json`, refusing whatever is not implemented."""
    is_head = config.get("model_type") == "qwen3_5_mtp"
    if is_head or "dflash_config" in config or "backbone_hidden_size" in config:
        raise config.error("this is a drafter. Pass it as `drafter`, and its model as the target.")
    text = _language_model(config) if "text_config" in config else config
    model_type, named = str(text.get("model_type")), text.sequence("architectures", str)
    architectures, read = _FAMILIES.get(model_type.removesuffix("_text"), ([], None))
    if read is None or not all(_is_one_of(name, architectures) for name in named):
        supported = ", ".join(f"{kind} ({names[0]})" for kind, (names, _) in _FAMILIES.items())
        found = f"{model_type} ({', '.join(named)})" if named else model_type
        raise config.error(f"the architecture {found} is not supported. Choose from {supported}.")
    check_quantization(config)
    decoder = read(text)
    text.require("is_causal", True)  # With false, transformers lets any family's tokens see ahead.
    return decoder


def build_target(config: Settings, weights: Weights) -> Decoder:
    return Decoder(weights, read_target_config(config))


def _is_one_of(name: str, architectures: list[str]) -> bool:
    """Also under a wrapper's name, such as FSDPQwen3ForCausalLM, or saved without its head."""
    stems = "|".join(known.partition("For")[0] for known in architectures)
    kinds = "ForCausalLM(WithValueHead)?|ForConditionalGeneration|(Text)?Model"
    return bool(re.search(f"({stems})({kinds})$", name, re.IGNORECASE))


def _language_model(wrapper: Settings) -> Settings:
    """Either level may tie the head. If a head is stored all the same, loading prefers it."""
    text, tie = wrapper.section("text_config"), "tie_word_embeddings"
    stated = [level.flag(tie, False) for level in (wrapper, text) if tie in level]
    tied = any(stated) if stated else None  # which leaves it to the family's default
    shared = {key: wrapper.get(key) for key in ("model_type", "architectures")}
    # The nulls stay, since a null window is not an absent one.
    return text.with_values({**text.with_defaults(shared).values, tie: tied})
