"""TreeWY against a state for every node, on the default device. Nothing is downloaded.

    python -m eval.treewy               # errors, times and memory at real layer shapes
    python -m eval.treewy errors times  # only these tables
    python -m eval.treewy --tiny        # toy shapes; the figures mean nothing

Exits with 1 if a kernel disagrees with the recurrence.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import jax
from eval.treewy.errors import error_rows
from eval.treewy.memory import memory_rows
from eval.treewy.rounds import LING, QWEN, TINY
from eval.treewy.times import time_rows

from pallas_kernels import default_implementation, uses_cpu_kernels


def main(arguments: Sequence[str] | None = None) -> int:
    tables = ["errors", "times", "memory"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="|".join(tables))
    parser.add_argument("--tiny", action="store_true", help="toy shapes")
    options = parser.parse_args(arguments)
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no table is called {', '.join(unknown)}; choose from {', '.join(tables)}")
    tables, kernels = options.tables or tables, default_implementation()
    models = [TINY] if options.tiny else [QWEN, LING]
    sizes: dict[str, Any] = {"nodes": (4,)} if options.tiny else {}
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, both methods on {kernels}")
    if uses_cpu_kernels(kernels):
        print("These kernels keep TreeWY's record, and find it by a walk in place of the solve.")

    errors = []
    if "errors" in tables:
        print(f"\nError against the recurrence{'outputs':>48}{'state':>9}")
        errors = [row for model in models for row in error_rows(model, kernels, **sizes)]
        print(*errors, sep="\n", flush=True)
    if "times" in tables:
        print(f"\nMicroseconds a layer{'nodes':>8}{'TreeWY':>11}{'snapshots':>11}{'ratio':>7}")
        for row in (row for model in models for row in time_rows(model, kernels, **sizes)):
            print(row, flush=True)
    if "memory" in tables:
        print(f"\n{models[0].name}: working MiB, and requests of 4,096 tokens in 80 GB")
        print(f" nodes{'TreeWY':>11}{'snapshots':>11}{'ratio':>7}{'TreeWY':>11}{'snapshots':>11}")
        print(*memory_rows(models[0], kernels, **sizes), sep="\n")
    return 0 if all(row.passed for row in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
