"""What the `config.json` of every block drafter says, checked against its target."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from specjax.layers.block import FULL, SLIDING, BlockConfig, read_blocks, read_layer_types
from specjax.settings import Settings

_MAX_BLOCK_SIZE = 256
_DRAFT_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("causal", "use_swa", "swa_window_size"),
}


class TargetSizes(NamedTuple):
    hidden_size: int
    vocab_size: int
    layers: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    kind: str
    vocab_size: int
    blocks: tuple[BlockConfig, ...]
    causal: tuple[bool, ...]  # for each layer, whether a slot sees only the slots up to itself
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]
    first_slot: int = 1  # the slot that predicts the token after the anchor
    modes: int = 1
    mode_layer: int = 0  # the layer at whose input the block is copied for each mode
    # The published tree, which `load`'s arguments override.
    width: int | None = None
    most_nodes: int | None = None

    @property
    def depth(self) -> int:
        return self.block_size - self.first_slot

    @property
    def hidden_size(self) -> int:
        return self.blocks[0].hidden_size


def read_block_fields(
    config: Settings, target: TargetSizes, architectures: Collection[str], keys: Collection[str]
) -> dict[str, Any]:
    """The fields of `DFlashConfig`. `keys` are those that the kind reads from `dflash_config`."""
    named, draft = config.sequence("architectures", str), config.section("dflash_config")
    if set(named) - set(architectures) or not (named or draft.values):
        found = ", ".join(named) or config.get("model_type", "this model")
        raise config.error(
            f"{found} is not a supported drafter. Use a DFlashDraftModel, or lookup."
        )
    if unknown := {key for key in draft.values if key in draft} - {*_DRAFT_KEYS, *keys}:
        raise config.error(f"dflash_config has unsupported settings: {', '.join(sorted(unknown))}.")
    config = config.merged(draft)
    hidden_size, vocab_size, target_layers = target
    config.require("sample_from_anchor", False)
    config.require("draft_vocab_size", config.get("vocab_size"))
    for key, expected in (
        ("hidden_size", hidden_size),
        ("vocab_size", vocab_size),
        ("num_target_layers", target_layers),
    ):
        if config.integer(key, expected) != expected:
            raise config.error(
                f"this drafter is for another target: its {key} is {config.get(key)} and the "
                f"target's is {expected}. Use a drafter trained for this target, or lookup."
            )

    layer_types = read_layer_types(config)
    if config.flag("use_swa", False) and SLIDING not in layer_types:
        layer_types = (SLIDING,) * len(layer_types)
    if "swa_window_size" in config:
        window = config.integer("swa_window_size")
        config = Settings({**config.values, "sliding_window": window}, config.source)
    config = config.merged(Settings({"causal": config.get("is_causal")}, config.source))
    causal = tuple(config.flag("causal", kind != FULL) for kind in layer_types)

    taps = config.sequence("target_layer_ids", int) or default_taps(target_layers, len(layer_types))
    if not all(0 <= tap < target_layers for tap in taps):
        raise config.error(
            f"target_layer_ids is {list(taps)}, but the target's {target_layers} layers are "
            f"numbered 0 to {target_layers - 1}. Use a drafter trained for this target."
        )
    mask_token_id = config.integer("mask_token_id", least=0)
    if mask_token_id >= vocab_size:
        raise config.error(f"mask_token_id {mask_token_id} is outside {vocab_size} embedding rows.")
    block_size = config.integer("block_size", least=2)
    if block_size > _MAX_BLOCK_SIZE:
        raise config.error(f"block_size is {block_size}; the limit is {_MAX_BLOCK_SIZE}.")
    blocks = read_blocks(config, layer_types, head_size=128, max_positions=32768, head_norms=True)
    return {
        "vocab_size": vocab_size,
        "blocks": blocks,
        "causal": causal,
        "block_size": block_size,
        "mask_token_id": mask_token_id,
        "taps": taps,
    }


def default_taps(target_layers: int, draft_layers: int) -> tuple[int, ...]:
    """The published choice: spread evenly from the second layer to the third last."""
    if draft_layers == 1:
        return (target_layers // 2,)
    return tuple(
        round(1 + i * (target_layers - 4) / (draft_layers - 1)) for i in range(draft_layers)
    )
