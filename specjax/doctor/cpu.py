"""Holds the C++ kernels to XLA: each shape of product, and then whole passes, layer by layer."""

import logging

import jax
import numpy as np

from pallas_kernels import Matrix, Trial, Verdict, linear, matrices
from specjax.doctor import limits
from specjax.doctor.timing import seconds_per_call
from specjax.drafters import Plain
from specjax.engine import Engine
from specjax.machine import free_bytes, shown
from specjax.parity import passes
from specjax.parity.quantized import rounds_inputs_coarsely
from specjax.parity.tolerance import Rounding, Tolerance
from specjax.serving.model import TargetFiles
from specjax.serving.programs import Programs

logger = logging.getLogger(__name__)

_ROWS = 16
# Both sides round the same inputs, so only the order of their float32 sums differs.
_PRODUCT_TOLERANCE = 1e-4
_NARROW_TOLERANCE = 3e-2  # In bfloat16, XLA rounds the widened weights, and the kernels the inputs.
_PASS = "pass"
_multiply = jax.jit(linear)


def check_cpu_kernels(engine: Engine, text: np.ndarray) -> list[Verdict]:
    """XLA reads another layout of the weights, so the target is loaded a second time."""
    checkpoint = engine.model.checkpoint
    needed = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.target))
    needed *= 2 if engine.dtype == "float32" else 1  # The kernels may hold bfloat16 even then.
    if checkpoint is None or needed > free_bytes():
        cause = f"XLA's copy of the weights needs a checkpoint and {shown(needed)} of free memory"
        return [Verdict(_PASS, "the target", unchecked=cause)]
    twin = TargetFiles(checkpoint.name, engine.model.quantize).plan(engine.dtype, kernels="xla")()
    logger.info("Checking the %s kernels against XLA", engine.kernels)
    pairs = zip(matrices(engine.target), matrices(twin), strict=True)
    by_shape = {
        (ours.parts, ours.columns, ours.coding): (ours, xla)
        for ours, xla in pairs
        if jax.tree.leaves(xla)[0].ndim == 2
    }
    verdicts = [_product(*pair, rows) for pair in by_shape.values() for rows in (1, _ROWS)]
    theirs = Programs(twin, Plain(), engine.max_length, fixed=False)
    return [*verdicts, _passes(engine.scheduler.programs, theirs, text)]


def _product(ours: Matrix, theirs: Matrix, rows: int) -> Verdict:
    x = jax.device_put(np.random.default_rng(0).standard_normal((1, rows, ours.columns), "f4"))
    actual, wanted = (np.asarray(_multiply(x, matrix)) for matrix in (ours, theirs))
    error = float(np.abs(actual - wanted).max() / np.abs(wanted).max(initial=1e-30))
    times = [seconds_per_call(limits.SAMPLE_SECONDS, _multiply, x, m) for m in (ours, theirs)]
    is_exact = ours.is_wide or ours.dtype == np.float32
    tolerance = _PRODUCT_TOLERANCE if is_exact else _NARROW_TOLERANCE
    problem = None if error <= tolerance else "disagrees with XLA"
    trials = Trial(ours.implementation, error, times[0], problem), Trial("XLA", None, times[1])
    return Verdict(
        "linear", f"[{rows},{ours.columns}] by {[sum(ours.parts), ours.columns]}", trials
    )


def _passes(ours: Programs, theirs: Programs, text: np.ndarray) -> Verdict:
    """The text as a path through random trees, so attention and commits are checked too."""
    found, expected = (
        [passes.trace(side, 0, text, text[:1], np.random.default_rng(0))] for side in (ours, theirs)
    )
    precision, has_experts = ours.target.precision, bool(ours.target.config.mixtures)
    coarse = rounds_inputs_coarsely(ours.target)
    rounding = Rounding.usual(expected, has_experts=has_experts, coarse=coarse)
    tolerance = Tolerance(rounding, len(text), exact=precision.dtype == "float32")
    stages = tolerance.judge(found, expected)[:-1]
    wrong = next((stage.name for stage in stages if not stage.share <= 1), None)
    problem = wrong and f"disagrees with XLA, first at {wrong}"
    trial = Trial(precision.implementation, stages[-1].largest_error, None, problem)
    return Verdict(_PASS, f"each layer and the logits of {len(text)} tokens in trees", (trial,))
