"""Runs the checks and the timings on an engine."""

import logging

import numpy as np

from pallas_kernels import Tuner, uses_cpu_kernels, using_tuner
from specjax.core.sampling import Sampler, Stop
from specjax.doctor.cpu import check_cpu_kernels
from specjax.doctor.limits import bandwidth
from specjax.doctor.report import Report
from specjax.doctor.rounds import RoundTime, time_round
from specjax.drafters import Plain
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.serving.auto import costs
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.programs import Programs

logger = logging.getLogger(__name__)

_CONTEXT, _TOKENS, _LEAST_LENGTH = 512, 48, 32
_TEXT = (
    "The café by the harbour opens at seven, and closes when the last boat is in. A train covers "
    "150 km in 2.5 hours. Write a Python function that finds how far it gets in 4 hours."
)


def examine(engine: Engine, tuner: Tuner | None = None) -> Report:
    """A GPU's stored verdicts are ignored and replaced, and every tile is tried."""
    if engine.max_length < _LEAST_LENGTH:
        raise SpecjaxError(f"The doctor needs a max_length of {_LEAST_LENGTH} or more. Raise it.")
    tuner = tuner or Tuner(afresh=True, budget=np.inf)
    context = min(_CONTEXT, engine.max_length // 2)
    text = _text(engine)[: min(_TOKENS, context)]
    with using_tuner(tuner):
        times = [_time(engine, text, context, drafts=False)]
        times += [_time(engine, text, context, drafts=True)] if engine.nodes else []
    verdicts = list(tuner.verdicts.values())
    if uses_cpu_kernels(engine.kernels):
        verdicts += check_cpu_kernels(engine, text)
    logger.info("Measuring the bandwidth")
    return Report(engine, verdicts, bandwidth(engine.kernels), context, times)


def _text(engine: Engine) -> np.ndarray:
    """The limits of rounding hold for real text. A model without a tokenizer gets random ids."""
    try:
        return np.array(engine.encode(_TEXT, max_new_tokens=1))
    except SpecjaxError:
        return np.random.default_rng(0).integers(engine.vocab_size, size=_TOKENS)


def _time(engine: Engine, text: np.ndarray, context: int, *, drafts: bool) -> RoundTime:
    """It compiles all that one request would, since that is what checks a GPU's kernels."""
    drafter, fixed = engine.drafter if drafts else Plain(), bool(engine.model.max_length)
    programs, spent = (
        Programs(engine.target, drafter, engine.max_length, fixed=fixed),
        Seconds(float),
    )
    request = Sampler.create(), Stop.create(engine.vocab_size, engine.max_length)
    rows, budget = programs.prefill(spent, text.tolist(), *request, programs.smallest), None
    if drafts and engine.scheduler.controller:
        rows, widest = (
            costs.compile_budgets(programs, spent, rows),
            costs.grid_for(programs, 1).widest,
        )
        budget = costs.forcing(widest, widest)
    logger.info("Timing %s", "drafted rounds" if drafts else "plain steps")
    return time_round(programs, rows, context, budget)
