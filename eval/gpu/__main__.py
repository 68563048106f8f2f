"""Check the GPU kernels against their references, and time them. Nothing is downloaded.

    python -m eval.gpu          # real models' shapes with random weights; an estimated 55 GB
    python -m eval.gpu --tiny   # toy shapes, interpreted on any device; the times mean nothing

Exits with 1 if a kernel disagrees with its reference, and with 2 if there is no usable GPU.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from eval.gpu.checks import check_kernels
from eval.gpu.plans import REAL, TINY
from eval.gpu.timings import time_cutoff, timings
from eval.common.timing import device_bandwidth
from eval.common.verdicts import verdict

from pallas_kernels import Implementation, default_implementation


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="toy shapes, in interpret mode")
    parser.add_argument(
        "--seconds", type=float, default=300, help="begin nothing after this long (default 300)"
    )
    options = parser.parse_args(argv)
    began, device = time.perf_counter(), jax.devices()[0]
    if not options.tiny and (device.platform != "gpu" or default_implementation() != "pallas"):
        parser.error(
            f"the GPU kernels are not in use on {device.device_kind}. They need an NVIDIA card "
            "from Ampere on, `pip install '.[cuda]'` and SPECJAX_KERNELS unset. Or pass --tiny."
        )
    plan = TINY if options.tiny else REAL
    kernels: Implementation = "interpret" if options.tiny else "pallas"
    print(f"{device.device_kind}, jax {jax.__version__}, {kernels} kernels")
    if not check_kernels(plan, kernels):
        return 1

    bandwidth = device_bandwidth(plan.bandwidth_bytes, plan.sample_seconds)
    print(
        f"\nmeasured bandwidth: {bandwidth / 1e9:.0f} GB/s", *time_cutoff(plan, kernels), sep="\n"
    )
    errors, skipped = [], []

    def in_time(name: str) -> bool:
        if time.perf_counter() - began > options.seconds:
            skipped.append(name)
        return name not in skipped

    with ThreadPoolExecutor(os.cpu_count()) as pool:  # All compile before any is timed.
        wanted = timings(plan, kernels, bandwidth, errors)
        prepared = (prepare() for name, prepare in wanted if in_time(name))
        queue = [(run, [pool.submit(x.compile) for x in lowered]) for lowered, run in prepared]
    print("\nThe floor is the time to read the cache, and for a pass the weights too, once.")
    print("           nodes  cached  kernel us     XLA us   floor us  speed-up  of floor")
    while queue:
        run, programs = queue.pop(0)
        print(run([program.result() for program in programs]), flush=True)

    passed = not errors or verdict("logits of whole passes, relative", float(np.max(errors)), 0.1)
    for script, arguments in plan.scripts:
        if in_time(f"{script.__name__}.py"):
            print()
            passed &= script.main(arguments) == 0
    if skipped:
        print(f"Out of time, so not run: {', '.join(skipped)}. Raise --seconds.")
    print(f"{time.perf_counter() - began:.0f} s in all")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
