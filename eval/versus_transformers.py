"""Greedy decoding speed against transformers in PyTorch, taking turns prompt by prompt.

Speeds leave out prefill and compilation. Whether the outputs agree is for `specjax compare`.
"""

import itertools
import time
from typing import Any

import torch
import transformers
import tyro

import specjax
from specjax.cli.flags import DEFAULT_TARGET
from specjax.data import read_prompts
from specjax.machine import device_name


class Clock:
    """A streamer that notes when transformers hands over the prompt and each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def main(
    prompts: tuple[str, ...],
    target: str = DEFAULT_TARGET,
    drafter: str = "lookup",
    dtype: str = "float32",
    limit: int = 20,
    max_new_tokens: int = 128,
) -> None:
    drafted = specjax.load(target, drafter, dtype=dtype)
    engines = {"plain": drafted.with_drafter(None), drafter: drafted}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(target)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        target, dtype=getattr(torch, dtype), use_safetensors=True
    )
    rows = [row for name in prompts for row in itertools.islice(read_prompts(name), limit)]
    tokens = dict.fromkeys(["transformers", *engines], 0)
    seconds = dict.fromkeys(tokens, 0.0)
    for row in rows:
        is_text = isinstance(row.prompt, str)
        messages = [{"role": "user", "content": row.prompt}] if is_text else row.prompt
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        clock = Clock()
        output = model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, streamer=clock
        )
        tokens["transformers"] += output.shape[1] - inputs["input_ids"].shape[1] - 1
        seconds["transformers"] += clock.times[-1] - clock.times[1]
        for name, engine in engines.items():
            reply = engine.generate(row.prompt, max_new_tokens=max_new_tokens, temperature=0)
            tokens[name] += sum(reply.rounds)
            seconds[name] += reply.decode_seconds

    print(f"{target}, {dtype}, {device_name()}, {drafted.kernels} kernels")
    speeds = {name: tokens[name] / seconds[name] for name in tokens}
    print(f"transformers: {speeds['transformers']:.1f} tokens/s")
    for name in engines:
        ratio = speeds[name] / speeds["transformers"]
        print(f"{name}: {speeds[name]:.1f} tokens/s, {ratio:.2f} times transformers'")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
