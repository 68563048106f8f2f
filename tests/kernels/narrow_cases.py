"""Random quantised tensors, and the slow twin of the CPU kernels' rounding of inputs."""

import numpy as np

from pallas_kernels import Quantized, quantize

# The kind, the columns of a group (0 for those of `quantize`), and whether groups are scattered.
CODINGS = {
    "own4": ("int4", 0, False),
    "own8": ("int8", 0, False),
    "int4": ("int4", 128, False),
    "int8": ("int8", 32, False),
    "by_row": ("int8", 10_000, False),
    "ordered": ("int4", 64, True),
    "fp8": ("fp8", 128, False),
}


def random_quantized(name, *shape, seed=0):
    """Every code and zero point occurs. The weights are about `shape[-1] ** -0.5` in size."""
    (kind, group, scattered), random = CODINGS[name], np.random.default_rng(seed)
    if not group:
        return quantize(random.standard_normal(shape, "f4") * shape[-1] ** -0.5, kind)
    levels, group_of = 16 if kind == "int4" else 256, np.arange(shape[-1]) // group
    codes = random.integers(0, levels, shape, np.uint8)
    codes -= (codes & 127 == 127) * np.uint8(kind == "fp8")  # These two are not numbers.
    groups = (*shape[:-1], group_of[-1] + 1)
    scales = (random.uniform(1, 3, groups) / levels * shape[-1] ** -0.5).astype("f2")
    zeros = 0 if kind == "fp8" else random.integers(0, levels, groups)
    if scattered:
        group_of = np.random.default_rng(0).permutation(group_of)
    return Quantized.of(kind, codes, scales, zeros, group_of)


def rounded_inputs(x, tensor):
    """`x` as the CPU kernels round it for this tensor in bfloat16."""
    kind, order = tensor.coding.kind, tensor.order
    if kind == "fp8":
        return x.astype("bfloat16").astype("f4")
    span, limit = (32, 127) if kind == "int4" else (min(tensor.coding.group, 64), 32767)
    order, rounded = np.arange(x.shape[-1]) if order is None else order, x.copy()
    for first in range(0, len(order), span):
        run = x[..., order[first : first + span]]
        largest = np.abs(run).max(axis=-1, keepdims=True)
        rounded[..., order[first : first + span]] = (
            np.rint(run * (limit / largest)) * largest / limit
        )
    return rounded
