"""Compile-only devices: the CUDA plugin compiles for a card that it is merely told about."""

import functools
from typing import NamedTuple

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int
    shared_kib: int
    threads_per_processor: int

    @property
    def has_special_features(self) -> bool:
        """From Hopper on, XLA targets the instruction set of the exact architecture."""
        return self.capability >= (9, 0)


CARDS = {
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163, 2048),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 99, 1536),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 2048),
    "rtxpro6000": Card("NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 99, 1536),
}


def compile_only_device(card: Card) -> jax.Device:
    return compile_only_devices(card, 1)[0]


@functools.cache
def compile_only_devices(card: Card, count: int) -> list[jax.Device]:
    """In hosts of up to eight."""
    major, minor = card.capability
    device = {
        "name": card.name,
        "cuda_compute_capability": {
            "major": major,
            "minor": minor,
            "feature_extension": b"ACCELERATED_FEATURES" if card.has_special_features else b"NONE",
        },
        "core_count": card.processors,
        "threads_per_core_limit": card.threads_per_processor,
        "shared_memory_per_block_optin": card.shared_kib << 10,
        "shared_memory_per_core": (card.shared_kib + 1) << 10,
        # The same on every card.
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        **_per_axis("thread_dim_limit", 1024, 1024, 64),
        **_per_axis("block_dim_limit", 2**31 - 1, 2**16 - 1, 2**16 - 1),
        **dict.fromkeys(
            ["driver_version", "runtime_version", "compile_time_toolkit_version"], "13.0.0"
        ),
        "dnn_version": "9.12.0",
        # Round figures for XLA's cost models.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": 1500 * 10**9,
        "l2_cache_size": 48 << 20,
        "device_memory_size": 64 << 30,
    }
    target = {
        "platform_name": "CUDA",
        "device_description_str": card.name,
        "gpu_device_info": device,
        "dnn_version_info": {"major": 9, "minor": 12},
    }
    hosts = -(-count // 8)
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x{hosts}x{count // hosts}", target_config=_text_proto(target)
    )
    return topology.devices


def _per_axis(field, *limits):
    return {f"{field}_{axis}": limit for axis, limit in zip("xyz", limits, strict=True)}


def _text_proto(message) -> str:
    """A dictionary in protobuf's text format. Bytes stand for the names of enum values."""

    def text(value):
        if isinstance(value, dict):
            return f"{{ {_text_proto(value)} }}"
        if isinstance(value, bytes):
            return value.decode()
        return f'"{value}"' if isinstance(value, str) else str(value)

    return " ".join(f"{field}: {text(value)}" for field, value in message.items())
