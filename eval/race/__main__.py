"""specjax against transformers and llama.cpp on a CPU: the same prompts, threads and precision.

Each entry is a process, and they take turns prompt by prompt. First the peers choose their fastest
settings in heats, on other prompts. `OUT` gets the results, and keeps the heats in `heats.json`:
delete that to run them again.
"""

import json
import statistics
from pathlib import Path

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.limits import Limits, prefill_work
from eval.common.report import run
from eval.race import report
from eval.race.entries import llama_entries, specjax_entries, transformers_entries
from eval.race.heats import tuned
from eval.race.runners import Request, run_in_turns
from pallas_kernels import thread_count
from specjax import SpecjaxError
from specjax.cli.flags import DEFAULT_TARGET
from specjax.doctor.limits import processor, work
from specjax.drafters.lookup import Lookup
from specjax.evaluation.markup import markdown_table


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
        raise SpecjaxError("The heats need other prompts than the race.")
    if assistant and not (transformers or llama_cpp):
        raise SpecjaxError("--assistant is for transformers and llama.cpp; neither takes part.")
    engine = specjax.load(target, None, dtype="bfloat16")
    limits = Limits(engine.kernels)

    def requests_of(files: list[str], count: int) -> list[Request]:
        texts = mixed_prompts(engine, files, count, max_new_tokens)
        return [Request(ids, max_new_tokens, temperature, seed) for seed, ids in enumerate(texts)]

    requests, heat = requests_of(prompts, limit), requests_of(heats, heat_limit)
    entries = specjax_entries(target, drafter, threads := thread_count())
    # A wrong drafter is refused here, before the heats.
    only_looks_up = isinstance(engine.with_drafter(**entries[-1].settings).drafter, Lookup)
    out.mkdir(parents=True, exist_ok=True)
    if llama_cpp:
        longest = max_new_tokens + max(len(request.prompt) for request in (*requests, *heat))
        entries += llama_entries(
            llama_cpp, target, assistant, threads, longest, out, samples=temperature > 0
        )
    if transformers:
        entries += transformers_entries(target, assistant, threads)
    entries, trials = tuned(entries, heat, out / "heats.json")
    results = run_in_turns(entries, requests, between=limits.sample)
    bandwidth, arithmetic = max(limits.bandwidths), max(limits.peaks)
    finished = [result.entry.name for result in results]
    failed = "; ".join(entry.name for entry in entries if entry.name not in finished)

    lengths = [len(request.prompt) for request in requests]
    memory_limit = (
        bandwidth / work(engine.target, 1, statistics.mean(lengths) + max_new_tokens / 2)[0]
    )
    prefill_limit = arithmetic * sum(lengths) / sum(prefill_work(engine, n)[1] for n in lengths)
    title = f"{Path(target).name} on {threads} cores: {processor()}"
    cells = report.table(results, sum(lengths), is_greedy=not temperature)
    text = (
        f"{title}, {engine.kernels} kernels. {len(requests)} prompts at temperature "
        f"{temperature:g}. Memory read at best {bandwidth / 1e9:.1f} GB/s, which limits plain "
        f"decoding at 16 bits to {memory_limit:.0f} tokens a second. Arithmetic reached "
        f"{arithmetic / 1e9:.0f} GFLOP/s, which limits prefill to {prefill_limit:.0f}.\n\n"
        + "specjax has no trained drafter here, only lookup.\n\n" * only_looks_up
        + f"These failed, and are left out: {failed}.\n\n" * bool(failed)
        + f"{markdown_table(cells)}\n\n{report.choices(results)}\n"
    )
    print(text)
    heat_table = f"\n{markdown_table(report.heat_table(trials))}\n" if trials else ""
    (out / "race.md").write_text(text + heat_table)
    records = [
        {"name": entry.name, "settings": entry.settings, "laps": [lap._asdict() for lap in laps]}
        for entry, laps, *_ in results
    ]
    (out / "race.json").write_text(json.dumps(records))
    report.chart(results, memory_limit, title, out / "race.svg")
    if failed:
        raise SystemExit(f"These did not finish: {failed}.")


if __name__ == "__main__":
    run(main, __doc__)
