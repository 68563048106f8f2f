"""Whole steps and rounds on a GPU, against its bandwidth and transformers. Nothing is downloaded.

    python -m eval.gpu          # real models' shapes with random weights; an estimated 30 GB
    python -m eval.gpu --tiny   # toy shapes on any device; the times mean nothing

A random drafter is never right, so this shows what a round costs and not what it yields. A round of
transformers is only a pass over as many tokens, without a drafter. `specjax doctor` has each
kernel's errors and times.
"""

import importlib.util
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from eval.common.random_models import NODES, random_drafter, random_target
from eval.common.report import Row, print_table, run
from eval.gpu.plans import REAL, TINY, Plan
from pallas_kernels import Implementation, default_implementation
from specjax import SpecjaxError, core
from specjax.cli.process import take_memory_as_needed
from specjax.cli.progress import progress_on_stderr
from specjax.doctor.limits import bandwidth, processor
from specjax.doctor.rounds import RoundTime, time_round
from specjax.errors import first_line, suggestion
from specjax.serving.programs import Programs
from specjax.serving.state import BatchState


def main(tiny: bool = False, models: tuple[str, ...] = ()) -> None:
    """`models` names some of the targets. By default all run."""
    take_memory_as_needed()
    plan = TINY if tiny else REAL
    if unknown := set(models) - plan.targets.keys():
        name = min(unknown)
        raise SpecjaxError(f"There is no model {name}. {suggestion(name, plan.targets)}")
    if not tiny and jax.default_backend() != "gpu":
        raise SpecjaxError("This needs an NVIDIA card and `pip install '.[cuda]'`. Or pass --tiny.")
    with progress_on_stderr():
        kernels, names = default_implementation(), models or tuple(plan.targets)
        # PyTorch goes first, because JAX never gives memory back.
        theirs = dict(in_transformers(plan, names, on_card=not tiny))
        limit = bandwidth(kernels)
        print(f"{processor()}, jax {jax.__version__}, {kernels} kernels, bfloat16")
        print(f"Measured bandwidth {limit / 1e9:.0f} GB/s, {plan.context} tokens cached")
        print_table(row for n in names for row in rows(plan, n, kernels, limit, theirs.get(n)))


def in_transformers(
    plan: Plan, names: tuple[str, ...], *, on_card: bool
) -> Iterator[tuple[str, list[float]]]:
    """The seconds of a step and of a round, for each model that runs."""
    if not importlib.util.find_spec("torch"):
        print("transformers is left out, as it needs PyTorch: pip install '.[compare]'")
        return
    from eval.gpu import pytorch

    if on_card and not pytorch.has_card():
        print("transformers is left out, as this build of PyTorch does not see the card.")
        return
    for name in names:
        work = plan.targets[name][0], (1, 1 + NODES), plan.context
        try:
            yield name, pytorch.pass_seconds(*work, on_card=on_card)
        except Exception as error:  # Not every family compiles in every release.
            print(f"transformers is left out for {name}: {first_line(error)}")
        pytorch.release()


def rows(
    plan: Plan, name: str, kernels: Implementation, limit: float, theirs: list[float] | None
) -> Iterator[Row]:
    (settings, drafters), (layer, _) = plan.targets[name], next(iter(plan.targets.values()))
    target, times = random_target(settings, kernels), []
    for kind in ("plain", *drafters):
        drafter = random_drafter(kind, target, settings, layer)
        programs = Programs(target, drafter, 2 * plan.context, fixed=True)
        times.append(ours := time_random_round(programs, plan.context))
        other = theirs[kind != "plain"] if theirs else None
        yield {
            "model": name.rjust(11),
            "drafter": kind.rjust(13),
            "ms": f"{ours.seconds * 1e3:.2f}",
            "of bandwidth": f"{ours.share_of(limit):.0%}",
            "steps": f"{ours.seconds / times[0].seconds:.2f}",
            "transformers ms": f"{other * 1e3:.2f}" if other else "-",
            "speed-up": f"{other / ours.seconds:.2f}" if other else "-",
        }


def time_random_round(programs: Programs, context: int) -> RoundTime:
    """After a random text that was never prefilled, which saves compiling that."""
    text = np.random.default_rng(0).integers(programs.vocab_size, size=(1, programs.limit))
    given = programs.target, programs.drafter, jnp.asarray(text), jnp.array([context])
    request = core.Sampler.create(), core.Stop.create(programs.vocab_size, context)
    return time_round(programs, BatchState(*request, core.start(*given, programs.limit)), context)


if __name__ == "__main__":
    run(main, __doc__)
