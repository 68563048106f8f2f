"""TreeWY against a state for every node, in the whole engine, with and without a cap on memory.

The target is a hybrid with random weights. The drafter proposes a chain of the target's own text,
of which each token is right with a set chance. All requests arrive at once, and the scheduler
sizes the batch from the memory that it is told is free. Both methods prefill in the same way.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from eval.common.decoding import KnownText
from eval.common.random_models import random_target
from eval.common.report import Row, print_table, run
from eval.common.timing import take_turns
from pallas_kernels import default_implementation
from pallas_kernels.delta import snapshots
from pallas_kernels.delta.records import Snapshots
from specjax import SpecjaxError
from specjax.drafters import Plain
from specjax.layers import delta
from specjax.machine import device_name
from specjax.serving import memory
from specjax.serving.options import Options
from specjax.serving.programs import Programs, prefill_chunk
from specjax.serving.request import Request, Update
from specjax.serving.scheduler import Scheduler
from specjax.targets import Decoder

HYBRID = {
    **{"model_type": "qwen3_5", "vocab_size": 8192, "num_hidden_layers": 8},
    **{"hidden_size": 1024, "intermediate_size": 3584},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}
TINY = {
    **{"vocab_size": 64, "num_hidden_layers": 2, "full_attention_interval": 2},
    **{"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
}


def with_snapshots(target: Decoder) -> Decoder:
    """The same weights, in layers that verify a tree with a state for every node."""
    chunk = prefill_chunk(target)

    def verify(*arguments: Any, dtype: Any, **named: Any) -> Any:
        return snapshots.verify(*arguments, **named)

    class Snapshotting(delta.DeltaAttention):
        def init_cache(self, batch: int, capacity: int) -> Any:
            return self.config.empty_state(batch)  # Only TreeWY defers a node.

        def __call__(self, x: Array, *arguments: Any) -> Any:
            patched = mock.patch.object(delta, "delta_verify", verify)
            with contextlib.nullcontext() if x.shape[1] == chunk else patched:
                return super().__call__(x, *arguments)

        def commit(self, cache: Any, pending: Any, length: Array, path: Any) -> Any:
            if isinstance(pending, Snapshots):
                return snapshots.commit(cache, pending, *path, self.precision.implementation)
            return super().commit(cache, pending, length, path)

    twin = jax.tree.map(lambda leaf: leaf, target)
    for layer in twin.layers:
        if isinstance(layer.self_attn, delta.DeltaAttention):
            object.__setattr__(layer.self_attn, "__class__", Snapshotting)
    return twin


class Run(NamedTuple):
    """A wait is the time to a request's first token. The speed includes prefill."""

    tokens_per_second: float
    mean_wait: float
    longest_wait: float
    batch: int
    ended: list[Update]


def serve(scheduler: Scheduler, prompts: np.ndarray, new_tokens: int, cap: float) -> Run:
    """Answer all prompts while the scheduler is told that `cap` megabytes are free."""
    requests = [Request(prompt, Options(max_new_tokens=new_tokens)) for prompt in prompts.tolist()]
    waits, ended, batch, free = {}, [], 0, min(cap * 1e6, memory.free_bytes())
    with mock.patch.object(memory, "free_bytes", lambda: free):
        began = time.perf_counter()
        for update in scheduler.run(requests):
            waits.setdefault(update.id, time.perf_counter() - began)
            batch = max(batch, len(waits) - len(ended))
            ended += [update] * update.done
    speed = len(requests) * new_tokens / (time.perf_counter() - began)
    ended.sort(key=lambda update: update.request.prompt[0])
    return Run(speed, sum(waits.values()) / len(waits), max(waits.values()), batch, ended)


def main(
    caps: tuple[float, ...] = (64, 128),
    nodes: int = 3,
    accuracy: float = 0.7,
    requests: int = 32,
    prompt_tokens: int = 16,
    new_tokens: int = 48,
    repeats: int = 3,
    tiny: bool = False,
) -> None:
    """Medians of `repeats` runs, which the methods take in turn.

    Args:
        caps: The megabytes that are free beside the weights. A run without a cap is added.
        tiny: Toy shapes. The figures mean nothing.
    """
    config, kernels = HYBRID | (TINY if tiny else {}), default_implementation()
    target, vocabulary = random_target(config, kernels), config["vocab_size"]
    if nodes + 1 == prefill_chunk(target) or requests > vocabulary:
        raise SpecjaxError(
            f"--nodes cannot be {prefill_chunk(target) - 1}, which is the size of a prefill "
            f"chunk, and --requests cannot exceed {vocabulary}."
        )

    def scheduler_of(model: Decoder, drafter: Any) -> Scheduler:
        return Scheduler(Programs(model, drafter, prompt_tokens + new_tokens, fixed=True))

    random = np.random.default_rng(0)
    prompts = random.integers(vocabulary, size=(requests, prompt_tokens))
    prompts[:, 0] = np.arange(requests)
    plain = serve(scheduler_of(target, Plain()), prompts, new_tokens, np.inf)
    answers = [update.tokens for update in plain.ended]
    texts = np.concatenate([prompts, answers], axis=1)
    guesses = (texts + (random.random(texts.shape) >= accuracy)) % vocabulary
    drafter = KnownText(jnp.asarray(guesses, jnp.int32), nodes)
    models = {"TreeWY": target, "snapshots": with_snapshots(target)}
    methods = {name: scheduler_of(model, drafter) for name, model in models.items()}

    def rows(cap: float) -> Iterator[Row]:
        schedulers = list(methods.values())
        take_turns(lambda each: serve(each, prompts, 2, cap), schedulers, 1)  # This compiles.
        runs = take_turns(lambda each: serve(each, prompts, new_tokens, cap), schedulers, repeats)
        for name, own in zip(methods, runs, strict=True):
            speed, mean, longest = np.median([each[:3] for each in own], axis=0)
            ended = own[0].ended
            same = sum(end.tokens == answer for end, answer in zip(ended, answers, strict=True))
            yield {
                "cap MB": f"{cap:.0f}",
                "method": name,
                "batch": own[0].batch,
                "tokens/s": f"{speed:.1f}",
                "mean wait s": f"{mean:.2f}",
                "longest": f"{longest:.2f}",
                "tokens a round": f"{np.mean([n for end in ended for n in end.rounds]):.2f}",
                "plain's text": f"{same} of {requests}",
            }

    size = target.config.parameter_count() / 1e6
    print(f"{device_name()}, {kernels} kernels, {size:.0f}M parameters, chains of {nodes}")
    print_table(row for cap in (*caps, np.inf) for row in rows(cap))


if __name__ == "__main__":
    run(main, __doc__)
