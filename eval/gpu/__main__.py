"""Check the GPU kernels against their references, and time them. Nothing is downloaded.

    python -m eval.gpu          # real models' shapes with random weights; an estimated 55 GB
    python -m eval.gpu --tiny   # toy shapes, interpreted on any device; the times mean nothing

No timing begins after --seconds. Exits with 1 if a kernel disagrees with its reference, and
with 2 if there is no usable GPU.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from eval.common.report import run, verdict
from eval.common.timing import device_bandwidth
from eval.experts.__main__ import main as check_experts
from eval.gpu.checks import check_kernels
from eval.gpu.plans import REAL, TINY
from eval.gpu.timings import time_cutoff, timings
from eval.treewy.__main__ import main as check_treewy
from pallas_kernels import Implementation, default_implementation
from specjax import SpecjaxError


def main(tiny: bool = False, seconds: float = 300) -> int:
    began, device = time.perf_counter(), jax.devices()[0]
    if not tiny and (device.platform != "gpu" or default_implementation() != "pallas"):
        raise SpecjaxError(
            f"the GPU kernels are not in use on {device.device_kind}. They need an NVIDIA card "
            "from Ampere on, `pip install '.[cuda]'` and SPECJAX_KERNELS unset. Or pass --tiny."
        )
    plan = TINY if tiny else REAL
    kernels: Implementation = "interpret" if tiny else "pallas"
    print(f"{device.device_kind}, jax {jax.__version__}, {kernels} kernels")
    if not check_kernels(plan, kernels):
        return 1

    bandwidth = device_bandwidth(plan.bandwidth_bytes, plan.sample_seconds)
    print(
        f"\nmeasured bandwidth: {bandwidth / 1e9:.0f} GB/s", *time_cutoff(plan, kernels), sep="\n"
    )
    errors, skipped = [], []

    def in_time(name: str) -> bool:
        if time.perf_counter() - began > seconds:
            skipped.append(name)
        return name not in skipped

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # All compile before any is timed.
        wanted = timings(plan, kernels, bandwidth, errors)
        prepared = (prepare() for name, prepare in wanted if in_time(name))
        queue = [(show, [pool.submit(x.compile) for x in lowered]) for lowered, show in prepared]
    print("\nThe floor is the time to read the cache, and for a pass the weights too, once.")
    print("           nodes  cached  kernel us     XLA us   floor us  speed-up  of floor")
    while queue:
        show, programs = queue.pop(0)
        print(show([program.result() for program in programs]), flush=True)

    passed = not errors or verdict("logits of whole passes, relative", float(np.max(errors)), 0.1)
    if not tiny and in_time("eval.treewy"):
        passed &= check_treewy(("errors", "times")) == 0
    if not tiny and in_time("eval.experts"):
        passed &= check_experts() == 0
    if skipped:
        print(f"Out of time, so not run: {', '.join(skipped)}. Raise --seconds.")
    print(f"{time.perf_counter() - began:.0f} s in all")
    return 0 if passed else 1


if __name__ == "__main__":
    run(main, __doc__)
