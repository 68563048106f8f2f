"""specjax or transformers as a runner of the race: a request and a lap on each line, in JSON.

Each library is imported only in its own process, so that its memory and start-up are its own.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Literal

Answer = Callable[..., dict[str, Any]]
_LONGEST_DRAFT = 10
_CACHE_STEP = 128  # Attention covers all of a static cache, and each size is compiled anew.


def start_specjax(threads: int, target: str, drafter: str | None, **settings: Any) -> Answer:
    os.environ["SPECJAX_THREADS"] = str(threads)
    import specjax

    engine = specjax.load(target, drafter, dtype="bfloat16", prefix_cache_gb=0, **settings)

    def answer(prompt: list[int], **options: Any) -> dict[str, Any]:
        reply = engine.generate(prompt, top_k=0, top_p=1, repetition_penalty=1, **options)
        return {
            "tokens": reply.tokens,
            "decoded": sum(reply.rounds),
            "rounds": len(reply.rounds),
            "prefill_seconds": reply.prefill_seconds,
            "decode_seconds": reply.decode_seconds,
            "has_compiled": reply.compile_seconds > 0,
        }

    return answer


class _Clock:
    """A streamer. transformers hands it the prompt, and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


def start_transformers(
    threads: int,
    target: str,
    attention: str = "sdpa",
    dtype: str = "bfloat16",
    compiled: Literal["static", "dynamic"] | None = None,
    assistant: str | None = None,
    **settings: Any,
) -> Answer:
    import torch
    import transformers
    from torch._dynamo.utils import counters

    def load(name: str) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, attn_implementation=attention
        )
        if "THP_MEM_ALLOC_ENABLE" in os.environ:  # A mapped file gets no huge pages.
            for weight in model.parameters():
                weight.data = weight.data.clone()
        return model

    torch.set_num_threads(threads)
    model = load(target)
    if assistant:
        settings["assistant_model"] = load(assistant)
        for name in [name for name in settings if "assistant_" in name and "model" not in name]:
            setattr(settings["assistant_model"].generation_config, name, settings.pop(name))
    if compiled:  # transformers then compiles all but prefill, though on a CPU only if told to.
        config = transformers.CompileConfig(
            fullgraph=True, dynamic=compiled == "dynamic", mode="default"
        )
        config._compile_all_devices = True  # pyright: ignore[reportAttributeAccessIssue]
        settings["compile_config"] = config
        torch._dynamo.config.recompile_limit = 64  # pyright: ignore[reportAttributeAccessIssue]

    def answer(
        prompt: list[int], max_new_tokens: int, temperature: float, seed: int
    ) -> dict[str, Any]:
        torch.manual_seed(seed)
        options = settings | {"do_sample": temperature > 0}
        if temperature:
            options |= {"temperature": temperature, "top_k": 0, "top_p": 1.0}
        if compiled:
            longest = len(prompt) + max_new_tokens + _LONGEST_DRAFT
            room = _CACHE_STEP * (1 + longest // _CACHE_STEP)
            options["past_key_values"] = transformers.StaticCache(model.config, room)
        clock, ids, graphs = _Clock(), torch.tensor([prompt]), counters["stats"]["unique_graphs"]
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": max_new_tokens}
        output = model.generate(ids, streamer=clock, repetition_penalty=1.0, **options)
        return {
            "tokens": output[0, len(prompt) :].tolist(),
            "decoded": sum(clock.counts[2:]),
            "rounds": len(clock.counts) - 2,
            "prefill_seconds": clock.times[1] - clock.times[0],
            "decode_seconds": clock.times[-1] - clock.times[1],
            "has_compiled": counters["stats"]["unique_graphs"] > graphs,
        }

    return answer


def main(library: str, settings: str) -> None:
    laps, sys.stdout = sys.stdout, sys.stderr
    start = {"specjax": start_specjax, "transformers": start_transformers}[library]
    answer = start(**json.loads(settings))
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=laps, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
