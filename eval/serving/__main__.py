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
from safetensors.numpy import load_file, save_file

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.report import Row, print_table, run
from specjax.cli.flags import DEFAULT_TARGET
from specjax.doctor.limits import work
from specjax.drafters.auto import shipped_drafter
from specjax.evaluation.engines import undisturbed
from specjax.machine import device_name
from specjax.serving.request import Update


def cycled_prompts(engine: specjax.Engine, files: Sequence[str], count: int) -> list[list[int]]:
    return list(itertools.islice(itertools.cycle(mixed_prompts(engine, files, count, 128)), count))


def with_useless_drafter(plain: specjax.Engine, drafter: Path | None) -> specjax.Engine:
    """A drafter with its logits negated: it costs as much, and is sure of wrong tokens."""
    shipped = shipped_drafter(plain.target.config, plain.target.fingerprint(), None).files
    if drafter is None and shipped:
        drafter = shipped.checkpoint.folder
    if drafter is None:
        raise specjax.SpecjaxError("No drafter ships for this target. Name one with --drafter.")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(drafter, folder, dirs_exist_ok=True)
        tensors = load_file(path := Path(folder) / "model.safetensors")
        save_file(tensors | {"norm.weight": -tensors["norm.weight"]}, path)
        return plain.with_drafter(folder)


class Arm:
    """One engine's way through the requests, a step of its scheduler at a time."""

    def __init__(
        self, engine: specjax.Engine, prompts: Sequence[list[int]], batch: int, **options: Any
    ) -> None:
        self.scheduler, self.seconds = engine.scheduler, 0.0
        self.ended: list[Update] = []
        if controller := self.scheduler.controller:
            controller.policies.clear()  # As in a new engine, "auto" has to learn the drafter.
        for seed, ids in enumerate(prompts):
            self.scheduler.add(engine.request(ids, {"seed": seed, **options}), batch)

    def step(self) -> None:
        """Counts the wall clock's seconds, so the host's share is included. Prefill is not."""
        began = time.perf_counter()
        ended = [update for update in self.scheduler.step() if update.done]
        self.seconds += time.perf_counter() - began - sum(u.seconds["prefill"] for u in ended)
        self.ended += ended

    def rounds(self) -> list[int]:
        return [count for update in self.ended for count in update.rounds]


def interleave(engines: dict[str, specjax.Engine], *given: Any, **options: Any) -> dict[str, Arm]:
    """The arm that is behind takes the next step, so that a drifting machine is fair to all."""
    arms = {name: Arm(engine, *given, **options) for name, engine in engines.items()}
    while busy := [arm for arm in arms.values() if not arm.scheduler.is_idle]:
        min(busy, key=lambda arm: (len(arm.ended), arm.seconds)).step()
    return arms


def auto(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
    drafter: Path | None = None,
    batches: tuple[int, ...] = (1, 4, 8, 32),
    temperatures: tuple[float, ...] = (0.0, 1.0, 2.0),
    budgets: tuple[int, ...] = (1, 3, 5, 15),
    useless: bool = True,
    most_rows: int = 32,
    requests: int = 10,
    max_new_tokens: int = 128,
) -> None:
    """Each arm's speed over plain decoding's, with its tokens per round in brackets.

    Args:
        drafter: A block drafter's folder. By default, what `load` takes.
        budgets: The fixed budgets. "auto/best" compares with the best of these and plain decoding.
        useless: Also run "auto" with a drafter that is always wrong.
        most_rows: A batch leaves out the budgets, after the first, whose trees exceed these rows.
        requests: The prompts of each table row, in addition to those that fill the batch twice.
    """
    plain = specjax.load(target, None, max_length=512, prefix_cache_gb=0)
    engines = {"plain": plain, "auto": plain.with_drafter(drafter or "auto")}
    engines |= {"useless": with_useless_drafter(plain, drafter)} if useless else {}
    engines |= {f"{n} nodes": plain.with_drafter(drafter or "auto", nodes=n) for n in budgets}

    def row(batch: int, temperature: float) -> Row:
        ids = cycled_prompts(plain, prompts, requests + 2 * batch)
        too_wide = [f"{n} nodes" for n in budgets[1:] if batch * (n + 1) > most_rows]
        chosen = {name: engine for name, engine in engines.items() if name not in too_wide}
        brief = {"temperature": temperature, "max_new_tokens": 2, "eos_token_id": []}
        interleave(chosen, [ids[0][:4]] * (batch + 1), batch, **brief)  # This compiles.
        options = {"temperature": temperature, "max_new_tokens": max_new_tokens}
        for _ in range(3):  # Longer texts may need more programs. A run that compiled is repeated.
            arms = interleave(chosen, ids, batch, **options)
            if not any(u.seconds.get("compile") for arm in arms.values() for u in arm.ended):
                break
        else:
            raise SystemExit("Each of three runs compiled, so none could be timed.")
        speed = {name: sum(arm.rounds()) / arm.seconds for name, arm in arms.items()}
        texts = [{u.request.options.seed: u.tokens for u in arm.ended} for arm in arms.values()]
        best = max(speed[name] for name in arms if name not in ("auto", "useless"))
        cells = {
            name: f"{speed[name] / speed['plain']:.3f} ({np.mean(arm.rounds()):.2f})"
            for name, arm in arms.items()
        }
        return {
            "batch": batch,
            "temperature": temperature,
            "plain tokens/s": f"{speed['plain']:.1f}",
            "same text": all(text == texts[0] for text in texts),
            "auto/best": f"{speed['auto'] / best:.3f}",
        } | {name: cells.get(name, "-") for name in engines if name != "plain"}

    print(f"{device_name()}, {plain.kernels} kernels, {plain.dtype}, {max_new_tokens} new tokens")
    print_table(itertools.starmap(row, itertools.product(batches, temperatures)))


