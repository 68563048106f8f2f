"""Training against the device's peak arithmetic, and its memory against the size of the data.

It runs `specjax train` twice, each time with an empty store: on a tenth of the data's rows and of
the examples, and on all. The share counts the products that the drafter's loss and gradient need.
Padding, masked attention and the optimiser count as time and not as work. The peak is that of the
CPU kernels' probe, or else of a large product in the drafter's precision.
"""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from eval.common.limits import Limits
from eval.common.report import run
from pallas_kernels import default_implementation, uses_cpu_kernels
from pallas_kernels.common.numerics import einsum
from specjax.checkpoints.files import Checkpoint
from specjax.data import read_prompts
from specjax.doctor.timing import seconds_per_call
from specjax.machine import device_name

ROOT = Path(__file__).parents[2]


def train(out: Path, *arguments: object) -> int:
    """The run's peak resident memory, in bytes."""
    command = [sys.executable, ROOT / "train/dflash.py", *arguments, "--out", out]
    process = subprocess.Popen([*map(str, command), "--store", f"{out}-store"], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("Training failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def operations(out: Path, step: dict[str, Any]) -> float:
    """Each product costs 2 forward, and 2 more for each operand that has a gradient."""
    drafter, record = Checkpoint(out), json.loads((out / "training.json").read_text())
    sizes = {name: math.prod(t.shape) for name, t in drafter.tensors().items() if len(t.shape) == 2}
    layers = sum(size for name, size in sizes.items() if name.startswith("layers."))
    keys = sum(size for name, size in sizes.items() if "k_proj" in name or "v_proj" in name)
    hidden = drafter.config.integer("hidden_size")
    head = record["draft_vocabulary"] * hidden
    head *= 6 if record["settings"]["labels"] == "soft" else 4
    block = drafter.config.integer("block_size")
    for_context = step["context_tokens"] * (4 * sizes["fc.weight"] + 6 * keys)
    queries = sum(size for name, size in sizes.items() if "q_proj" in name) // hidden
    seen = min(step["mean_anchor_position"], drafter.config.get("sliding_window", math.inf))
    for_block = 6 * block * (layers + 2 * queries * seen) + (block - 1) * head
    return for_context + step["anchors"] * for_block


def peak_rate(precision: str) -> float:
    """The best of several measurements of the device's operations a second."""
    if uses_cpu_kernels(kernels := default_implementation()):
        limits = Limits(kernels, probe_bytes=4096)
        for _ in range(20):
            limits.sample()
        return max(limits.peaks)
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), jnp.dtype(precision))
    product = jax.jit(lambda left, right: einsum("ni,oi->no", left, right))
    return 2 * side**3 / min(seconds_per_call(0.2, product, x, x) for _ in range(5))


def main(
    data: str,
    recipe: Path = ROOT / "configs/train/smollm2-135m.toml",
    examples: int = 240,
    steps: int = 30,
) -> None:
    # The runs need the memory that this process would otherwise take on a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    memory, peaks = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in (10, 1):
            out, prompts = folder / f"run-{part}", folder / f"prompts-{part}.jsonl"
            rows = itertools.islice(read_prompts(data), 0, None, part)
            prompts.write_text("".join(json.dumps(row.prompt) + "\n" for row in rows))
            sizes = "--examples", examples // part, "--answer-batch", examples // 10
            budget = "--steps", steps, "--eval-every", steps, "--held-out", 1, "--feature-cache"
            memory.append(train(out, recipe, "--data", prompts, *sizes, *budget))
            settings = json.loads((out / "training.json").read_text())["settings"]
            peaks.append(peak_rate(settings["precision"]))
        lines = map(json.loads, (folder / "run-1/metrics.jsonl").read_text().splitlines())
        timed = [line for line in lines if "loss" in line]
        block = Checkpoint(folder / "run-1").config.integer("block_size")
        rate = statistics.median(
            operations(folder / "run-1", step)
            * step["tokens_per_second"]
            / (step["anchors"] * block)
            for step in timed
        )
    speed = statistics.median(step["tokens_per_second"] for step in timed)
    peak, (small, large) = max(peaks), (size / 2**20 for size in memory)
    print(f"{device_name()}, best arithmetic {peak / 1e9:.0f} GFLOP/s")
    print(f"Median step: {speed:.0f} block tokens/s, {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%}")
    print(f"Peak memory: {small:.0f} MiB; with ten times the data, {large / small:.2f} times that")


if __name__ == "__main__":
    run(main, __doc__)
