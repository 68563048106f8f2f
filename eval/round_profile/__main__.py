"""Where the time of a plain step, a drafted round and a prefill goes on a CPU.

JAX's profiler times each operation of the compiled programs, and the loop's named scopes say which
part it belongs to. The programs take turns on each prompt. Their limit is the target's roofline, as
in `eval.roofline`, for the best bandwidth and arithmetic of the run. A shared machine's bandwidth
moves, so the limit at the median of its probes is shown too.
"""

import collections
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from eval.common.decoding import mixed_prompts, prefilled, with_lookup
from eval.common.limits import Limits, prefill_work
from eval.common.report import run
from eval.common.timing import timed_on_copy
from specjax import core
from specjax.cli.flags import DEFAULT_TARGET
from specjax.doctor.limits import processor, work
from specjax.evaluation.markup import markdown_table
from specjax.serving import programs

# An operation belongs to the first part whose pattern matches its line in the compiled text.
PARTS = {
    "Drafting and tree search": r"/(propose|observe)/",
    "Output head": r"/head/",
    "Layers' products": r"_linear\".*/verify/|_mix_experts\"",
    "Attention, with its rotation": r"/verify/.*/attention/",
    "Choosing tokens": r"/(choose|accept)/",
    "Commit": r"/commit/",
    "Other operations": "",
}
BETWEEN, TRACED, WHOLE = "Between operations", "All, while traced", "All"
_ENCLOSES_OTHERS = re.compile(r" (while|conditional|call)\(")


def parts_of(compiled_text: str) -> dict[str, str]:
    """The part of each operation, by its name."""
    return {
        name: next(part for part, pattern in PARTS.items() if re.search(pattern, line))
        for name, line in re.findall(r"^ +(?:ROOT )?%(\S+) =(.*)", compiled_text, re.MULTILINE)
        if not _ENCLOSES_OTHERS.search(line)
    }


def summed(events: Iterable[tuple[float, float, str]]) -> collections.defaultdict[str, float]:
    """Each part's time, from (start, end, part). Overlapping time goes to the earlier event."""
    totals, covered = collections.defaultdict(float), -np.inf
    for start, end, part in sorted(events):
        totals[part] += max(end - max(start, covered), 0)
        covered = max(covered, end)
    return totals


class Program:
    """A compiled program, with the seconds of its calls so far, and their rounds or prompts."""

    def __init__(self, program: Any, *arguments: Any) -> None:
        self.compiled = program.lower(*arguments).compile()
        self.parts = parts_of(self.compiled.as_text())
        self.seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        self.count = 0

    def measure(self, *arguments: Any) -> core.State:
        """Run the program once untraced, and once traced."""
        self.seconds[WHOLE] += timed_on_copy(self.compiled, *arguments)[0]
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                seconds, state = timed_on_copy(self.compiled, *arguments)
            (path,) = Path(folder).rglob("*.xplane.pb")
            trace = jax.profiler.ProfileData.from_file(str(path))
        events = (
            (event.start_ns, event.end_ns, self.parts[event.name])
            for plane in trace.planes
            for line in plane.lines
            for event in line.events
            if event.name in self.parts
        )
        for part, nanoseconds in summed(events).items():
            self.seconds[part] += nanoseconds / 1e9
        self.seconds[TRACED] += seconds
        self.seconds[BETWEEN] = self.seconds[TRACED] - sum(self.seconds[part] for part in PARTS)
        self.count += max(int(state.round_count[0]), 1)
        return state


def main(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
    quantize: str | None = None,
    drafter: str = "auto",
    nodes: tuple[int, ...] = (5, 15),
    limit: int = 2,
    rounds: int = 24,
    temperature: float = 0.0,
) -> None:
    """Prints milliseconds for each round, or for each prompt's prefill with the drafter.

    Args:
        drafter: It drafts together with lookup, as the default does.
        limit: The prompts of each file.
        rounds: The most that are run on each prompt.
    """
    engine = specjax.load(target, None, dtype="bfloat16", quantize=quantize)
    limits, texts = Limits(engine.kernels), mixed_prompts(engine, prompts, limit, 1)
    capacity = max(map(len, texts)) + rounds * (1 + max(nodes))
    capacity = max(programs.FIRST_BUCKET, 1 << capacity.bit_length())
    engines = {0: engine} | {n: engine.with_drafter(**with_lookup(drafter), nodes=n) for n in nodes}

    decoders: dict[int, Program] = {}
    prefill, cached = None, collections.defaultdict(list)
    for ids in texts:
        for count, own in engines.items():
            call = prefilled(own, ids, capacity, rounds, temperature)
            if count == nodes[0]:
                arguments = *call[:3], *programs.padded([ids], 1, capacity)
                prefill = prefill or Program(programs.prefill_program, *arguments)
                prefill.measure(*arguments)
            if count not in decoders:
                decoders[count] = Program(programs.decode_program, *call)
            end = decoders[count].measure(*call)
            cached[count].append((len(ids) + int(end.cache.length[0])) / 2)
            limits.sample()

    assert prefill
    needs = [work(engine.target, 1 + count, float(np.mean(cached[count]))) for count in decoders]
    needs.append(np.mean([prefill_work(engine, len(ids)) for ids in texts], axis=0))
    timed = [*decoders.values(), prefill]
    titles = [f"{count} nodes" if count else "Plain" for count in decoders]
    cells = [["Milliseconds", *titles, f"Prefill of {np.mean([*map(len, texts)]):.0f} tokens"]]
    for part in (*PARTS, BETWEEN, TRACED, WHOLE):
        cells.append([part, *(f"{1e3 * own.seconds[part] / own.count:.2f}" for own in timed)])
    best, median, peak = max(limits.bandwidths), np.median(limits.bandwidths), max(limits.peaks)
    for title, rate in (("Memory's limit", best), ("The same at the median bandwidth", median)):
        cells.append([title, *(f"{1e3 * size / rate:.2f}" for size, _ in needs)])
    cells.append(["Arithmetic's limit", *(f"{1e3 * flops / peak:.2f}" for _, flops in needs)])
    print(f"{Path(target).name} on {processor()}, {engine.kernels} kernels")
    print(f"Bandwidth {best / 1e9:.1f} GB/s at best, and {median / 1e9:.1f} at the median")
    print(f"Arithmetic {peak / 1e9:.0f} GFLOP/s at best\n")
    print(markdown_table(cells))


if __name__ == "__main__":
    run(main, __doc__)
