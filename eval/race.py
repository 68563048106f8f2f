"""specjax against transformers and llama.cpp on a CPU: the same prompts, threads and precision.

Each entry is a process, and they take turns prompt by prompt. First the peers choose their fastest
settings in heats, on other prompts. `OUT` keeps those choices, and gets the results.
"""

import contextlib
import hashlib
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
    """It has answered once."""
    first = min(requests, key=lambda request: len(request.prompt))
    # Backwards, so that a drafter which remembers text learns nothing of the race.
    first = first._replace(prompt=first.prompt[::-1])
    runner = stack.enter_context(contextlib.closing(start(settings, first)))
    runner.run(first)
    return runner


def in_turn(indices: Sequence[int], number: int) -> list[int]:
    """Who goes first changes with the request's `number`."""
    return [indices[(number + turn) % len(indices)] for turn in range(len(indices))]


def fastest(settings: Settings, changes: Sequence[Settings], heat: Sequence[Request]) -> Settings:
    """A change that fails is named, and left out."""
    if len(changes) == 1:
        return changes[0]
    runners: dict[int, Runner] = {}
    laps: list[list[Lap]] = [[] for _ in changes]
    with contextlib.ExitStack() as stack:
        for index, change in enumerate(changes):
            try:
                runners[index] = warmed(stack, settings | change, heat)
            except RunnerError as error:
                print(f"  failed  {change}: {error}")
        for number, request in enumerate(heat):
            for index in in_turn(list(runners), number):
                try:
                    laps[index].append(runners[index].lap(request))
                except RunnerError as error:
                    print(f"  failed  {changes[index]}: {error}")
                    del runners[index]
    if not (speeds := {index: race_report.speed(laps[index]) for index in runners}):
        raise SystemExit("None of these settings runs.")
    for index, speed in speeds.items():
        print(f"  {speed:6.1f}  {changes[index]}", flush=True)
    return changes[max(speeds, key=speeds.__getitem__)]


def tuned(entries: Sequence[Entry], heat: Sequence[Request], path: Path) -> list[Entry]:
    """Each with all its settings. The file has the winners of the heats that have been run."""
    winners, found = json.loads(path.read_text()) if path.exists() else {}, {}
    requests = hashlib.sha256(json.dumps(heat).encode()).hexdigest()[:16]
    for entry in entries:
        settings = (found[entry.parent].settings if entry.parent else {}) | entry.settings
        for changes in entry.heats:
            key = json.dumps([device_name(), requests, settings, changes])
            if key not in winners:
                print(f"Heat: {entry.name}", flush=True)
                winners[key] = fastest(settings, changes, heat)
                path.write_text(json.dumps(winners, indent=1))
            settings = settings | winners[key]
        found[entry.name] = entry._replace(settings=settings)
    return list(found.values())


def race(
    entries: Sequence[Entry], requests: Sequence[Request], probes: Probes
) -> tuple[list[race_report.Result], float, float]:
    """The results, and the best bandwidth and arithmetic that probes showed between the laps."""
    with contextlib.ExitStack() as stack:
        runners = [warmed(stack, entry.settings, requests) for entry in entries]
        laps: list[list[Lap]] = [[] for _ in entries]
        bandwidth, arithmetic = 0.0, 0.0
        for number, request in enumerate(requests):
            for index in in_turn(range(len(entries)), number):
                laps[index].append(runners[index].lap(request))
            bandwidth = max(bandwidth, probes.bytes_per_second())
            arithmetic = max(arithmetic, probes.operations_per_second())
            print(f"Prompt {number + 1} of {len(requests)}", end="\r", flush=True)
        results = [
            race_report.Result(entry, own, runner.peak_bytes(), runner.start_seconds)
            for entry, runner, own in zip(entries, runners, laps, strict=True)
        ]
    return results, bandwidth, arithmetic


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
        llama_cpp: Its source, with `llama-server` and `llama-quantize` built in `build`.
        drafter: It drafts together with lookup, as the default does.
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
    results, bandwidth, arithmetic = race(
        tuned(entries, heat, out / "heats.json"), requests, Probes(engine.kernels)
    )

    lengths = [len(request.prompt) for request in requests]
    memory_limit = bandwidth / work(engine, 1, statistics.mean(lengths) + max_new_tokens / 2)[0]
    config = engine.target.config  # Prefill needs the head only for its last row.
    operations = sum(work(engine, length, 0)[1] for length in lengths) / sum(lengths)
    prefill_limit = arithmetic / (operations - 2 * config.vocab_size * config.hidden_size)
    title = f"{Path(target).name} on {threads} cores: {device_name()}"
    cells = race_report.table(results, sum(lengths), is_greedy=not temperature)
    text = (
        f"{title}, {engine.kernels} kernels. {len(requests)} prompts at temperature "
        f"{temperature:g}. Memory read at best {bandwidth / 1e9:.1f} GB/s, which limits plain "
        f"decoding at 16 bits to {memory_limit:.0f} tokens a second. Arithmetic reached "
        f"{arithmetic / 1e9:.0f} GFLOP/s, which limits prefill to {prefill_limit:.0f}.\n\n"
        f"{markdown_table(cells)}\n\n{race_report.choices(results)}\n"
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
