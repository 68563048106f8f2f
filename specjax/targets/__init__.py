"""The families of targets. A new one is a file with `read_config` and a line in `_FAMILIES`."""

from specjax.settings import Settings
from specjax.targets import llama, qwen3
from specjax.targets.decoder import Decoder, DecoderConfig
from specjax.weights import Weights

__all__ = ["Decoder", "DecoderConfig", "build_target", "read_target_config"]

# model_type: the class that checkpoints name, and the reader.
_FAMILIES = {
    "llama": ("LlamaForCausalLM", llama.read_config),
    "qwen3": ("Qwen3ForCausalLM", qwen3.read_config),
}


def read_target_config(config: Settings) -> DecoderConfig:
    """Read a target's `config.json`, refusing whatever is not implemented."""
    if "dflash_config" in config:
        raise config.error("this is a drafter. Pass it as `drafter`, and its model as the target.")
    text = config
    if "text_config" in config:
        shared = {key: config.get(key) for key in ("model_type", "tie_word_embeddings")}
        text = Settings({**shared, **config.section("text_config").values}, config.source)
    model_type, named = str(text.get("model_type")), text.sequence("architectures", str)
    architecture, read = _FAMILIES.get(model_type, (None, None))
    if read is None or set(named) - {architecture}:
        supported = ", ".join(f"{kind} ({name})" for kind, (name, _) in _FAMILIES.items())
        found = f"{model_type} ({', '.join(named)})" if named else model_type
        raise config.error(f"the architecture {found} is not supported. Choose from {supported}.")
    if "quantization_config" in config:
        method = config.section("quantization_config").get("quant_method", "an unnamed method")
        raise config.error(f"the model is quantised with {method}. Use its unquantised release.")
    return read(text)


def build_target(config: Settings, weights: Weights) -> Decoder:
    return Decoder(weights, read_target_config(config))
