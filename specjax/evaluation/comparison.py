"""Measures an experiment's rows on the same text, and keeps every result for the next run."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.evaluation import chimeras, intervals, store
from specjax.evaluation.experiment import Experiment, Method
from specjax.evaluation.recording import Recording, identity, record
from specjax.evaluation.replay import Replayer
from specjax.evaluation.speed import Timing, time_rounds
from specjax.machine import device_name
from specjax.serving.options import check_options, several
from specjax.settings import is_whole

logger = logging.getLogger(__name__)

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Grid:
    nodes: tuple[int, ...] = (15, 63)
    """The tree sizes."""
    temperatures: tuple[float, ...] = (0.0, 1.0)
    """The temperatures, which sample without top-k or top-p."""
    limit: int = 20
    """How many prompts to take from the start of each file."""
    max_new_tokens: int = 128
    """The most tokens in each answer."""
    seed: int = 0
    """The seed of the first prompt's answer."""
    anchors: int = 100
    """The positions at which every row's tree is searched for chimeras."""
    seconds: float = 2.0
    """The seconds for which each cell's rounds are timed."""

    def check(self) -> None:
        for name, values in (("nodes", self.nodes), ("temperatures", self.temperatures)):
            several(name, list(values))
        counts = [("nodes", count) for count in self.nodes]
        for name, count in (*counts, ("limit", self.limit), ("anchors", self.anchors)):
            if not is_whole(count, 1, 2**31):
                raise SpecjaxError(f"{name} must be a whole number, at least 1, not {count!r}.")
        if not self.seconds > 0:
            raise SpecjaxError(f"seconds must be above 0, not {self.seconds!r}.")
        for temperature in self.temperatures:
            check_options({**self.options(temperature), "seed": self.seed})

    def options(self, temperature: float) -> dict[str, Any]:
        unfiltered = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
        return {"temperature": temperature, "max_new_tokens": self.max_new_tokens, **unfiltered}


class Cell(NamedTuple):
    """One method at one budget and temperature. `key` hashes all that decides its trees."""

    row: Method
    nodes: int
    temperature: float
    engine: Engine
    key: str
    rounds: list[list[int]]
    passes: list[list[int]]


class MethodStudy:
    """The constructor replays every cell. `count_chimeras` and `time` add the slower figures."""

    def __init__(
        self, experiment: Experiment, grid: Grid, plain: Engine, prompts: Sequence[list[int]]
    ) -> None:
        self._grid, self._plain, self._folder = grid, plain, experiment.out / "results"
        store.make_folder(self._folder)
        self._recordings: dict[float, Recording] = {}
        self._cells: list[Cell] = []
        self._chimeras: dict[str, list[chimeras.Count]] = {}
        self._timings: dict[str, Timing] = {}
        arms = [(row, nodes) for row in experiment.rows for nodes in grid.nodes]
        engines = [experiment.engine(plain, *arm) for arm in arms]
        taps = sorted({tap for engine in engines for tap in engine.drafter.taps})
        for (row, nodes), engine in zip(arms, engines, strict=True):
            for temperature in row.temperatures:
                if temperature not in self._recordings:
                    self._recordings[temperature] = self._record(prompts, taps, temperature)
                self._cells.append(self._replay(row, nodes, temperature, engine))

    def count_chimeras(self) -> None:
        for temperature, recording in self._recordings.items():
            anchors = chimeras.sample_anchors(recording, self._grid.anchors)
            cells = {cell.key: cell for cell in self._cells if cell.temperature == temperature}
            rule = chimeras.UNLIKELY, chimeras.PLAUSIBLE, anchors
            paths = {key: store.path_of(self._folder, "chimeras", key, rule) for key in cells}
            if missing := [key for key in cells if store.read(paths[key]) is None]:
                logger.info("Counting chimeras at temperature %g", temperature)
                found = chimeras.at_anchors([cells[k].engine for k in missing], recording, anchors)
                for key, count in zip(missing, found, strict=True):
                    store.keep(paths[key], count)
            for key, path in paths.items():
                self._chimeras[key] = [chimeras.Count(*pair) for pair in store.read(path)]

    def time(self) -> None:
        grid = self._grid
        for cell in self._cells:
            path = store.path_of(self._folder, "timing", cell.key, grid.seconds, device_name())
            if store.read(path) is None:
                logger.info("Timing %s, %d nodes, temperature %g", cell.row.name, *cell[1:3])
                expected = self._recordings[cell.temperature], cell.rounds
                options = grid.options(cell.temperature)
                timing = time_rounds(
                    cell.engine, self._plain, *expected, grid.seconds, grid.seed, options
                )
                store.keep(path, timing)
            self._timings[cell.key] = Timing(*store.read(path))

    def figures(self) -> list[dict[str, Any]]:
        """An entry for each cell, with None for what has not been measured."""
        rounds = {(c.row.name, c.nodes, c.temperature): c.rounds for c in self._cells}
        entries = []
        for row, nodes, temperature, _, key, own, passes in self._cells:
            estimate, timing = intervals.tokens_per_round(own), self._timings.get(key)
            trees = self._chimeras.get(key)
            count = chimeras.Count.pooled(trees) if trees else None
            gains = {
                other: intervals.gain(own, rounds[other, nodes, temperature])._asdict()
                for other in row.over
                if (other, nodes, temperature) in rounds
            }
            entries.append(
                {
                    "row": row.name,
                    "nodes": nodes,
                    "temperature": temperature,
                    "tokens": sum(map(sum, own)),
                    "tokens_per_round": estimate.value,
                    "tokens_per_round_interval": estimate.interval,
                    "gains": gains,
                    "passes_per_round": intervals.tokens_per_round(passes).value,
                    "chimera_rate": count and count.rate,
                    "chimera_rate_interval": trees and intervals.share(trees).interval,
                    "chimera_count": count and count._asdict(),
                    "speedup": timing and timing.speedup(estimate.value),
                    "timing": timing and timing._asdict(),
                }
            )
        return entries

    def _record(
        self, prompts: Sequence[list[int]], taps: Sequence[int], temperature: float
    ) -> Recording:
        plain, seed, options = self._plain, self._grid.seed, self._grid.options(temperature)
        resolved = plain.resolve({**options, "seed": seed}).key()
        inputs = identity(plain), plain.kernels, prompts, resolved, taps
        path = store.path_of(self._folder, "recording", inputs).with_suffix(".npz")
        if not path.exists():
            logger.info("Recording %d answers at temperature %g", len(prompts), temperature)
            made = record(plain, prompts, taps, seed, **options)
            store.write(path, lambda file: np.savez(file, allow_pickle=False, **made._asdict()))
        return Recording.load(path)

    def _replay(self, row: Method, nodes: int, temperature: float, engine: Engine) -> Cell:
        recording = self._recordings[temperature]
        replayer = Replayer(engine, recording)
        key = replayer.digest()
        path = store.path_of(self._folder, "rounds", key)
        if store.read(path) is None:
            logger.info("Replaying %s, %d nodes, temperature %g", row.name, nodes, temperature)
            texts = map(replayer.rounds_and_passes, range(len(recording.lengths)))
            store.keep(path, list(zip(*texts, strict=True)))
        return Cell(row, nodes, temperature, engine, key, *store.read(path))


def write_table(out: Path, table: Mapping[str, Any]) -> None:
    store.keep(out / "table.json", {"format": FORMAT, **table}, indent=2)
