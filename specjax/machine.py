"""The machine that specjax runs on: its device's name, its memory, and a card that JAX misses."""

import functools
import logging
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
import psutil

logger = logging.getLogger(__name__)

FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_NVIDIA_DEVICES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so"))
_CUDA_13_DRIVER = 580
# A container's limit and use, and the part of that use which the kernel can take back.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (
        Path("/sys/fs/cgroup/memory"),
        *("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ),
)


def device_name() -> str:
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    return _about_processor("model name") or platform.processor() or platform.machine()


@functools.cache
def processor_features() -> str:
    """What decides whether code that was compiled for one processor runs on another."""
    return " ".join(
        [platform.machine(), *map(_about_processor, ("model name", "flags", "Features"))]
    )


def free_bytes(device: Any = None) -> int:
    """By default, on the first device."""
    return _room(device, psutil.virtual_memory().available)


def room_for_weights(device: Any = None) -> int:
    """As `free_bytes`, except that a host can make room by swapping other programs out."""
    return _room(device, psutil.virtual_memory().total + psutil.swap_memory().free)


def shown(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@functools.cache
def notice_unseen_card() -> None:
    """Say once that an NVIDIA card is idle, unless the user has chosen the CPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or jax.config.values["jax_platforms"] or jax.default_backend() != "cpu":
        return
    if not any(path.exists() for path in _NVIDIA_DEVICES):
        return
    driver = re.search(r" (\d{3,})\.\d+", _read(_NVIDIA_DRIVER))
    is_old = driver and int(driver[1]) < _CUDA_13_DRIVER
    logger.warning(
        "This machine has an NVIDIA card%s, but JAX does not see it, so specjax runs on the CPU. "
        'In a clone of specjax, run: pip install ".[%s]". The extra cuda needs driver %d or later, '
        "and cuda12 needs 525.",
        *(f" with driver {driver[1]}" if driver else "", "cuda12" if is_old else "cuda"),
        _CUDA_13_DRIVER,
    )


def _room(device: Any, on_host: int) -> int:
    statistics = (device or jax.local_devices()[0]).memory_stats() or {}
    if statistics.get("bytes_limit"):
        return statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    for folder, *names, reclaimable in _CGROUPS:
        try:
            limit, used = (int((folder / name).read_text()) for name in names)
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            on_host = min(on_host, limit - used + int(counts.get(reclaimable, 0)))
        except (OSError, ValueError):  # There is no such group, or it has no limit.
            continue
    return on_host


def _about_processor(key: str) -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
