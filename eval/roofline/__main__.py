"""Whole decoding steps on a CPU, against the machine's limits as measured in the same run.

A step's roofline is the longer of two times: reading the weights and the cache once at the best
bandwidth that any probe or step shows, and doing its products at the peak rate. Every step verifies
a chain that is accepted whole, so a token is chosen and committed at each row. With
`--batch 32 --rows 1` a step is plain decoding of 32 requests, each with a cache of its own.

On a shared machine the limits drift. So beside the share of the run's best limits, "paired" is the
median share of the limits that were measured just before and after each timing.
"""

import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jaxtyping import Array, Int
from eval.common.timing import time_rounds

import specjax
from pallas_kernels.cpu import build
from pallas_kernels.cpu.limits import Probes
from pallas_kernels.cpu.threads import thread_count
from specjax import core
from specjax.cli.flags import DEFAULT_TARGET
from specjax.core.tree import pick
from specjax.drafters import Plain
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.machine import device_name
from specjax.serving import programs

TOKENS, BATCH_TOKENS = 64, 8  # decoded in each timed call, by a single request or by each of many


@jax.tree_util.register_static
class BatchState(int):
    """A number that stays static inside a pytree."""


class KnownText(NamedTuple):
    """A drafter that proposes the text which the target is going to write."""

    text: Int[Array, "batch length"]
    rows: BatchState
    taps: tuple[int, ...] = ()

    def init_state(self, batch: int, capacity: int) -> None:
        return None

    def observe(self, state: None, target: core.Target, accepted: core.Accepted) -> None:
        return None

    def propose(self, state: None, target: Any, cache: core.Cache, anchor: Array) -> core.Tree:
        return core.Tree.chain(pick(self.text, cache.length[:, None] + jnp.arange(int(self.rows))))


class Timing(NamedTuple):
    """A step, and the best limits seen just before and after it."""

    seconds: float
    bandwidth: float
    peak: float


def work(engine: specjax.Engine, rows: int, cached: float, batch: int = 1) -> tuple[float, float]:
    """The bytes that a step must read, and its multiplications and additions."""
    target, config = engine.target, engine.target.config
    (table,) = jax.tree.leaves(target.embed_tokens)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(target))
    size += batch * config.cache_bytes(round(cached), engine.dtype)
    products, keys = config.active_parameter_count(), cached + (rows + 1) / 2
    if not config.tied_head:
        size, products = size - table.nbytes, products - config.vocab_size * config.hidden_size
    for block in config.layers:
        attention, mlp = block.attention, block.mlp
        if isinstance(attention, DeltaConfig):  # The state meets a key, a query and an update.
            products += 3 * attention.heads * attention.key_size * attention.value_size
        elif isinstance(attention, LatentConfig):
            products += attention.heads * (2 * attention.rank + attention.turned_size) * keys
        else:
            products += 2 * attention.heads * attention.head_size * keys
        if isinstance(mlp, ExpertsConfig):  # At best, all rows pick the same experts.
            size -= mlp.idle_parameter_count(config.hidden_size) * jnp.dtype(engine.dtype).itemsize
    return size, 2.0 * batch * rows * products


def prefill_work(engine: specjax.Engine, length: int) -> tuple[float, float]:
    """The same for a prompt, which needs the head only for its last row."""
    (size, operations), config = work(engine, length, 0), engine.target.config
    return size, operations - 2.0 * (length - 1) * config.vocab_size * config.hidden_size


def main(
    target: str = DEFAULT_TARGET,
    dtype: str = "bfloat16",
    cached: int = 512,
    rows: tuple[int, ...] = (1, 16),
    repeats: int = 11,
    temperature: float = 0.0,
    batch: int = 1,
) -> None:
    tokens = TOKENS if batch == 1 else BATCH_TOKENS * max(rows)
    engine = specjax.load(target, None, dtype=dtype)
    if engine.kernels not in build.VARIANTS:
        raise SystemExit(f"This benchmark needs the CPU kernels, not {engine.kernels}.")
    prompt = np.random.default_rng(0).integers(engine.vocab_size, size=cached).tolist()
    options = {"temperature": temperature, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    reply = engine.generate(prompt, max_new_tokens=tokens + 1, eos_token_id=[], seed=0, **options)
    text = jnp.array([prompt + reply.tokens])
    sampler = core.Sampler.create(temperature=temperature)
    stop = core.Stop.create(engine.vocab_size, tokens + 1)
    padded = jnp.pad(text[:, :cached], ((0, 0), (0, 2 * tokens)))
    plain = programs.FlatModules.of((engine.target, Plain()))
    prefilled = programs.prefill_program(plain, sampler, stop, padded, jnp.array([cached]))
    text, sampler, stop, prefilled = jax.tree.map(
        lambda row: np.repeat(row, batch, axis=0), (text, sampler, stop, prefilled)
    )
    text, sampler, stop, prefilled = jax.device_put((text, sampler, stop, prefilled))
    models = {
        n: programs.FlatModules.of((engine.target, KnownText(text, BatchState(n)))) for n in rows
    }

    def time_step(count: int) -> float:
        arguments = models[count], sampler, stop, prefilled
        seconds, state = time_rounds(programs.decode_program, arguments, tokens)
        steps = int(state.round_count[0])
        if steps != -(-tokens // count):
            raise SystemExit(f"A chain of {count} rows was not accepted whole.")
        return seconds / steps

    probes = Probes(engine.kernels)
    needs = {count: work(engine, count, cached + (tokens - count) / 2, batch) for count in rows}

    def measure(count: int) -> Timing:
        before = probes.bytes_per_second(), probes.operations_per_second()
        seconds = time_step(count)
        bandwidth = max(before[0], probes.bytes_per_second(), needs[count][0] / seconds)
        return Timing(seconds, bandwidth, max(before[1], probes.operations_per_second()))

    for count in rows:
        time_step(count)  # compiles
    passes = [[measure(count) for count in rows] for _ in range(repeats)]
    bandwidth = max(timing.bandwidth for timings in passes for timing in timings)
    peak = max(timing.peak for timings in passes for timing in timings)

    print(f"{device_name()}, {thread_count()} threads, {engine.kernels} kernels, {dtype}")
    print(f"Batch {batch}, {cached} tokens cached, temperature {temperature}")
    print(f"Best bandwidth {bandwidth / 1e9:.1f} GB/s, best arithmetic {peak / 1e9:.0f} GFLOP/s")
    print("rows  roofline ms  median ms  share: of the median  of the best  paired")
    for count, timings in zip(rows, zip(*passes, strict=True), strict=True):
        size, operations = needs[count]
        limit, times = max(size / bandwidth, operations / peak), [t.seconds for t in timings]
        paired = (max(size / t.bandwidth, operations / t.peak) / t.seconds for t in timings)
        median = statistics.median(times)
        print(
            f"{count:4}  {limit * 1e3:11.2f}  {median * 1e3:9.2f}  {limit / median:20.0%}"
            f"  {limit / min(times):11.0%}  {statistics.median(paired):6.0%}"
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
