"""How each kind of module is sharded among the devices that hold one copy of the model.

If the devices do not divide a size, it gets as many shards as their greatest common divisor.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable

from jax.sharding import Mesh

from specjax.errors import SpecjaxError
from specjax.layers.attention import AttentionConfig
from specjax.layers.basic import MLPConfig
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.layers.shards import Division
from specjax.sharding.mesh import EXPERT, MODEL, group_size

logger = logging.getLogger(__name__)

Divisible = AttentionConfig | LatentConfig | DeltaConfig | MLPConfig | ExpertsConfig | int
"""A number stands for a table with that many rows."""

_PARTS = {
    AttentionConfig: "attention",
    LatentConfig: "attention",
    DeltaConfig: "linear attention",
    MLPConfig: "MLPs",
    ExpertsConfig: "experts",
    int: "vocabulary",
}


def divide(config: Divisible, mesh: Mesh) -> Division:
    """The axis `expert` takes whole experts, and `model` splits each. Other parts use both."""
    devices, replace = group_size(mesh), dataclasses.replace
    match config:
        case int():
            pieces = math.gcd(config, devices)
            return Division(config // pieces, pieces)
        case MLPConfig():
            pieces = math.gcd(config.width, devices)
            return Division(replace(config, width=config.width // pieces), pieces)
        case LatentConfig():
            pieces = math.gcd(config.heads, devices)
            return Division(replace(config, heads=config.heads // pieces), pieces)
        case AttentionConfig():
            pieces, heads, keys = _divide_heads(config.heads, config.kv_heads, devices)
            return Division(replace(config, heads=heads, kv_heads=keys), pieces)
        case DeltaConfig():
            if config.interleaved:  # Only whole key heads are runs of the stored rows.
                devices = math.gcd(config.key_heads, devices)
            pieces, heads, keys = _divide_heads(config.heads, config.key_heads, devices)
            share = replace(config, heads=heads, key_heads=keys)
            rows = config.parts[:3], share.parts[:3]
            return Division(share, pieces, {"in_proj_qkv.weight": rows, "conv1d.weight": rows})
        case ExpertsConfig():
            return _divide_experts(config, mesh.shape[EXPERT], mesh.shape[MODEL])


def check_divisions(parts: Iterable[Divisible], mesh: Mesh) -> None:
    """Refuse a mesh that these parts of a target cannot use, and warn of one that they waste."""
    parts, devices = dict.fromkeys(parts), group_size(mesh)
    if mesh.shape[EXPERT] > 1 and not any(isinstance(part, ExpertsConfig) for part in parts):
        raise SpecjaxError(f"This target has no experts. Use the mesh axis {MODEL}, not {EXPERT}.")
    found = dict.fromkeys((_PARTS[type(part)], divide(part, mesh).pieces) for part in parts)
    if short := [f"{name} into {pieces}" for name, pieces in found if pieces < devices]:
        logger.warning(
            "Some of the %d devices repeat each other's work, since this target's sizes divide "
            "its %s only.",
            *(devices, " and ".join(short)),
        )


def _divide_heads(heads: int, key_heads: int, devices: int) -> tuple[int, int, int]:
    """The number of shards, and the query heads and key heads of each.

    With more devices than key heads, several hold the same key head and split its queries.
    """
    pieces = key_pieces = math.gcd(key_heads, devices)
    if key_pieces == key_heads:
        pieces *= math.gcd(heads // key_heads, devices // key_heads)
    return pieces, heads // pieces, key_heads // key_pieces


def _divide_experts(config: ExpertsConfig, groups: int, devices: int) -> Division:
    if config.count % groups:
        raise SpecjaxError(
            f"{config.count} experts cannot be dealt evenly to {groups} devices. Give the mesh "
            f"axis {EXPERT} a size that divides {config.count}."
        )
    pieces, held = math.gcd(config.width, config.shared_width, devices), config.count // groups
    width, shared_width = config.width // pieces, config.shared_width // pieces
    share = dataclasses.replace(config, width=width, shared_width=shared_width, held=held)
    stacked = {"experts.gate_up_proj": ((config.width,) * 2, (width,) * 2)}
    return Division(share, groups * pieces, stacked, groups, held)
