"""Which store serves a run: the one named after everything that decides its tokens."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from specjax.data import Reading, Tally
from specjax.serving.options import Options
from specjax.text import Tokenizer
from specjax.training.dataset.examples import read_examples
from specjax.training.dataset.store import FORMAT, Store, TokenRow, folder_of
from specjax.training.plan import Plan
from specjax.training.recipe import Recipe

READER = 2
"""Rises whenever the same data may give other examples than before."""

# The options in every key. The others join it only where they are set.
_ALWAYS_KEYED = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repetition_penalty", "presence_penalty", "logprobs", "chat_template_kwargs"),
)
_KEYED_IF_SET = ("suppress_tokens", "begin_suppress_tokens", "frequency_penalty")


def open_store(
    root: Path,
    recipe: Recipe,
    plan: Plan,
    options: Options,
    tokenizer: Tokenizer,
    sources: Mapping[str, Any],
    reader: int,
) -> Store:
    """`sources` identifies the target and the data, and `reader` is the one that began the run.

    A store from an earlier reader serves a new run too, if it has the very same examples.
    """
    tally, reading = Tally(), Reading.of(recipe.given())

    def read() -> Iterator[TokenRow]:
        nonlocal tally
        for tokens, prompt_length in read_examples(
            recipe.data or (),
            tokenizer,
            tally := Tally(),
            keep_answers=bool(recipe.keep_answers),
            max_prompt_tokens=plan.max_prompt_tokens,
            max_new_tokens=plan.max_new_tokens,
            template_kwargs=options.chat_template_kwargs,
            end_tokens=options.eos_token_id,
            reading=reading,
        ):
            yield TokenRow(np.array(tokens), prompt_length)

    inputs = inputs_of(recipe, plan, options, sources)
    keys = [inputs, *(inputs | {"reader": number} for number in range(2, reader + 1))]
    found = [key for key in keys if (folder_of(root, key) / "store.json").exists()]
    for key in [] if keys[-1] in found else found:
        store = Store(root, key, read, lambda: tally.lines())
        if store.examples.holds(read(), recipe.skip_examples or 0):
            return store
    return Store(root, keys[-1], read, lambda: tally.lines())


def inputs_of(
    recipe: Recipe, plan: Plan, options: Options, sources: Mapping[str, Any]
) -> dict[str, Any]:
    values = dataclasses.asdict(options)
    keyed = [
        *_ALWAYS_KEYED,
        *(name for name in _KEYED_IF_SET if values[name] != getattr(Options, name)),
    ]
    return {
        **sources,
        **Reading.of(recipe.given()).given(),
        "format": FORMAT,
        "keep_answers": bool(recipe.keep_answers),
        "max_prompt_tokens": plan.max_prompt_tokens,
        "options": {n: values[n] for n in keyed} | {"eos_token_id": sorted(options.eos_token_id)},
        **({"skip_examples": recipe.skip_examples} if recipe.skip_examples else {}),
    }
