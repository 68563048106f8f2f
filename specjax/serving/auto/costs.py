"""What a round costs on this device, for each budget: measured briefly, and then kept in a file."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pallas_kernels import (
    Implementation,
    branches_are_cheap,
    cache_folder,
    kernel_choices,
    make_writable,
    matrices,
    row_cost,
    thread_count,
    uses_cpu_kernels,
)
from specjax import cache
from specjax.atomic import replacing
from specjax.core.budget import Budget
from specjax.machine import device_name
from specjax.serving.auto.policy import Curves
from specjax.serving.compilation.compiler import Seconds
from specjax.serving.programs import Programs
from specjax.serving.progress import waiting
from specjax.serving.state import BatchState
from specjax.sharding.hosts import broadcast
from specjax.sharding.mesh import replica_count

logger = logging.getLogger(__name__)

FORMAT = 6
"""It also rises when rounds become cheaper or dearer, so that older measurements are not used."""

_SHORTEST_CONTEXT = 256
# Every point is timed once a pass, until so many times of each are this close to their median.
_PASSES, _AGREEING, _STEADY = 7, 3, 1.05
# A timed round leaves out the commit of accepted tokens and the return to Python, and the plain one
# includes the drafter's observing. So drafting is taken to cost 5% more than was measured. In a
# batch it also makes rows end apart, which leaves slots idle, so the margin grows with the rows.
_MARGIN, _MARGIN_PER_DOUBLING, _WIDEST_MARGIN = 1.05, 0.05, 1.2
# The rows of a pass beyond which it is bound by arithmetic. For the CPU kernels, that is where they
# cost this many one-row passes.
_GPU_ROWS, _XLA_ROWS, _CPU_PASSES = 512, 32, 0.8


class CostGrid(NamedTuple):
    """What is measured: numbers of live `rows`, by `trees` of some room with some live nodes."""

    rows: tuple[int, ...]
    trees: tuple[tuple[int, int], ...]

    @property
    def widest(self) -> int:
        return max(self.trees)[0]

    @staticmethod
    def of(sizes: tuple[int, ...], batch: int, *, skips_padding: bool) -> "CostGrid":
        if not skips_padding:
            return CostGrid((batch,), tuple((size, size) for size in (0, *sizes)))
        lives = ((n, live) for n in sizes for live in sorted({0, min(2, n), min(5, n), n}))
        return CostGrid(tuple(sorted({1, max(batch // 4, 1), batch})), ((0, 0), *lives))


class Costs(NamedTuple):
    """The seconds of a round at each point of a grid. Between the points they are interpolated."""

    grid: CostGrid
    seconds: Float[np.ndarray, "rows trees"]
    is_steady: bool = True

    def curves(self, rows: int) -> Curves:
        times = np.array([np.interp(rows, self.grid.rows, column) for column in self.seconds.T])
        rooms, drafts = np.array(self.grid.trees).T
        margin = min(_MARGIN + _MARGIN_PER_DOUBLING * np.log2(rows), _WIDEST_MARGIN)
        relative = margin * times / times[0]
        return {
            room: np.interp(np.arange(room + 1), drafts[rooms == room], relative[rooms == room])
            for room in set(rooms.tolist()) - {0}
        }


def tree_sizes(nodes: int, batch: int, implementation: Implementation) -> tuple[int, ...]:
    """The room of the programs that draft, largest first. The CPU kernels need only one."""
    if uses_cpu_kernels(implementation):
        rows = round(_CPU_PASSES / row_cost(implementation))
    else:
        rows = _XLA_ROWS if branches_are_cheap(implementation) else _GPU_ROWS
    wide = min(nodes, max(rows // batch - 1, 3 if batch > 1 else nodes))
    if uses_cpu_kernels(implementation) or wide < 7:
        return (wide,)
    return wide, (wide + 1) // 4 - 1


def context_of(length: float) -> int:
    """The nearest of the context lengths that are measured: 256, 1,024, 4,096 and so on."""
    context = _SHORTEST_CONTEXT
    while length > 2 * context:
        context *= 4
    return context


def grid_for(programs: Programs, batch: int) -> CostGrid:
    """The CPU kernels skip padding, and on any device padding reads no experts."""
    target = programs.target
    kernels, per_device = target.precision.implementation, -(-batch // replica_count(programs.mesh))
    skips_padding = uses_cpu_kernels(kernels) or bool(target.config.mixtures)
    sizes = tree_sizes(programs.nodes, per_device, kernels)
    return CostGrid.of(sizes, batch, skips_padding=skips_padding)


def budgets_for(programs: Programs, batch: int) -> list[Budget | None]:
    """One for each program that a batch of this size may run."""
    return [forcing(room, 0) for room in sorted(dict(grid_for(programs, batch).trees))]


def compile_budgets(programs: Programs, seconds: Seconds, rows: BatchState) -> BatchState:
    """Every program for a batch of this shape, so that no later request has to wait for one."""
    batch, spent = len(rows.state.done), Seconds(float)
    for budget in budgets_for(programs, batch):
        rows, _ = programs.decode(spent, rows, 0, 1, budget, grid_for(programs, batch).widest)
    seconds["compile"] += spent["compile"]
    return rows


def find(
    programs: Programs, seconds: Seconds, rows: BatchState, context: int, *, insists: bool = False
) -> tuple[BatchState, Costs]:
    """The costs for a batch of this size, and the batch as it was. Processes agree on them.

    If it `insists`, it does not take stored times that a busy machine gave.
    """
    batch, capacity = rows.state.tokens.shape
    grid, samples = grid_for(programs, batch), bool(programs.get(rows.sampler.temperature).any())
    path = _path(programs, (batch, samples, context), grid)
    times, is_steady = broadcast(_read(path, grid), programs.mesh)
    if times is None or (insists and not is_steady):
        logger.info("Measuring what rounds cost with %d tokens of context", context)
        with waiting(lambda: "timing rounds"):
            held = max(min(context, capacity - 2), 0)
            rows, times, is_steady = _measure(programs, seconds, rows, held, grid)
        stored = {"format": FORMAT, "seconds": times, "steady": is_steady}
        with contextlib.suppress(OSError), replacing(path) as partial:
            make_writable(path.parent)
            partial.write_text(json.dumps(stored | {"choices": kernel_choices()}))
    rounds, call = np.array(times)[:, :-1], float(np.array(times)[:, -1].min())
    return rows, Costs(grid, np.maximum(rounds - call, rounds / 2), is_steady)


def forcing(room: int, drafts: int) -> Budget:
    """A budget under which every row verifies so many drafts."""
    prices = np.where(np.arange(room + 1) == drafts, 0, np.inf)
    return Budget(prices[None].astype(np.float32), np.float32(1))


def _measure(
    programs: Programs, seconds: Seconds, rows: BatchState, context: int, grid: CostGrid
) -> tuple[BatchState, list[list[float]], bool]:
    """Time rounds of the batch itself that may emit nothing, so they need no cache of their own.

    The rows get random text, since rows with equal tokens would read the same experts. The times
    are of calls with one round, and in the last column with none. They count as compilation.
    """
    (batch, capacity), stop, samples = rows.state.tokens.shape, rows.stop, []
    own = [*map(programs.get, (rows.state.done, rows.state.cache.length, rows.state.tokens))]
    text = np.random.default_rng(0).integers(
        programs.vocab_size, size=(batch, capacity), dtype="i4"
    )
    rows = rows._replace(
        stop=stop._replace(max_new_tokens=programs.put(np.full(batch, -(2**30), "i4")))
    )

    def with_rows(*arrays: np.ndarray) -> BatchState:
        done, lengths, tokens = programs.put(tuple(map(np.array, arrays)))
        cache = rows.state.cache._replace(length=lengths)
        return rows._replace(state=rows.state._replace(done=done, cache=cache, tokens=tokens))

    calls = [*((*tree, 1) for tree in grid.trees), (0, 0, 0)]
    typical, is_steady = np.zeros((0, 0)), False
    while not is_steady and len(samples) < _PASSES:
        times = np.zeros((len(grid.rows), len(calls)))
        for row, column in np.ndindex(times.shape):
            (room, drafts, rounds), spent = calls[column], Seconds(float)
            rows = with_rows(
                np.arange(batch) >= grid.rows[row], np.full(batch, context, "i4"), text
            )
            rows, _ = programs.decode(spent, rows, rounds, 1, forcing(room, drafts), grid.widest)
            times[row, column] = spent["decode"]
            seconds["compile"] += sum(spent.values())
        samples.append(broadcast(times.tolist(), programs.mesh))
        typical, is_steady = _summarise(np.array(samples))
    return with_rows(*own)._replace(stop=stop), typical.tolist(), is_steady


def _summarise(samples: Float[np.ndarray, "passes rows calls"]) -> tuple[np.ndarray, bool]:
    """A machine's speed drifts, so each time counts as a share of its own pass."""
    paces = np.exp(np.log(samples[..., :-1]).mean(axis=(1, 2)))
    shares = samples / paces[:, None, None]
    typical = np.median(shares, axis=0)
    agreeing = np.sum(np.abs(np.log(shares / typical)) <= np.log(_STEADY), axis=0)
    return typical * paces.min(), bool(np.all(agreeing[:, :-1] >= _AGREEING))