def device_bytes() -> int:
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def context(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
    drafter: str = "auto",
    nodes: int = 3,
    lengths: tuple[int, ...] = (800, 8000),
    max_new_tokens: int = 128,
) -> None:
    """One greedy answer to the first prompt, after as many of the others as fill each length.

    The last rows have the shortest context in a cache that is reserved for the longest. A request's
    memory is its arrays and the largest temporaries of its programs.
    """
    growing = undisturbed(specjax.load(target, None))
    room = growing.scheduler.programs.bucket(max(lengths) + max_new_tokens)
    reserved = specjax.Engine(growing.model._replace(max_length=room), growing.drafter)
    first, *others = cycled_prompts(growing, prompts, max(lengths) // 40)
    text = [*itertools.chain(*others), *first]

    def row(plain: specjax.Engine, length: int, name: str) -> Row:
        engine = plain if name == "none" else plain.with_drafter(name, nodes=nodes)
        programs = engine.scheduler.programs
        capacity = programs.bucket(length + max_new_tokens)
        options = {"max_new_tokens": max_new_tokens, "temperature": 0, "eos_token_id": []}
        request = engine.request(text[-length:], options)
        before, updates = device_bytes(), engine.scheduler.run([request])
        update, held = next(updates), device_bytes() - before
        *_, update = update, *updates
        used = [each for key, each in programs.executables.items() if capacity in key[1]]
        held += max(program.memory_analysis().temp_size_in_bytes for program in used)
        rounds, seconds = update.rounds, update.seconds
        return {
            "context": len(request.prompt),
            "capacity": capacity,
            "drafter": name,
            "prefill s": f"{seconds['prefill']:.2f}",
            "its TFLOP": f"{length * work(plain.target, 1, length / 2)[1] / 1e12:.2f}",
            "ms a round": f"{1e3 * seconds['decode'] / len(rounds):.1f}",
            "MB read": f"{work(plain.target, 1, length + max_new_tokens / 2)[0] / 1e6:.0f}",
            "tokens a round": f"{np.mean(rounds):.2f}",
            "tokens/s": f"{sum(rounds) / seconds['decode']:.1f}",
            "memory MB": f"{held / 1e6:.1f}",
        }

    print(f"{device_name()}, {growing.kernels} kernels, {growing.dtype}")
    cases = [*((growing, length) for length in sorted(lengths)), (reserved, min(lengths))]
    print_table(row(*case, name) for case in cases for name in ("none", drafter))


def many(target: str = DEFAULT_TARGET, drafter: str = "auto", requests: int = 10_000) -> None:
    """Memory while one call answers prompts of 1 to 4 random tokens with 1 to 4 sampled ones."""
    engine, random = specjax.load(target, drafter, max_length=64), np.random.default_rng(0)
    sizes = random.integers(1, 5, (requests, 2)).tolist()
    replies = engine.generate_each(
        [random.integers(engine.vocab_size, size=length).tolist() for length, _ in sizes],
        per_prompt=[{"max_new_tokens": count} for _, count in sizes],
        temperature=1.0,
        seed=0,
    )
    print(f"{device_name()}, {engine.kernels} kernels")
    print_table(
        {
            "answered": count,
            "arrays MB": f"{device_bytes() / 1e6:.1f}",
            "process MB": f"{psutil.Process().memory_info().rss / 1e6:.1f}",
            "programs": len(engine.scheduler.programs.executables),
        }
        for count, _ in enumerate(replies, 1)
        if count % max(requests // 10, 1) == 0
    )


if __name__ == "__main__":
    run({"auto": auto, "context": context, "many": many}, __doc__)
