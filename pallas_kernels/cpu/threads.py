"""How many threads the CPU kernels use."""

import math
import os
from pathlib import Path

MAX_THREADS = 256


def thread_count() -> int:
    """`SPECJAX_THREADS`, or one for each physical core that this process may use, up to 16.

    The threads spin, so more of them than cores would slow every pass.
    """
    if wanted := os.environ.get("SPECJAX_THREADS"):
        if not (wanted.isdecimal() and 1 <= int(wanted) <= MAX_THREADS):
            raise ValueError(f"SPECJAX_THREADS must be from 1 to {MAX_THREADS}, not {wanted!r}.")
        return int(wanted)
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = affinity(0) if affinity else range(os.cpu_count() or 1)
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in allowed
    }
    return max(1, int(min(len(cores), _container_quota(), 16)))


def _container_quota() -> float:
    version_1 = (_read(f"/sys/fs/cgroup/cpu/cpu.cfs_{part}_us") for part in ("quota", "period"))
    quota, _, period = (_read("/sys/fs/cgroup/cpu.max") or " ".join(version_1)).partition(" ")
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else math.inf


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
