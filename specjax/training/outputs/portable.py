"""A block drafter's `config.json`, spelled so that other projects read what specjax reads."""

from collections.abc import Mapping
from typing import Any

from specjax.drafters import DFlash
from specjax.drafters.block.config import SLIDING_RULE, flattened
from specjax.drafters.kinds import kind_of
from specjax.layers.block import SLIDING, read_layer_types
from specjax.settings import Settings

# transformers fetches the class from the repository before the two hyphens, so no code is copied.
AUTO_MAP = {"AutoModel": "z-lab/Qwen3-8B-DFlash-b16--dflash.DFlashDraftModel"}


def portable(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same drafter, with each setting under every key that some reader takes it from."""
    settings = Settings(config, "config.json")
    kind, written = kind_of(settings), dict(config)
    if not issubclass(kind, DFlash):
        return written
    flat = flattened(settings)
    written |= _window(flat)
    if (causal := _causality(flat)) is not None:
        # SGLang reads only the first key, and older versions of vLLM only the second.
        written["is_causal"] = causal
        written["dflash_config"] = {**settings.section("dflash_config").values, "causal": causal}
    if theta := settings.section("rope_parameters").get("rope_theta"):
        written["rope_theta"] = theta  # z-lab pins transformers 4, which reads only this key.
    if kind is DFlash:  # That class would drop another kind's tensors, and draft without them.
        written["auto_map"] = AUTO_MAP
    return written


def _window(flat: Settings) -> dict[str, Any]:
    """SGLang and transformers know neither `use_swa` nor `swa_window_size`."""
    types = read_layer_types(flat)
    if flat.flag("use_swa", False) and SLIDING not in types:
        types = (SLIDING,) * len(types)
    if SLIDING not in types:
        return {}
    window = flat.get("swa_window_size", flat.get("sliding_window"))
    return {"layer_types": list(types), "sliding_window": window, "use_sliding_window": True}


def _causality(flat: Settings) -> bool | None:
    """Whether a slot sees only the slots up to itself. None if no single value says it."""
    if (stated := flat.get("is_causal", flat.get("causal"))) is not None:
        return stated
    sliding = {layer_type == SLIDING for layer_type in read_layer_types(flat)}
    if sliding == {False} and not flat.flag("use_swa", False):
        return False
    if SLIDING_RULE in flat or "num_modes" in flat:  # These have their own rule for windows.
        return None
    # With layers of both types, vLLM and SGLang make the sliding ones causal, as specjax does.
    return sliding.pop() if len(sliding) == 1 else None
