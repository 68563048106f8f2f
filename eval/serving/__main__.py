"""Serving under load, on the default device.

python -m eval.serving auto --prompts FILE ...     # nodes="auto" against plain and fixed budgets
python -m eval.serving context --prompts FILE ...  # short and long contexts
python -m eval.serving many                        # memory over ten thousand requests
"""

import gc
import itertools
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import tyro
from roofline import work
from safetensors.numpy import load_file, save_file

import specjax
from specjax.drafters.auto import shipped_drafter
from specjax.evaluation.prompt_sets import first_prompts, open_prompts
from specjax.machine import device_name
from specjax.serving import scheduler

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mixed_prompts(engine: specjax.Engine, files: Sequence[str], count: int) -> list[list[int]]:
    """The first prompt of each file, then the second of each, and so on, round and round."""
    sets = first_prompts(engine, open_prompts(files), {"max_new_tokens": 128}, count).values()
    mixed = [ids for some in itertools.zip_longest(*sets) for ids in some if ids]
    return list(itertools.islice(itertools.cycle(mixed), count))


def with_useless_drafter(plain: specjax.Engine, drafter: Path | None) -> specjax.Engine:
    """A drafter with its logits negated: it costs as much, and is sure of wrong tokens."""
    if drafter is None and (shipped := shipped_drafter(plain.target)):
        drafter = shipped.checkpoint.folder
    if drafter is None:
        raise SystemExit("The package has no drafter for this target. Name one with --drafter.")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(drafter, folder, dirs_exist_ok=True)
        tensors = load_file(path := Path(folder) / "model.safetensors")
        save_file(tensors | {"norm.weight": -tensors["norm.weight"]}, path)
        return plain.with_drafter(folder)


class Lane:
    """An engine's way through some requests, as in `generate_many`, a call of the loop at a time.

    Its seconds are the wall clock's, with the host's share and without prefill.
    """

    def __init__(self, engine: specjax.Engine, jobs: list[scheduler.Request], batch: int) -> None:
        if controller := engine.scheduler.controller:
            controller._accounts.clear()  # as in a new engine
        self._batch = scheduler._Batch(engine.scheduler, batch)
        self._waiting, self.seconds = list(enumerate(jobs))[::-1], 0.0
        self.ended: list[scheduler.Update] = []

    def is_busy(self) -> bool:
        while self._waiting and (slot := self._batch.free_slot()) is not None:
            self._batch.admit(slot, *self._waiting.pop())
            self.ended += [report for report in self._batch.reports(slot) if report.done]
        return self._batch.is_busy()

    def tokens(self) -> int:
        held = zip(self._batch._ends, self._batch._tenants, strict=True)
        begun = sum(end - len(tenant.job.prompt) for end, tenant in held if tenant)
        return begun + sum(len(report.tokens) for report in self.ended)

    def turn(self) -> None:
        began = time.perf_counter()
        self._batch.decode(refills=bool(self._waiting), is_last=not self._waiting)
        self.ended += self._batch.reports()
        self.seconds += time.perf_counter() - began


def race(
    engines: dict[str, specjax.Engine], prompts: Sequence[list[int]], batch: int, **options: Any
) -> dict[str, Lane]:
    """Whichever engine is behind has the next turn, so that a drifting machine is fair to all."""
    lanes = {
        name: Lane(
            e, [e.request(ids, {"seed": i, **options}) for i, ids in enumerate(prompts)], batch
        )
        for name, e in engines.items()
    }
    while busy := [lane for lane in lanes.values() if lane.is_busy()]:
        min(busy, key=Lane.tokens).turn()
    return lanes


def auto(
    prompts: list[str],
    target: str = TARGET,
    drafter: Path | None = None,
    batches: tuple[int, ...] = (1, 4, 8, 32),
    temperatures: tuple[float, ...] = (0.0, 1.0, 2.0),
    budgets: tuple[int, ...] = (1, 3, 5),
    most_rows: int = 32,
    requests: int = 10,
    max_new_tokens: int = 128,
) -> None:
    """Speed against plain decoding, of "auto" with a good and a useless drafter and of budgets.

    Args:
        drafter: A block drafter's folder. By default, what `load` takes.
        most_rows: Of the budgets after the first, a batch runs those that fit in this many rows.
        requests: The prompts in a cell, beside those that fill the batch twice.
    """
    plain = specjax.load(target, None, max_length=512)
    engines = {"plain": plain, "auto": plain.with_drafter(drafter or "auto")}
    engines["useless"] = with_useless_drafter(plain, drafter)
    fixed = {nodes: plain.with_drafter(drafter or "auto", nodes=nodes) for nodes in budgets}
    print(f"{device_name()}, {plain.kernels} kernels, {plain.dtype}, {max_new_tokens} new tokens")
    print("batch  temperature  plain tokens/s  same text  auto/best  speed-up (tokens per round)")
    for batch in batches:
        ids = mixed_prompts(plain, prompts, requests + 2 * batch)
        fitting = [n for n in budgets if n == budgets[0] or batch * (n + 1) <= most_rows]
        arms = engines | {f"{nodes} nodes": fixed[nodes] for nodes in fitting}
        for temperature in temperatures:
            # This compiles, and measures costs.
            brief = {"temperature": temperature, "max_new_tokens": 2, "eos_token_id": []}
            race(arms, [ids[0][:4]] * (batch + 1), batch, **brief)
            lanes = race(arms, ids, batch, temperature=temperature, max_new_tokens=max_new_tokens)
            rounds = {n: [c for r in lane.ended for c in r.rounds] for n, lane in lanes.items()}
            speed = {name: sum(rounds[name]) / lanes[name].seconds for name in arms}
            texts = [{r.number: r.tokens for r in lane.ended} for lane in lanes.values()]
            cells = [
                f"{name} {speed[name] / speed['plain']:.3f} ({np.mean(rounds[name]):.2f})"
                for name in list(arms)[1:]
            ]
            same = all(text == texts[0] for text in texts)
            best = max(speed[name] for name in arms if name not in ("auto", "useless"))
            start = f"{batch:5}  {temperature:11}  {speed['plain']:14.1f}  {same!s:9}"
            print(start, f"{speed['auto'] / best:9.3f}", *cells, sep="  ", flush=True)


