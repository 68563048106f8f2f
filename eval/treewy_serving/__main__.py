"""TreeWY against a state for every node, in the whole engine, with and without a cap on memory.

The target is a hybrid with random weights. The drafter proposes a chain of the target's own text,
of which each token is right with a set chance. All requests arrive at once, and the scheduler
sizes the batch from the memory that it is told is free. Both methods prefill in the same way.
"""

import contextlib
import dataclasses
import statistics
import time
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jaxtyping import Array, Int

from pallas_kernels import Backend, default_implementation
from pallas_kernels.delta import snapshots
from pallas_kernels.delta.records import Snapshots
from specjax import core
from specjax.checkpoints.weights import RandomWeights
from specjax.core.tree import pick
from specjax.drafters import Plain
from specjax.layers import delta
from specjax.machine import device_name
from specjax.serving import memory
from specjax.serving.options import Options
from specjax.serving.programs import Programs, prefill_chunk
from specjax.serving.scheduler import Request, Scheduler, Update
from specjax.settings import Settings
from specjax.targets import Decoder, build_target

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Guesser:
    """Request `i` begins with token `i`, and is offered row `i` of `guesses`."""

    guesses: Int[Array, "requests length"]
    nodes: int = dataclasses.field(metadata={"static": True})
    taps = ()

    def init_state(self, batch: int, capacity: int) -> Int[Array, " batch"]:
        return jnp.zeros(batch, jnp.int32)

    def observe(self, state: Array, target: Any, accepted: core.Accepted) -> Array:
        return jnp.where(accepted.start == 0, accepted.tokens[:, 0], state)

    def propose(self, state: Array, target: Any, cache: core.Cache, anchor: Array) -> core.Tree:
        drafts = pick(self.guesses[state], cache.length[:, None] + 1 + jnp.arange(self.nodes))
        return core.Tree.chain(jnp.concatenate([anchor[:, None], drafts], axis=1))


def with_snapshots(target: Decoder) -> Decoder:
    """The same weights, in layers that verify a tree with a state for every node."""
    chunk = prefill_chunk(target)

    def verify(*arguments: Any, dtype: Any, **named: Any) -> Any:
        return snapshots.verify(*arguments, **named)

    class Snapshotting(delta.DeltaAttention):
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
    tokens_per_second: float
    mean_wait: float
    longest_wait: float
    batch: int
    reports: list[Update]


def serve(scheduler: Scheduler, prompts: np.ndarray, new_tokens: int, cap: float) -> Run:
    """With prefill. A wait is the time to a request's first token."""
    jobs = [Request(prompt, Options(max_new_tokens=new_tokens)) for prompt in prompts.tolist()]
    waits, ended, batch, free = {}, [], 0, min(cap, memory.free_bytes())
    with mock.patch.object(memory, "free_bytes", lambda: free):
        began = time.perf_counter()
        for report in scheduler.run_all(jobs):
            waits.setdefault(report.number, time.perf_counter() - began)
            batch = max(batch, len(waits) - len(ended))
            ended += [report] * report.done
    speed = len(jobs) * new_tokens / (time.perf_counter() - began)
    ended.sort(key=lambda report: report.number)
    return Run(speed, statistics.mean(waits.values()), max(waits.values()), batch, ended)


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
    weights = RandomWeights(Backend("bfloat16", kernels))
    target, vocabulary = build_target(Settings(config, "hybrid"), weights), config["vocab_size"]
    if nodes + 1 == prefill_chunk(target) or requests > vocabulary:
        raise SystemExit("A tree must differ in size from a prefill chunk, and requests be few.")

    def scheduler_of(model: Decoder, drafter: Any) -> Scheduler:
        runner = Programs(model, drafter, prompt_tokens + new_tokens, fixed=True)
        return Scheduler(runner, vocabulary, drafter.nodes)

    random = np.random.default_rng(0)
    prompts = random.integers(vocabulary, size=(requests, prompt_tokens))
    prompts[:, 0] = np.arange(requests)
    answers = [
        r.tokens for r in serve(scheduler_of(target, Plain()), prompts, new_tokens, np.inf)[-1]
    ]
    texts = np.concatenate([prompts, answers], axis=1)
    guesses = (texts + (random.random(texts.shape) >= accuracy)) % vocabulary
    drafter = Guesser(jnp.asarray(guesses, jnp.int32), nodes)
    models = {"TreeWY": target, "snapshots": with_snapshots(target)}
    methods = {name: scheduler_of(model, drafter) for name, model in models.items()}

    size = target.config.parameter_count() / 1e6
    print(f"{device_name()}, {kernels} kernels, {size:.0f}M parameters, chains of {nodes}")
    print("cap MB  method     batch  tokens/s  mean wait s  longest  tokens a round  plain's text")
    for cap in (*caps, np.inf):
        for scheduler in methods.values():
            serve(scheduler, prompts, 2, cap * 1e6)  # compiles
        runs: dict[str, list[Run]] = {name: [] for name in methods}
        for repeat in range(repeats):
            for name in list(methods)[:: -1 if repeat % 2 else 1]:
                runs[name].append(serve(methods[name], prompts, new_tokens, cap * 1e6))
        for name, own in runs.items():
            speed, mean, longest = np.median([run[:3] for run in own], axis=0)
            reports = own[0].reports
            same = sum(r.tokens == answer for r, answer in zip(reports, answers, strict=True))
            tau = np.mean([count for report in reports for count in report.rounds])
            print(
                f"{cap:6.0f}  {name:9}  {own[0].batch:5}  {speed:8.1f}  {mean:11.2f}"
                f"  {longest:7.2f}  {tau:14.2f}  {same:6} of {requests}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
