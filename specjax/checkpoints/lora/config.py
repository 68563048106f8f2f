"""An `adapter_config.json`. Whatever would change the arithmetic and is not read is refused."""

import math
import re
import reprlib
from typing import Any

from specjax.settings import Settings

MERGE_IT = "Merge the adapter with peft's merge_and_unload, and pass the saved model's folder."

_READ = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "modules_to_save"),
    "ensure_weight_tying",
)
# These steer only training, or say again what the tensors' names say.
_IDLE = (
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("layers_pattern", "modules_to_tie", "target_modules_to_tie", "megatron_core"),
    *("qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    *("lora_ga_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    "fan_in_fan_out",  # peft turns it off for linear layers.
)
# Others, such as PiSSA, OLoRA and LoftQ, rewrite the base's weights before training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class AdapterConfig:
    """A `module` is named as in the PyTorch model, without peft's wrappers."""

    def __init__(self, settings: Settings) -> None:
        _refuse_unsupported(settings)
        self.settings = settings
        base = settings.get("base_model_name_or_path")
        if not isinstance(base, str) or not base.strip():
            raise settings.error(
                "the adapter names no base model. Set base_model_name_or_path to the hub id or "
                "folder of the model that it was trained on."
            )
        self.base, self.revision = base, str(settings.get("revision", ""))
        self.is_dora = settings.flag("use_dora", False)
        self.has_bias = settings.flag("lora_bias", False)
        self.keeps_tie = settings.flag("ensure_weight_tying", False)
        if self.is_dora and self.has_bias:
            raise settings.error("peft has no use_dora with lora_bias. Restore the file.")

    def rank(self, module: str) -> int:
        holder, key = self._setting("r", "rank_pattern", module)
        return holder.integer(key, 8)

    def scale(self, module: str) -> float:
        """What the product of the module's two matrices is multiplied by."""
        holder, key = self._setting("lora_alpha", "alpha_pattern", module)
        alpha, rank = holder.get(key, 8), self.rank(module)
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise holder.error(f"{key} must be a number, not {reprlib.repr(alpha)}.")
        return alpha / (math.sqrt(rank) if self.settings.flag("use_rslora", False) else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would give this module a LoRA."""
        if self._selects("exclude_modules", module):
            return False
        named = self.settings.get("target_modules", "all-linear")
        if named != "all-linear" and not self._selects("target_modules", module):
            return False
        layers = self.settings.get("layers_to_transform", [])
        layers = layers if isinstance(layers, list) else [layers]
        index = re.search(r"\.(\d+)\.", module)
        return not layers or module in named or (index is not None and int(index[1]) in layers)

    def copies(self, module: str) -> bool:
        """Whether the module was trained as a copy, which shares no weight with another."""
        return module.endswith(self.settings.sequence("modules_to_save", str))

    def _selects(self, key: str, module: str) -> bool:
        if isinstance(pattern := self.settings.get(key), str):
            return self._matches(key, pattern, module)
        return any(f".{module}".endswith(f".{end}") for end in self.settings.sequence(key, str))

    def _setting(self, key: str, patterns: str, module: str) -> tuple[Settings, str]:
        """Where a module's value is: under the first pattern that ends its name, or else `key`."""
        section = self.settings.section(patterns)
        for pattern in section.values:
            if self._matches(patterns, rf"(?:.*\.)?(?:{pattern})", module):
                return section, pattern
        return self.settings, key

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise self.settings.error(f"{key} holds a bad pattern ({error}). Mend it.") from None


def _refuse_unsupported(settings: Settings) -> None:
    def refuse(key: str, remedy: str = MERGE_IT) -> Exception:
        return settings.error(
            f"{key} = {reprlib.repr(settings.get(key))} is not supported. {remedy}"
        )

    if settings.get("peft_type") != "LORA":
        raise refuse("peft_type", f"Only LORA loads. {MERGE_IT}")
    if settings.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise refuse("task_type", "Use an adapter that was trained for CAUSAL_LM.")
    start: Any = settings.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        raise refuse("init_lora_weights")
    if settings.get("alora_invocation_tokens"):
        raise refuse(
            "alora_invocation_tokens",
            "An activated LoRA acts on only some tokens and cannot be merged. Use a plain LoRA.",
        )
    # peft's other variants are all off while their key is empty, and so will later ones be.
    for key, value in settings.values.items():
        if value and key not in (*_READ, *_IDLE) and not key.startswith("unsloth"):
            raise refuse(key)
