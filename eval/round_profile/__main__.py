"""Where the time of a plain step, a drafted round and a prefill goes on a CPU.

JAX's profiler times each operation of the compiled programs, and the loop's named scopes say which
part it belongs to. The programs take turns on each prompt. Their limit is the target's roofline, as
in `roofline.py`, for the best bandwidth and arithmetic of the run. A shared machine's bandwidth
moves, so the limit at the median of its probes is shown too.
"""

import collections
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from eval.race.entries import with_lookup
from eval.race.report import processor
from roofline import prefill_work, work

import specjax
from pallas_kernels.cpu import build
from pallas_kernels.cpu.limits import Probes
from specjax import core
from specjax.cli.flags import DEFAULT_TARGET
from specjax.drafters import Plain
from specjax.evaluation.markup import markdown_table
from specjax.evaluation.prompt_sets import first_prompts, open_prompts
from specjax.serving import programs

# The first that matches an operation's line in the compiled text has it.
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
    """Each part's time, from (start, end, part). Where threads overlap, the earlier one has it."""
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
        """Runs it once as it is, and once traced."""
        self._time(WHOLE, arguments)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                state = self._time(TRACED, arguments)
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
        self.seconds[BETWEEN] = self.seconds[TRACED] - sum(self.seconds[part] for part in PARTS)
        self.count += max(int(state.round_count[0]), 1)
        return state

    def _time(self, name: str, arguments: tuple[Any, ...]) -> core.State:
        models, *others = arguments
        others = jax.block_until_ready(jax.tree.map(jax.numpy.copy, others))  # A state is donated.
        began = time.perf_counter()
        state = jax.block_until_ready(self.compiled(models, *others))
        self.seconds[name] += time.perf_counter() - began
        return state


def main(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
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
    opened, engine = open_prompts(prompts), specjax.load(target, None, dtype="bfloat16")
    if engine.kernels not in build.VARIANTS:
        raise SystemExit(f"This benchmark needs the CPU kernels, not {engine.kernels}.")
    sets = first_prompts(engine, opened, {"max_new_tokens": 1}, limit)
    texts = [ids for own in sets.values() for ids in own]
    capacity = max(map(len, texts)) + rounds * (1 + max(nodes))
    capacity = max(programs.FIRST_BUCKET, 1 << capacity.bit_length())
    stop = core.Stop.create(engine.vocab_size, capacity)
    request = core.Sampler.create(temperature=temperature), stop
    drafted = {n: engine.with_drafter(**with_lookup(drafter), nodes=n).drafter for n in nodes}
    drafters = {0: Plain()} | drafted

    probes, bandwidths, peak = Probes(engine.kernels), [], 0.0
    decoders: dict[int, Program] = {}
    prefill, cached = None, collections.defaultdict(list)
    for ids in texts:
        for count, own in drafters.items():
            given = programs.FlatModules.of((engine.target, own)), *request
            prompt = programs.padded([ids], 1, capacity)
            start = programs.prefill_program(*given, *prompt)
            if count == nodes[0]:
                prefill = prefill or Program(programs.prefill_program, *given, *prompt)
                prefill.measure(*given, *prompt)
            if count not in decoders:
                decoders[count] = Program(programs.decode_program, *given, start, np.int32(rounds))
            end = decoders[count].measure(*given, start, np.int32(rounds))
            cached[count].append((len(ids) + int(end.cache.length[0])) / 2)
            bandwidths.append(probes.bytes_per_second())
        peak = max(peak, probes.operations_per_second())

    assert prefill
    needs = [work(engine, 1 + count, float(np.mean(cached[count]))) for count in decoders]
    needs.append(np.mean([prefill_work(engine, len(ids)) for ids in texts], axis=0))
    timed = [*decoders.values(), prefill]
    titles = [f"{count} nodes" if count else "Plain" for count in decoders]
    cells = [["Milliseconds", *titles, f"Prefill of {np.mean([*map(len, texts)]):.0f} tokens"]]
    for part in (*PARTS, BETWEEN, TRACED, WHOLE):
        cells.append([part, *(f"{1e3 * own.seconds[part] / own.count:.2f}" for own in timed)])
    best, median = max(bandwidths), float(np.median(bandwidths))
    for title, rate in (("Memory's limit", best), ("The same at the median bandwidth", median)):
        cells.append([title, *(f"{1e3 * size / rate:.2f}" for size, _ in needs)])
    cells.append(["Arithmetic's limit", *(f"{1e3 * flops / peak:.2f}" for _, flops in needs)])
    print(f"{Path(target).name} on {processor()}, {engine.kernels} kernels")
    print(f"Bandwidth {best / 1e9:.1f} GB/s at best, and {median / 1e9:.1f} at the median")
    print(f"Arithmetic {peak / 1e9:.0f} GFLOP/s at best\n")
    print(markdown_table(cells))


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except specjax.SpecjaxError as error:
        raise SystemExit(str(error)) from error
