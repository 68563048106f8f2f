"""The drafter that a run trains: its kind, and its `config.json` before the kind adds to it."""

from typing import Any

from specjax.drafters import DFlash
from specjax.drafters.base import Trained
from specjax.drafters.block.config import EMBEDDING_SCALE, with_target_scales
from specjax.drafters.block.ubtree import UBTree
from specjax.drafters.checkpoint import DrafterFiles
from specjax.drafters.kinds import KINDS, TRAINABLE
from specjax.drafters.stepwise.base import OWN_SETTINGS, Stepwise
from specjax.drafters.stepwise.mtp import DECLARED, MODEL_TYPE, MTP
from specjax.errors import SpecjaxError
from specjax.layers.attention import AttentionConfig
from specjax.layers.basic import MLPConfig
from specjax.layers.latent import LatentConfig
from specjax.targets import DecoderConfig
from specjax.training.recipe import SCRATCH, Recipe, check_kind_settings

_HEAD_SIZE = 128  # of every released drafter


def choose_kind(recipe: Recipe, init: DrafterFiles | None) -> type[Trained]:
    """The kind of `init`, unless the recipe names one that can take its layers."""
    if init and issubclass(init.kind, DFlash):
        if init.config.kind not in TRAINABLE:
            title = KINDS[init.config.kind].title
            raise SpecjaxError(f"init is a {title} drafter, which specjax runs and does not train.")
        init.check_warm_start()
    start = KINDS[init.config.kind] if init else MTP if recipe.kind == MTP.kind else DFlash
    kind = TRAINABLE[recipe.kind] if recipe.kind else start
    if kind is MTP and issubclass(start, Stepwise):  # To users, an assistant is of this kind too.
        kind = start
    if not issubclass(kind, start) and issubclass(kind, DFlash) and issubclass(start, DFlash):
        start = DFlash  # Its selector or its modes are left behind.
    if not issubclass(kind, start):
        raise SpecjaxError(
            f"init is of kind {start.kind}, and kind {kind.kind} has no place for its weights. "
            "Leave kind out, or use --init none."
        )
    given = recipe.given() | {"init": "a drafter" if init else SCRATCH}
    check_kind_settings(given, kind, start)
    return kind


def new_config(
    recipe: Recipe, target: DecoderConfig, layers: int, length: int, narrow: bool, shallow: bool
) -> dict[str, Any]:
    """The released layout. The mask token is a placeholder until the target's weights are read."""
    hidden, count = target.hidden_size, len(target.layers)
    heads, kv_heads, head_size = _heads(target)
    # Never the last layer: transformers reports that one's output after the final norm.
    last = max(count - 2, 0)
    taps = sorted({min(tap, last) for tap in (count // 10, count // 2, 3 * count // 4, last)})
    block_size = recipe.block_size or (6 if shallow else 16)
    window = recipe.window or None
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "attention_bias": False,
        "block_size": block_size,
        "dflash_config": {
            "block_size": block_size,
            "mask_token_id": recipe.mask_token_id or 0,
            "target_layer_ids": list(recipe.taps or taps),
            **({"causal": False} if window else {}),
        },
        "dtype": "bfloat16",
        "head_dim": head_size,
        "hidden_act": "silu",
        "hidden_size": hidden,
        "intermediate_size": recipe.mlp_width or _mlp_width(target, narrow),
        "layer_types": ["sliding_attention" if window else "full_attention"] * layers,
        "max_position_embeddings": target.max_positions,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "num_key_value_heads": kv_heads,
        "num_target_layers": count,
        "rms_norm_eps": 1e-6,
        "rope_theta": _theta(length),
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "vocab_size": target.vocab_size,
    }
    return with_target_scales(config, target.embedding_scale, target.logit_cap)


def new_head_config(
    recipe: Recipe, target: DecoderConfig, length: int, narrow: bool, shallow: bool
) -> dict[str, Any]:
    """The layout of Qwen3.5's head, in sizes that suit this target."""
    heads, kv_heads, head_size = _heads(target)
    window = {"sliding_window": recipe.window} if recipe.window else {}
    return {
        "architectures": ["Qwen3_5MTP"],
        "model_type": MODEL_TYPE,
        "dtype": "bfloat16",
        "head_dim": head_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": recipe.mlp_width or _mlp_width(target, narrow),
        "max_position_embeddings": target.max_positions,
        DECLARED: 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-6,
        "rope_theta": _theta(length),
        "vocab_size": target.vocab_size,
        OWN_SETTINGS: {"block_size": 8 if shallow else 16, **window},
    }


def resized(
    recipe: Recipe, init: DrafterFiles, target: DecoderConfig, kind: type[Trained]
) -> dict[str, Any]:
    """A warm start's settings, spelled so that every tool finds them."""
    config, read = init.settings.values, init.config
    # `auto_map` names code that does not come along.
    kept = {key: value for key, value in config.items() if key not in ("auto_map", "torch_dtype")}
    kept["dtype"] = "bfloat16"
    if not issubclass(init.kind, DFlash):
        return kept
    block_size = recipe.block_size or read.block_size
    draft = (config.get("dflash_config") or {}) | {
        "block_size": block_size,
        "mask_token_id": read.mask_token_id,
        "target_layer_ids": list(read.taps),
    }
    if target.embedding_scale != 1:  # Left out, it would be taken for the target's.
        draft[EMBEDDING_SCALE] = read.embedding_scale
    if not issubclass(kind, init.kind):
        kept = {key: value for key, value in kept.items() if key != "ubtree_config"}
        kept["architectures"] = list(DFlash.architectures)
        draft = {key: value for key, value in draft.items() if key not in init.kind.draft_keys}
    elif issubclass(init.kind, UBTree):
        kept["ubtree_config"] = {**kept["ubtree_config"], "depth_condition_count": block_size - 1}
    return kept | {
        "vocab_size": target.vocab_size,
        "block_size": block_size,
        "dflash_config": draft,
    }


def _heads(target: DecoderConfig) -> tuple[int, int, int]:
    """Query heads, key-value heads and their size: as wide in all as the target's attention."""
    layers = (block.attention for block in target.layers)
    attention = next(a for a in layers if isinstance(a, AttentionConfig | LatentConfig))
    if isinstance(attention, LatentConfig):
        return attention.heads, attention.heads, attention.value_size + attention.value_size % 2
    cuts = 1 if attention.head_size % _HEAD_SIZE else attention.head_size // _HEAD_SIZE
    return cuts * attention.heads, cuts * attention.kv_heads, attention.head_size // cuts


def _theta(length: int) -> int:
    return 10_000 if length <= 1024 else 1_000_000


def _mlp_width(target: DecoderConfig, narrow: bool) -> int:
    """Unless `narrow`, that of the target's dense layers, or the usual one if it has none."""
    if narrow:
        return max(64 * round(1.75 * target.hidden_size / 64), 256)
    if len(target.mixtures) == len(target.layers):
        return 3 * target.hidden_size
    widths = (block.mlp.width for block in target.layers if isinstance(block.mlp, MLPConfig))
    return next(widths)
