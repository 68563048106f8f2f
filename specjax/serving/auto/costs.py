"""What a round costs on this device, for each budget: measured briefly, and then kept in a file."""

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from pallas_kernels import cache_folder, make_writable, thread_count, uses_cpu_kernels
from specjax.atomic import replacing
from specjax.machine import device_name
from specjax.serving import budgets
from specjax.serving.programs import BatchState, Programs, Seconds
from specjax.sharding.hosts import broadcast

logger = logging.getLogger(__name__)

FORMAT = 3
"""It also rises when rounds become cheaper or dearer, so that older measurements are not used."""

_SHORTEST_CONTEXT = 256
# Every point is timed once a pass, until so many times of each are this close to their median.
_PASSES, _AGREEING, _STEADY = 7, 3, 1.05


class Grid(NamedTuple):
    """What is measured: numbers of live `rows`, by `trees` of some room with some live nodes."""

    rows: tuple[int, ...]
    trees: tuple[tuple[int, int], ...]

    @staticmethod
    def of(sizes: tuple[int, ...], batch: int, *, skips_padding: bool) -> "Grid":
        if not skips_padding:
            return Grid((batch,), tuple((size, size) for size in (0, *sizes)))
        lives = ((n, live) for n in sizes for live in sorted({0, min(2, n), min(5, n), n}))
        return Grid(tuple(sorted({1, max(batch // 4, 1), batch})), ((0, 0), *lives))


class Costs(NamedTuple):
    """The seconds of a round at each point of a grid. Between the points they are interpolated.

    A `call` of the loop costs some more, however many rounds it has.
    """

    grid: Grid
    seconds: Float[np.ndarray, "rows trees"]
    call: float = 0.0

    def of(self, rows: int, nodes: int, live: Any = 0) -> Any:
        """With room for `nodes` drafts, of which a row verifies `live` on average."""
        own = [index for index, (room, _) in enumerate(self.grid.trees) if room == nodes]
        times = [np.interp(rows, self.grid.rows, self.seconds[:, index]) for index in own]
        return np.interp(live, [self.grid.trees[index][1] for index in own], times)


def context_of(length: float, capacity: int) -> int:
    """The nearest of the context lengths that are measured: 256, 1,024, 4,096 and so on."""
    context = _SHORTEST_CONTEXT
    while length > 2 * context:
        context *= 4
    return max(min(context, capacity - 2), 0)


def grid_for(runner: Programs, batch: int) -> Grid:
    native = uses_cpu_kernels(runner.target.precision.implementation)
    return Grid.of(budgets.sizes_for(runner, batch), batch, skips_padding=native)


def find(
    runner: Programs, seconds: Seconds, rows: BatchState, context: int
) -> tuple[BatchState, Costs]:
    """The costs for a batch of this shape, and the batch as it was. Processes agree on them."""
    grid = grid_for(runner, len(rows.state.done))
    samples = bool(runner.get(rows.sampler.temperature).any())
    path = _path(runner, (*rows.state.tokens.shape, samples, context), grid)
    times = broadcast(_read(path, grid), runner.mesh)
    if times is None:
        logger.info("Measuring what rounds cost with %d tokens of context", context)
        rows, times, is_steady = _measure(runner, seconds, rows, context, grid)
        if is_steady:  # What a busy machine gave serves this engine alone.
            with contextlib.suppress(OSError), replacing(path) as partial:
                make_writable(path.parent)
                partial.write_text(json.dumps({"format": FORMAT, "seconds": times}))
    rounds, call = np.array(times)[:, :-1], float(np.array(times)[:, -1].min())
    return rows, Costs(grid, np.maximum(rounds - call, rounds / 2), call)


def _measure(
    runner: Programs, seconds: Seconds, rows: BatchState, context: int, grid: Grid
) -> tuple[BatchState, list[list[float]], bool]:
    """Rounds of the batch itself that may emit nothing, so they need no cache of their own.

    They write nothing but `done`. All their time counts as compilation. The times are of calls with
    one round, and in the last column with none.
    """
    batch, stop, samples = len(rows.state.done), rows.stop, []
    own = runner.get(rows.state.done), runner.get(rows.state.cache.length)
    rows = rows._replace(
        stop=stop._replace(max_new_tokens=runner.put(np.full(batch, -(2**30), "i4")))
    )

    def with_rows(done: np.ndarray, lengths: np.ndarray) -> BatchState:
        cache = rows.state.cache._replace(length=runner.put(lengths))
        return runner.with_done(rows._replace(state=rows.state._replace(cache=cache)), done)

    calls = [*((*tree, 1) for tree in grid.trees), (0, 0, 0)]
    typical, is_steady = np.zeros((0, 0)), False
    with runner.lock:
        while not is_steady and len(samples) < _PASSES:
            times = np.zeros((len(grid.rows), len(calls)))
            for row, column in np.ndindex(times.shape):
                (nodes, live, rounds), spent = calls[column], Seconds(float)
                rows = with_rows(np.arange(batch) >= grid.rows[row], np.full(batch, context, "i4"))
                budget = budgets.Budget(nodes, np.full((1, 1), np.inf), live)
                rows, _ = budgets.decode(runner, spent, rows, budget, rounds, 1)
                times[row, column] = spent["decode"]
                seconds["compile"] += sum(spent.values())
            samples.append(broadcast(times.tolist(), runner.mesh))
            typical, is_steady = _summarise(np.array(samples))
    return with_rows(*own)._replace(stop=stop), typical.tolist(), is_steady


def _summarise(samples: Float[np.ndarray, "passes rows calls"]) -> tuple[np.ndarray, bool]:
    """A machine's speed drifts, so each time counts as a share of its own pass."""
    paces = np.exp(np.log(samples[..., :-1]).mean(axis=(1, 2)))
    shares = samples / paces[:, None, None]
    typical = np.median(shares, axis=0)
    agreeing = np.sum(np.abs(np.log(shares / typical)) <= np.log(_STEADY), axis=0)
    return typical * paces.min(), bool(np.all(agreeing[:, :-1] >= _AGREEING))


def _path(runner: Programs, work: tuple[int, ...], grid: Grid) -> Path:
    """Named after all that the times depend on. The values of weights are not among that."""
    target: Any = runner.target
    drafters = getattr(runner.drafter, "members", ())
    facts = [
        *(FORMAT, jax.__version__, device_name(), thread_count(), work, grid),
        *(target.precision.dtype, target.precision.implementation, target.config),
        runner.mesh and dict(runner.mesh.shape),
        [(x.shape, x.dtype.name) for x in runner.models.leaves],
        [
            (type(d).__name__, *(getattr(d, n, None) for n in ("config", "search", "noise_aware")))
            for d in (runner.drafter, *drafters)
        ],
    ]
    return cache_folder("costs") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}.json"


def _read(path: Path, grid: Grid) -> list[list[float]] | None:
    """None if the file is missing, damaged or of another format. It is then measured anew."""
    try:
        stored = json.loads(path.read_bytes())
        times = np.array(stored["seconds"], float)
        shape = len(grid.rows), len(grid.trees) + 1
        is_whole = stored["format"] == FORMAT and times.shape == shape
    except (OSError, ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return times.tolist() if is_whole and np.all(np.isfinite(times) & (times > 0)) else None
