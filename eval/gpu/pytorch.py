"""The same passes in transformers, under `torch.compile` and with a static cache."""

import copy
import gc
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

_WARM_UP, _SAMPLES = 4, 11  # PyTorch records its CUDA graphs over the first calls.


def has_card() -> bool:
    return torch.cuda.is_available()


@torch.no_grad()
def pass_seconds(
    settings: dict[str, Any], widths: Sequence[int], context: int, *, on_card: bool
) -> list[float]:
    """Of a pass over each number of tokens, up to the best next tokens on the host.

    Without a card it is traced and no code is generated, which shows only that it runs.
    """
    device, calls = "cuda" if on_card else "cpu", _WARM_UP + _SAMPLES
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # Every call adds its tokens. A static cache costs its capacity, however full it is.
    capacity = max(2 * context, context + calls * sum(widths))
    cache = transformers.StaticCache(config=config, max_cache_len=capacity)
    options: dict[str, Any] = {"mode": "reduce-overhead"} if on_card else {"backend": "eager"}
    compiled = torch.compile(model.forward, dynamic=False, **options)

    def seconds(forward: Any, width: int) -> float:
        tokens = torch.randint(config.vocab_size, (1, width)).to(device)
        began = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        forward(input_ids=tokens, past_key_values=cache, use_cache=True).logits.argmax(-1).tolist()
        return time.perf_counter() - began

    seconds(model.forward, context)
    times = [[seconds(compiled, width) for _ in range(calls)] for width in widths]
    return [statistics.median(samples[_WARM_UP:]) for samples in times]


def release() -> None:
    """Give the card's memory back, for the next model and for JAX."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
