"""What to compare on: checked prompts, lengths and ways of sampling."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from specjax.errors import SpecjaxError
from specjax.serving.options import (
    Options,
    check_batch_size,
    check_options,
    check_prompts,
    fit_length,
    of_prompt,
)
from specjax.settings import is_whole

MAX_NEW_TOKENS, SAMPLES = 48, 1024
_PROMPTS = (
    "Why is the sky blue?",
    "A train covers 150 km in 2.5 hours. How far does it get in 4 hours? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Correct the spelling: The café by the harbuor opens at seven, and closes wen the last boat "
    "is in.",
)
_ROOM_FOR_PROMPTS = 256
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
# Mild enough to leave a choice, and each of them binds at some tokens.
_FILTERED = Options(
    temperature=0.8, top_k=12, top_p=0.9, min_p=0.02, repetition_penalty=1.1, presence_penalty=0.2
)


def check_given(options: Mapping[str, Any]) -> dict[str, Any]:
    given = check_options(options)
    taken = (*_SAMPLING, "max_new_tokens", "seed", "chat_template_kwargs")
    if refused := given.keys() - taken:
        raise SpecjaxError(f"compare has no use for {min(refused)}. It takes {', '.join(taken)}.")
    return given


def read_prompts(
    prompts: Any,
    given: Mapping[str, Any],
    encode: Callable[[Any, Mapping[str, Any]], list[int]],
    *,
    has_tokenizer: bool,
    vocab_size: int,
    max_length: int,
) -> tuple[list[list[int]], list[int]]:
    """The prompts' ids, and the most new tokens for each."""
    if prompts is None and has_tokenizer and max_length >= _ROOM_FOR_PROMPTS:
        prompts = _PROMPTS
    elif prompts is None:
        shape = len(_PROMPTS), min(32, max_length // 2)
        prompts = np.random.default_rng(0).integers(vocab_size, size=shape)
    options = Options(max_new_tokens=given.get("max_new_tokens", MAX_NEW_TOKENS))
    encoded, limits = [], []
    for index, prompt in enumerate(check_prompts(prompts)):
        try:
            encoded.append(ids := encode(prompt, given.get("chat_template_kwargs", {})))
            fitted = fit_length(options, len(ids), max_length, explicit="max_new_tokens" in given)
        except SpecjaxError as error:
            raise of_prompt(index, error) from None
        limits.append(fitted.max_new_tokens)
    if not encoded:
        raise SpecjaxError("The list of prompts is empty. Leave it out for the built-in ones.")
    return encoded, limits


def read_sampling(
    given: Mapping[str, Any], defaults: Options, samples: Any, batch_size: Any
) -> tuple[list[Options], int]:
    """The ways to sample, and the tokens to draw in each.

    With no option given, these are the model's bare distribution, and one with every option on.
    """
    if samples is not None and not is_whole(samples, 0, 2**20):
        raise SpecjaxError(f"samples must be a whole number from 0 to {2**20}, not {samples!r}.")
    check_batch_size(batch_size)
    chosen = {name: given[name] for name in _SAMPLING if name in given}
    if samples == 0 or chosen.get("temperature") == 0:
        asked = chosen | {"samples": samples, "batch_size": batch_size}
        if unused := [name for name, value in asked.items() if value]:
            raise SpecjaxError(
                f"{unused[0]} applies to the test of sampling, which samples=0 or temperature=0 "
                "turns off. Leave one of them out."
            )
        return [], 0
    ways = [Options(temperature=1.0), _FILTERED]
    if chosen:
        ways = [
            dataclasses.replace(defaults, **{"temperature": defaults.temperature or 1, **chosen})
        ]
    return ways, -(-int(samples or SAMPLES) // len(ways))


def as_arguments(options: Options) -> dict[str, Any]:
    """For `generate`. All are stated, so that the checkpoint's defaults change nothing."""
    return {name: getattr(options, name) for name in (*_SAMPLING, "min_new_tokens", "stop")}
