"""Tokens per round of drafters, each together with lookup, on prompts that training takes last.

Those are the end of the shuffled data, which a run reaches only if its `examples` allow it. The
target answers them once, and each drafter is replayed on those answers.
"""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import tyro

import specjax
from specjax.cli.flags import DEFAULT_TARGET
from specjax.evaluation.markup import markdown_table
from specjax.evaluation.replay import record, replay
from specjax.training.dataset.corpus import split
from specjax.training.job import TrainingJob
from specjax.training.recipe import check_recipe

_COLUMNS = {"5 nodes": (5, 0), "5 nodes, temperature 1": (5, 1), "15 nodes": (15, 0)}


def last_prompts(count: int, **settings: object) -> list[list[int]]:
    """From the last one backwards, and at most a tenth of the data."""
    with tempfile.TemporaryDirectory() as folder:
        folders = {name: Path(folder, name) for name in ("out", "store")}
        bare = {"init": "none", "write_prompts": False}
        job = TrainingJob(check_recipe(settings | folders | bare), states_needs=False)
        return split(job.store, dataclasses.replace(job.record.plan, held_out=count))[1]


def main(
    drafters: tuple[str, ...],
    data: tuple[str, ...],
    target: str = DEFAULT_TARGET,
    prompts: int = 256,
    max_prompt_tokens: int = 192,
    max_new_tokens: int = 128,
) -> None:
    """`data` and `max_prompt_tokens` decide the order, so give those of the drafters' recipes.

    Args:
        prompts: The first three quarters are answered greedily, and the second half is sampled.
    """
    limits = {"max_prompt_tokens": max_prompt_tokens, "max_new_tokens": max_new_tokens}
    if (found := len(ids := last_prompts(prompts, target=target, data=data, **limits))) < prompts:
        raise SystemExit(f"A tenth of the data is {found} prompts. Lower --prompts.")
    plain = specjax.load(target, None)
    engines = {
        (name, nodes): plain.with_drafter([name, "lookup"], nodes=nodes, noise_aware=True)
        for name in drafters
        for nodes in dict(_COLUMNS.values())
    }
    taps = sorted({tap for engine in engines.values() for tap in engine.drafter.taps})
    options = {"top_k": 0, "top_p": 1.0, "max_new_tokens": max_new_tokens}
    recordings = [
        record(plain, part, taps, 0, temperature=temperature, **options)
        for temperature, part in enumerate((ids[: prompts - prompts // 4], ids[prompts // 2 :]))
    ]
    rows = [["Drafter", *_COLUMNS]]
    for name in drafters:
        rounds = (replay(engines[name, nodes], recordings[t]) for nodes, t in _COLUMNS.values())
        rows.append([name, *(f"{np.concatenate(each).mean():.3f}" for each in rounds)])
    print(markdown_table(rows))


if __name__ == "__main__":
    try:
        tyro.cli(main, description=__doc__)
    except specjax.SpecjaxError as error:
        raise SystemExit(str(error)) from error