def _path(programs: Programs, work: tuple[int, ...], grid: CostGrid) -> Path:
    """Named after all that the times depend on. The values of weights are not among that."""
    target: Any = programs.target
    drafters = getattr(programs.drafter, "members", ())
    facts = [
        *(FORMAT, jax.__version__, device_name(), thread_count(), work, grid),
        *(target.precision.dtype, target.precision.implementation, target.config),
        programs.mesh and dict(programs.mesh.shape),
        [(x.shape, x.dtype.name) for x in programs.models.leaves],
        [matrix.coding for matrix in matrices(target)],
        [
            (type(d).__name__, *(getattr(d, n, None) for n in ("config", "search", "noise_aware")))
            for d in (programs.drafter, *drafters)
        ],
    ]
    return cache_folder("costs") / f"{cache.digest(facts)}.json"


def _read(path: Path, grid: CostGrid) -> tuple[list[list[float]] | None, bool]:
    """None if the file is missing, damaged or of another format, or if other kernels run now."""
    try:
        stored = json.loads(path.read_bytes())
        times, is_steady = np.array(stored["seconds"], float), stored["steady"] is True
        shape = len(grid.rows), len(grid.trees) + 1
        is_whole = stored["format"] == FORMAT and times.shape == shape
        then, now = dict(stored["choices"]), kernel_choices()
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None, False
    is_whole &= all(now.get(case, choice) == choice for case, choice in then.items())
    is_whole = is_whole and np.all(np.isfinite(times) & (times > 0))
    return (times.tolist(), is_steady) if is_whole else (None, False)