def device_bytes() -> int:
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def context(
    prompts: list[str],
    target: str = TARGET,
    drafter: str = "auto",
    nodes: int = 3,
    lengths: tuple[int, ...] = (800, 8000),
    max_new_tokens: int = 128,
) -> None:
    """One greedy answer to the first prompt, after as many of the others as fill each length.

    The last rows have the shortest context in a cache that is reserved for the longest. A request's
    memory is its arrays and the largest temporaries of its programs.
    """
    growing = specjax.load(target, None)
    room = growing.scheduler.programs.bucket(max(lengths) + max_new_tokens)
    reserved = specjax.Engine(growing.model._replace(max_length=room), growing.drafter)
    first, *others = mixed_prompts(growing, prompts, max(lengths) // 40)
    text = [*itertools.chain(*others), *first]
    print(f"{device_name()}, {growing.kernels} kernels, {growing.dtype}")
    print(
        "context  capacity  drafter  prefill s  its TFLOP  ms a round  MB read  tokens a round"
        "  tokens/s  memory MB"
    )
    for plain, length in [*((growing, n) for n in sorted(lengths)), (reserved, min(lengths))]:
        capacity = plain.scheduler.programs.bucket(length + max_new_tokens)
        operations = length * work(plain, 1, length / 2)[1]
        read = work(plain, 1, length + max_new_tokens / 2)[0]
        for name, engine in (("none", plain), (drafter, plain.with_drafter(drafter, nodes=nodes))):
            options = {"max_new_tokens": max_new_tokens, "temperature": 0, "eos_token_id": []}
            job = engine.request(text[-length:], options)
            before, reports = device_bytes(), engine.scheduler.run([job])
            report, held = next(reports), device_bytes() - before
            *_, report = report, *reports
            programs = [
                p for key, p in engine.scheduler.programs._compiled.items() if capacity in key[1]
            ]
            held += max(program.memory_analysis().temp_size_in_bytes for program in programs)
            rounds, seconds = report.rounds, report.seconds
            print(
                f"{len(job.prompt):7}  {capacity:8}  {name:7}  {seconds['prefill']:9.2f}"
                f"  {operations / 1e12:9.2f}  {1e3 * seconds['decode'] / len(rounds):10.1f}"
                f"  {read / 1e6:7.0f}  {np.mean(rounds):14.2f}"
                f"  {sum(rounds) / seconds['decode']:8.1f}  {held / 1e6:9.1f}",
                flush=True,
            )


def many(target: str = TARGET, drafter: str = "auto", requests: int = 10_000) -> None:
    """Memory while one call answers prompts of 1 to 4 random tokens with 1 to 4 sampled ones."""
    engine, random = specjax.load(target, drafter, max_length=64), np.random.default_rng(0)
    sizes = random.integers(1, 5, (requests, 2)).tolist()
    replies = engine.generate_each(
        [random.integers(engine.vocab_size, size=length).tolist() for length, _ in sizes],
        per_prompt=[{"max_new_tokens": count} for _, count in sizes],
        temperature=1.0,
        seed=0,
    )
    print(f"{device_name()}, {engine.kernels} kernels\nanswered  process MB  arrays MB  programs")
    for count, _ in enumerate(replies, 1):
        if count % max(requests // 10, 1) == 0:
            arrays, process = device_bytes() / 1e6, psutil.Process().memory_info().rss / 1e6
            programs = len(engine.scheduler.programs._compiled)
            print(f"{count:8}  {process:10.1f}  {arrays:9.1f}  {programs:8}", flush=True)


if __name__ == "__main__":
    commands = {"auto": auto, "context": context, "many": many}
    tyro.extras.subcommand_cli_from_dict(commands, description=__doc__)
