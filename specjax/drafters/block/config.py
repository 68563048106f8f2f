"""What the `config.json` of every block drafter says, checked against its target."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from specjax.drafters.base import MAX_BLOCK_SIZE, DrafterConfig, check_target, check_vocabulary
from specjax.layers.block import SLIDING, BlockConfig, read_blocks, read_layer_types
from specjax.settings import Settings
from specjax.targets import DecoderConfig

SLIDING_RULE = "sliding_rule"  # the key under which `load`'s `sliding` joins the settings
EMBEDDING_SCALE, _CAP = "input_embedding_scale", "final_logit_softcapping"
_DRAFT_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("causal", "use_swa", "swa_window_size", "sample_from_anchor", "num_anchors"),
    *(EMBEDDING_SCALE, "output_multiplier", _CAP),
}
# Settings of other projects that change the arithmetic, each with the values that leave it alone.
_NEUTRAL = {
    "attention_mode": ("gqa", "mha"),
    "contract": ("flashflow_anchor_inclusive_v1",),
    "projector_type": (None,),
    "shift_label": (False,),
    "pure_draft_prefix_len": (0,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "rope_interleaved": (False,),
    "logit_scale": (1,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig(DrafterConfig):
    layers: tuple[BlockConfig, ...]
    causal: tuple[bool, ...]  # for each layer, whether a slot sees only the slots up to itself
    mask_token_id: int
    first_slot: int = 1  # the slot that predicts the token after the anchor
    own_embedding: bool = False
    mode_layer: int = 0  # the layer at whose input the block is copied for each mode
    # As in z-lab's class, these take the place of the target's own scale and cap.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def depth(self) -> int:
        return self.block_size - self.first_slot


def read_block_fields(
    config: Settings, target: DecoderConfig, architectures: Collection[str], keys: Collection[str]
) -> dict[str, Any]:
    """The fields of `DFlashConfig`. `keys` are those that the kind reads from `dflash_config`."""
    named, draft = config.sequence("architectures", str), config.section("dflash_config")
    if set(named) - set(architectures) or not (named or draft.values):
        found = ", ".join(named) or config.get("model_type", "this model")
        raise config.error(
            f"{found} is not a supported drafter. Use a DFlash, DFlash 2, DSpark, UBTree, MFD, "
            "EAGLE-3 or MTP checkpoint, a Gemma 4 assistant, a supported model, or lookup."
        )
    if unknown := draft.others({*_DRAFT_KEYS, *_NEUTRAL, *keys}):
        raise config.error(f"dflash_config has unsupported settings: {unknown}.")
    config = flattened(config)
    hidden, vocab_size, target_layers = target.hidden_size, target.vocab_size, len(target.layers)
    for key in (key for key in _NEUTRAL if key not in keys):
        config.require(key, *_NEUTRAL[key])
    check_target(config, hidden_size=hidden, target_hidden_size=hidden)
    check_target(config, num_target_layers=target_layers)
    check_vocabulary(config, vocab_size)

    layers, causal = _read_layers(config)
    taps = config.sequence("target_layer_ids", int) or default_taps(target_layers, len(layers))
    if not all(0 <= tap < target_layers for tap in taps):
        raise config.error(
            f"target_layer_ids is {list(taps)}, but the target's {target_layers} layers are "
            f"numbered 0 to {target_layers - 1}. Use a drafter trained for this target."
        )
    mask_token_id = config.integer("mask_token_id", least=0)
    if mask_token_id >= vocab_size:
        raise config.error(f"mask_token_id {mask_token_id} is outside {vocab_size} embedding rows.")
    return {
        "vocab_size": vocab_size,
        "layers": layers,
        "causal": causal,
        "block_size": config.integer("block_size", least=2, limit=MAX_BLOCK_SIZE),
        "mask_token_id": mask_token_id,
        "taps": taps,
        "first_slot": 0 if config.flag("sample_from_anchor", False) else 1,
        "embedding_scale": config.number(EMBEDDING_SCALE, 1.0),
        "logit_scale": config.number("output_multiplier", 1.0),
        "logit_cap": config.number(_CAP) if config.get(_CAP) else None,
    }


def with_target_scales(
    config: Mapping[str, Any], scale: float, cap: float | None
) -> dict[str, Any]:
    """Add the target's embedding scale and logit cap to a drafter that specjax trained.

    A `config.json` that states a scale is left alone. Drafters saved in format 1 state none.
    """
    draft = config.get("dflash_config")
    if not isinstance(draft, Mapping) or EMBEDDING_SCALE in {**config, **draft}:
        return dict(config)
    own = {EMBEDDING_SCALE: scale, **({_CAP: cap} if cap else {})} if scale != 1 or cap else {}
    return {**config, "dflash_config": {**draft, **own}}


def flattened(config: Settings) -> Settings:
    """A drafter's own settings may stand at the top level or in `dflash_config`."""
    return config.merged(config.section("dflash_config"))


def default_taps(target_layers: int, draft_layers: int) -> tuple[int, ...]:
    """The published choice: spread evenly from the second layer to the third last."""
    if draft_layers == 1:
        return (target_layers // 2,)
    return tuple(
        round(1 + i * (target_layers - 4) / (draft_layers - 1)) for i in range(draft_layers)
    )


def _read_layers(config: Settings) -> tuple[tuple[BlockConfig, ...], tuple[bool, ...]]:
    """Each layer, and whether it is causal: by vLLM's reading, unless a rule is named."""
    stated = layer_types = read_layer_types(config)
    if config.flag("use_swa", False) and SLIDING not in stated:
        layer_types = (SLIDING,) * len(stated)
    if "swa_window_size" in config:
        config = config.with_values({"sliding_window": config.integer("swa_window_size")})
    config = config.merged(Settings({"causal": config.get("is_causal")}, config.source))
    layers = read_blocks(config, layer_types, head_size=128, max_positions=32768, head_norms=True)

    config.require(SLIDING_RULE, "causal", "window", "full")
    if (rule := config.get(SLIDING_RULE)) and SLIDING not in layer_types:
        raise config.error(f"no layer slides, so sliding={rule!r} has no effect. Leave it out.")
    if not rule and "num_modes" in config and "causal" not in config:
        rule = "full"  # MFD's own code masks nothing.

    def apply_rule(layer: BlockConfig, stated_type: str) -> tuple[BlockConfig, bool]:
        if not rule or (window := layer.attention.window) is None:
            return layer, config.flag("causal", stated_type == SLIDING)
        # The two-sided rule includes the position that is a whole window away.
        window = {"causal": window, "window": window + 1, "full": None}[rule]
        attention = dataclasses.replace(layer.attention, window=window)
        return dataclasses.replace(layer, attention=attention), rule == "causal"

    layers, causal = zip(*map(apply_rule, layers, stated), strict=True)
    return layers, causal
