"""specjax against transformers and llama.cpp on a CPU: the same prompts, threads and precision.

Each entry is a process, and they take turns prompt by prompt. First the peers choose their fastest
settings in heats, on other prompts. `OUT` keeps those choices, and gets the results.
"""

import contextlib
import itertools
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import race_entries
import race_report
import tyro
from race_entries import Entry, Settings
from race_runners import Lap, Request, Runner, RunnerError, start
from roofline import work

import specjax
from pallas_kernels import thread_count
from pallas_kernels.cpu import build
from pallas_kernels.cpu.limits import Probes
from specjax.cli.flags import DEFAULT_TARGET
from specjax.cli.prompt_sets import first_prompts, open_prompts
from specjax.evaluation.markup import markdown_table
from specjax.machine import device_name


def warmed(stack: contextlib.ExitStack, settings: Settings, requests: Sequence[Request]) -> Runner:
    """It has met the shortest prompt, the longest and one between, and so has compiled."""
    ordered = sorted(requests, key=lambda request: len(request.prompt))
    runner = stack.enter_context(contextlib.closing(start(settings, ordered[0])))
    for request in (ordered[0], ordered[len(ordered) // 2], ordered[-1]):
        # Backwards, so that a drafter which remembers text learns nothing of the race.
        runner.run(request._replace(prompt=request.prompt[::-1]))
    return runner


def take_turns(runners: Sequence[Runner], request: Request, number: int) -> list[Lap]:
    """A lap of each. Who goes first changes with the request's `number`."""
    order = [(number + turn) % len(runners) for turn in range(len(runners))]
    laps = {index: runners[index].run(request) for index in order}
    return [laps[index] for index in sorted(laps)]


def fastest(settings: Settings, changes: Sequence[Settings], heat: Sequence[Request]) -> Settings:
    """A change that fails to start is named, and left out."""
    if len(changes) == 1:
        return changes[0]
    with contextlib.ExitStack() as stack:
        started = []
        for change in changes:
            try:
                started.append((change, warmed(stack, settings | change, heat)))
            except RunnerError as error:
                print(f"  failed  {change}: {error}")
        if not started:
            raise SystemExit("None of these settings runs.")
        changes, runners = zip(*started, strict=True)
        turns = [take_turns(runners, request, number) for number, request in enumerate(heat)]
    speeds = [race_report.speed(laps) for laps in zip(*turns, strict=True)]
    for change, speed in zip(changes, speeds, strict=True):
        print(f"  {speed:6.1f}  {change}", flush=True)
    return changes[speeds.index(max(speeds))]


def tuned(entries: Sequence[Entry], heat: Sequence[Request], path: Path) -> list[Entry]:
    """Each with all its settings. The file has the winners of the heats that have been run."""
    winners, found = json.loads(path.read_text()) if path.exists() else {}, {}
    for entry in entries:
        settings = (found[entry.parent].settings if entry.parent else {}) | entry.settings
        for changes in entry.heats:
            key = json.dumps([device_name(), heat[0].temperature, settings, changes])
            if key not in winners:
                print(f"Heat: {entry.name}", flush=True)
                winners[key] = fastest(settings, changes, heat)
                path.write_text(json.dumps(winners, indent=1))
            settings = settings | winners[key]
        found[entry.name] = entry._replace(settings=settings)
    return list(found.values())


def race(
    entries: Sequence[Entry], requests: Sequence[Request], probes: Probes
) -> tuple[list[race_report.Result], float]:
    """The results, and the best bandwidth that a probe showed between the laps."""
    with contextlib.ExitStack() as stack:
        runners = [warmed(stack, entry.settings, requests) for entry in entries]
        turns, bandwidth = [], 0.0
        for number, request in enumerate(requests):
            turns.append(take_turns(runners, request, number))
            bandwidth = max(bandwidth, probes.bytes_per_second())
            print(f"Prompt {number + 1} of {len(requests)}", end="\r", flush=True)
        return [
            race_report.Result(entry, list(laps), runner.peak_bytes(), runner.start_seconds)
            for entry, runner, laps in zip(entries, runners, zip(*turns, strict=True), strict=True)
        ], bandwidth


def main(
    prompts: list[str],
    heats: list[str],
    out: Path,
    llama_cpp: Path | None = None,
    transformers: bool = True,
    target: str = DEFAULT_TARGET,
    drafter: str = "auto",
    assistant: str | None = None,
    limit: int = 20,
    heat_limit: int = 2,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
) -> None:
    """Writes `race.md`, `race.svg` and `race.json`.

    Args:
        heats: Files of other prompts, on which the peers' settings are chosen.
        llama_cpp: Its source, with `llama-server` built in `build`.
        assistant: A smaller model of the same family, for the peers to draft with.
        limit: The prompts of each file.
        heat_limit: The same for the heats.
    """
    if set(map(Path.resolve, map(Path, prompts))) & set(map(Path.resolve, map(Path, heats))):
        raise SystemExit("The heats need other prompts than the race.")
    opened, engine = (
        map(open_prompts, (prompts, heats)),
        specjax.load(target, None, dtype="bfloat16"),
    )
    if engine.kernels not in build.VARIANTS:
        raise SystemExit(f"This benchmark needs the CPU kernels, not {engine.kernels}.")
    requests, heat = (
        [
            Request(ids, max_new_tokens, temperature, seed)
            for seed, ids in enumerate(itertools.chain(*sets.values()))
        ]
        for files, count in zip(opened, (limit, heat_limit), strict=True)
        for sets in [first_prompts(engine, files, {"max_new_tokens": max_new_tokens}, count)]
    )
    out.mkdir(parents=True, exist_ok=True)
    entries = race_entries.specjax_entries(target, drafter, threads := thread_count())
    if llama_cpp:
        entries += race_entries.llama_entries(llama_cpp, target, assistant, threads, out)
    if transformers:
        entries += race_entries.transformers_entries(target, assistant, threads)
    results, bandwidth = race(
        tuned(entries, heat, out / "heats.json"), requests, Probes(engine.kernels)
    )

    lengths = [len(request.prompt) for request in requests]
    memory_limit = bandwidth / work(engine, 1, statistics.mean(lengths) + max_new_tokens / 2)[0]
    title = f"{Path(target).name} on {threads} cores: {device_name()}"
    cells = race_report.table(results, sum(lengths), is_greedy=not temperature)
    text = (
        f"{title}, {engine.kernels} kernels. {len(requests)} prompts at temperature "
        f"{temperature:g}. Memory read at best {bandwidth / 1e9:.1f} GB/s, which limits plain "
        f"decoding at 16 bits to {memory_limit:.0f} tokens a second.\n\n{markdown_table(cells)}\n"
    )
    print(text)
    (out / "race.md").write_text(text)
    records = [
        {"name": entry.name, "settings": entry.settings, "laps": [lap._asdict() for lap in laps]}
        for entry, laps, *_ in results
    ]
    (out / "race.json").write_text(json.dumps(records))
    race_report.chart(results, memory_limit, title, out / "race.svg")


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except (RunnerError, specjax.SpecjaxError) as error:
        raise SystemExit(str(error)) from error
