"""TreeWY against a state for every node, on the default device. Nothing is downloaded.

    python -m eval.treewy               # errors, times and memory at real layer shapes
    python -m eval.treewy errors times  # only these tables
    python -m eval.treewy --tiny        # toy shapes; the figures mean nothing

Exits with 1 if a kernel disagrees with the recurrence.
"""

from typing import Literal

import jax
import tyro

from eval.common.report import print_table, run
from eval.treewy.errors import check_kernels
from eval.treewy.memory import memory_rows
from eval.treewy.rounds import LING, QWEN, TINY
from eval.treewy.times import time_rows
from pallas_kernels import default_implementation, uses_cpu_kernels

Table = Literal["errors", "times", "memory"]


def main(
    tables: tyro.conf.Positional[tuple[Table, ...]] = ("errors", "times", "memory"),
    tiny: bool = False,
) -> int:
    kernels, models, passed = default_implementation(), [TINY] if tiny else [QWEN, LING], []
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, both methods on {kernels}")
    if uses_cpu_kernels(kernels):
        print("These kernels keep TreeWY's record, and find it by a walk in place of the solve.")
    for model in models:
        if "errors" in tables:
            print(f"\n{model.name}: error against the recurrence")
            passed += check_kernels(model, kernels, (4,) if tiny else (1, 13, 65))
        if "times" in tables:
            print(f"\n{model.name}: verify and commit in one layer")
            print_table(time_rows(model, kernels, (4,) if tiny else (1, 4, 16, 64, 256)))
    if "memory" in tables:
        print(f"\n{models[0].name}: working memory, and requests of 4,096 tokens in 80 GB")
        print_table(memory_rows(models[0], kernels, (4,) if tiny else (4, 16, 64, 256)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    run(main, __doc__)
