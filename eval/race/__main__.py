"""specjax against transformers and llama.cpp on a CPU: the same prompts, threads and precision.

Each entry is a process, and they take turns prompt by prompt. First the peers choose their fastest
settings in heats, on other prompts. `OUT` gets the results, and keeps the heats in `heats.json`:
delete that to run them again.
"""

import contextlib
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import race_entries
import race_report
import tyro
from eval.race.entries import Entry
from eval.race.heats import tuned
from eval.race.runners import Lap, Request, Runner, RunnerError, in_turn, warmed
from roofline import prefill_work, work

import specjax
from pallas_kernels import thread_count
from pallas_kernels.cpu import build
from pallas_kernels.cpu.limits import Probes
from specjax.cli.flags import DEFAULT_TARGET
from specjax.drafters.lookup import Lookup
from specjax.evaluation.markup import markdown_table
from specjax.evaluation.prompt_sets import first_prompts, open_prompts


def race(
    entries: Sequence[Entry], requests: Sequence[Request], probes: Probes
) -> tuple[list[race_report.Result], float, float]:
    """The results, and the best bandwidth and arithmetic that probes showed between the laps.

    A peer that fails to start, or on the way, has no result.
    """
    runners: dict[int, Runner] = {}
    laps: list[list[Lap]] = [[] for _ in entries]

    @contextlib.contextmanager
    def may_fail(index: int) -> Iterator[None]:
        try:
            yield
        except RunnerError as error:
            if entries[index].name == race_entries.PLAIN:
                raise
            print(f"  failed  {entries[index].name}: {error}")
            runners.pop(index, None)

    with contextlib.ExitStack() as stack:
        for index, entry in enumerate(entries):
            with may_fail(index):
                runners[index] = warmed(stack, entry.settings, requests)
        bandwidth, arithmetic = 0.0, 0.0
        for number, request in enumerate(requests):
            for index in in_turn(list(runners), number):
                with may_fail(index):
                    laps[index].append(runners[index].lap(request))
            bandwidth = max(bandwidth, probes.bytes_per_second())
            arithmetic = max(arithmetic, probes.operations_per_second())
            print(f"Prompt {number + 1} of {len(requests)}", end="\r", flush=True)
        results = [
            race_report.Result(entries[i], laps[i], runner.peak_bytes(), runner.start_seconds)
            for i, runner in runners.items()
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
    if assistant and not (transformers or llama_cpp):
        raise SystemExit("--assistant is for transformers and llama.cpp, and neither takes part.")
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
    entries = race_entries.specjax_entries(target, drafter, threads := thread_count())
    # A wrong drafter is refused here, before the heats.
    only_looks_up = isinstance(engine.with_drafter(**entries[-1].settings).drafter, Lookup)
    out.mkdir(parents=True, exist_ok=True)
    if llama_cpp:
        longest = max_new_tokens + max(len(request.prompt) for request in (*requests, *heat))
        entries += race_entries.llama_entries(
            llama_cpp, target, assistant, threads, longest, out, samples=temperature > 0
        )
    if transformers:
        entries += race_entries.transformers_entries(target, assistant, threads)
    entries, trials = tuned(entries, heat, out / "heats.json")
    results, bandwidth, arithmetic = race(entries, requests, Probes(engine.kernels))
    finished = [result.entry.name for result in results]
    failed = "; ".join(entry.name for entry in entries if entry.name not in finished)

    lengths = [len(request.prompt) for request in requests]
    memory_limit = bandwidth / work(engine, 1, statistics.mean(lengths) + max_new_tokens / 2)[0]
    prefill_limit = arithmetic * sum(lengths) / sum(prefill_work(engine, n)[1] for n in lengths)
    title = f"{Path(target).name} on {threads} cores: {race_report.processor()}"
    cells = race_report.table(results, sum(lengths), is_greedy=not temperature)
    text = (
        f"{title}, {engine.kernels} kernels. {len(requests)} prompts at temperature "
        f"{temperature:g}. Memory read at best {bandwidth / 1e9:.1f} GB/s, which limits plain "
        f"decoding at 16 bits to {memory_limit:.0f} tokens a second. Arithmetic reached "
        f"{arithmetic / 1e9:.0f} GFLOP/s, which limits prefill to {prefill_limit:.0f}.\n\n"
        + "specjax has no trained drafter here, only lookup.\n\n" * only_looks_up
        + f"These failed, and are left out: {failed}.\n\n" * bool(failed)
        + f"{markdown_table(cells)}\n\n{race_report.choices(results)}\n"
    )
    print(text)
    heat_table = f"\n{markdown_table(race_report.heat_table(trials))}\n" if trials else ""
    (out / "race.md").write_text(text + heat_table)
    records = [
        {"name": entry.name, "settings": entry.settings, "laps": [lap._asdict() for lap in laps]}
        for entry, laps, *_ in results
    ]
    (out / "race.json").write_text(json.dumps(records))
    race_report.chart(results, memory_limit, title, out / "race.svg")
    if failed:
        raise SystemExit(f"These did not finish: {failed}.")


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except (RunnerError, specjax.SpecjaxError) as error:
        raise SystemExit(str(error)) from error
