"""Has peft put an adapter on transformers' model, unmerged, so that merging is compared too."""

import warnings
from pathlib import Path
from typing import Any

from specjax.errors import SpecjaxError
from specjax.settings import Settings

_PREFIX, _INNER = "base_model.model.model.", "language_model."


def require_peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise SpecjaxError(
            f"Comparing an adapter with transformers needs peft ({error}). Install it with `pip "
            "install peft`, which the extra specjax[compare] does too. Or use --against plain."
        ) from None
    return peft


def attach(model: Any, weights: Path, config: Settings) -> None:
    """Change `model` in place. `config` has the vocabulary that the adapter was trained with."""
    from safetensors.torch import load_file

    peft = require_peft()
    size = config.section("text_config").get("vocab_size", config.get("vocab_size"))
    if size and size != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
    # The adapter may have been trained with or without the family's multimodal wrapper.
    root = _PREFIX + _INNER * hasattr(model.base_model, "language_model")
    tensors = {_under(root, name): tensor for name, tensor in load_file(weights).items()}
    with warnings.catch_warnings(action="ignore"):  # They advise on training.
        wrapped = peft.PeftModel(model, peft.LoraConfig.from_pretrained(str(weights.parent)))
        report = peft.set_peft_model_state_dict(wrapped, tensors)
    read = (f"{root}layers.", f"{root}embed_tokens.", "base_model.model.lm_head.")
    if lost := [key for key in report.unexpected_keys if key.startswith(read) and ".lora_" in key]:
        raise ValueError(f"peft finds no place for {lost[0]}")


def _under(root: str, name: str) -> str:
    inner = name.removeprefix(_PREFIX)
    if inner.startswith((_INNER, "layers.", "embed_tokens", "norm.", "per_layer_")):
        return root + inner.removeprefix(_INNER)
    return name
