"""specjax against transformers and llama.cpp on a CPU: the same prompts, threads and precision.

Each entry is a process, and they take turns prompt by prompt. First the peers choose their fastest
settings in heats, on other prompts. `OUT` gets the results, and keeps the heats in `heats.json`:
delete that to run them again.
"""

import dataclasses
import gc
import json
import statistics
from pathlib import Path
from typing import Literal

import tyro

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.limits import Limits, prefill_work
from eval.common.report import run
from eval.race import report
from eval.race.entries import GGUF_TYPES, llama_entries, specjax_entries, transformers_entries
from eval.race.heats import tuned
from eval.race.runners import Request, Result, run_in_turns
from pallas_kernels import thread_count
from specjax import Engine, SpecjaxError
from specjax.cli.flags import DEFAULT_TARGET
from specjax.doctor.limits import processor, work
from specjax.drafters.lookup import Lookup
from specjax.evaluation.markup import markdown_table


@dataclasses.dataclass
class Race:
    """Writes a page and the laps of each width, and `race.svg` with all the widths in `out`."""

    prompts: list[str]
    heats: list[str]
    """Files of other prompts, on which the peers' settings are chosen."""
    out: Path
    llama_cpp: Path | None = None
    """Its source, with `llama-server` and `llama-quantize` built in `build`."""
    transformers: bool = True
    """It runs at 16 bits only."""
    target: str = DEFAULT_TARGET
    drafter: str = "auto"
    """It drafts together with lookup, as the default does."""
    assistant: str | None = None
    """A smaller model of the same family, for the peers to draft with."""
    bits: tuple[Literal[16, 8, 4], ...] = (16,)
    """The widths of the weights. Each has a race of its own."""
    limit: int = 20
    """The prompts of each file."""
    heat_limit: int = 2
    max_new_tokens: int = 128
    heat_tokens: int = 128
    temperature: float = 0.0

    def run(self) -> None:
        prompts, heats = ({Path(n).resolve() for n in each} for each in (self.prompts, self.heats))
        if prompts & heats:
            raise SpecjaxError("The heats need other prompts than the race.")
        if self.assistant and not (self.transformers or self.llama_cpp):
            raise SpecjaxError("--assistant is for transformers and llama.cpp; neither takes part.")
        title = f"{Path(self.target).name} on {thread_count()} cores: {processor()}"
        failed = []
        for bits in self.bits:
            results, page, unfinished = self._at(bits)
            records = [
                {"name": entry.name, "settings": entry.settings, "speed": report.speed(laps)}
                | {"laps": [lap._asdict() for lap in laps]}
                for entry, laps, *_ in results
            ]
            (self.out / f"race-{bits}.md").write_text(f"# {title}, {bits} bits\n\n{page}")
            (self.out / f"race-{bits}.json").write_text(json.dumps(records))
            failed += unfinished
        paths = {f"{bits} bits": self.out / f"race-{bits}.json" for bits in GGUF_TYPES}
        speeds = {
            race: {record["name"]: record["speed"] for record in json.loads(path.read_text())}
            for race, path in paths.items()
            if path.exists()
        }
        report.chart(speeds, title, self.out / "race.svg")
        if failed:
            raise SystemExit(f"These did not finish: {'; '.join(failed)}.")

    def _at(self, bits: int) -> tuple[list[Result], str, list[str]]:
        """The results, their page, and the entries that failed."""
        entries = specjax_entries(self.target, self.drafter, threads := thread_count(), bits)
        quantize = entries[0].settings.get("quantize")
        engine = specjax.load(self.target, None, dtype="bfloat16", quantize=quantize)
        requests = self._requests(engine, self.prompts, self.limit, self.max_new_tokens)
        heat = self._requests(engine, self.heats, self.heat_limit, self.heat_tokens)
        # A wrong drafter is refused here, before the heats.
        only_looks_up = isinstance(engine.with_drafter(**entries[-1].settings).drafter, Lookup)
        lengths, kernels = [len(request.prompt) for request in requests], engine.kernels
        step_bytes = work(engine.target, 1, statistics.mean(lengths) + self.max_new_tokens / 2)[0]
        prefill = sum(prefill_work(engine, length)[1] for length in lengths) / sum(lengths)
        del engine
        gc.collect()

        self.out.mkdir(parents=True, exist_ok=True)
        if self.llama_cpp:
            longest = max(len(each.prompt) + each.max_new_tokens for each in (*requests, *heat))
            given = self.llama_cpp, self.target, self.assistant, threads, longest, self.out
            entries += llama_entries(*given, bits=bits, samples=self.temperature > 0)
        if self.transformers and bits == 16:
            entries += transformers_entries(self.target, self.assistant, threads)
        entries, trials = tuned(entries, heat, self.out / "heats.json")
        limits = Limits(kernels)
        results = run_in_turns(entries, requests, between=limits.sample)
        bandwidth, arithmetic = max(limits.bandwidths), max(limits.peaks)
        finished = [result.entry.name for result in results]
        failed = [entry.name for entry in entries if entry.name not in finished]

        cells = report.table(results, sum(lengths), is_greedy=not self.temperature)
        text = (
            f"{kernels} kernels, {len(requests)} prompts at temperature {self.temperature:g}. "
            f"Memory read at best {bandwidth / 1e9:.1f} GB/s. A plain step of specjax reads "
            f"{step_bytes / 1e6:.0f} MB, which limits it to {bandwidth / step_bytes:.1f} tokens a "
            f"second. Float arithmetic reached {arithmetic / 1e9:.0f} GFLOP/s, which limits its "
            f"prefill to {arithmetic / prefill:.0f}.\n\n"
            + "specjax has no trained drafter here, only lookup.\n\n" * only_looks_up
            + f"These failed, and are left out: {'; '.join(failed)}.\n\n" * bool(failed)
            + f"{markdown_table(cells)}\n\n{report.choices(results)}\n"
        )
        print(text, flush=True)
        heat_table = f"\n{markdown_table(report.heat_table(trials))}\n" if trials else ""
        return results, text + heat_table, failed

    def _requests(self, engine: Engine, files: list[str], count: int, tokens: int) -> list[Request]:
        texts = mixed_prompts(engine, files, count, tokens)
        return [Request(ids, tokens, self.temperature, seed) for seed, ids in enumerate(texts)]


def main(race: tyro.conf.OmitArgPrefixes[Race]) -> None:
    race.run()


if __name__ == "__main__":
    run(main, __doc__)
