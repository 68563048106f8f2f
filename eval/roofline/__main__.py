"""Whole decoding steps on a CPU, against the machine's limits as measured in the same run.

A step's roofline is the longer of two times: reading the weights and the cache once at the best
bandwidth that any probe or step shows, and doing its products at the peak rate. Every step verifies
a chain that is accepted whole, so a token is chosen and committed at each row. With
`--batch 32 --rows 1` a step is plain decoding of 32 requests, each with a cache of its own.

On a shared machine the limits drift. So beside the share of the run's best limits, "paired" is the
median share of the limits that were measured just before and after each timing.
"""

import jax
import numpy as np

import specjax
from eval.common.decoding import KnownText, prefilled
from eval.common.limits import Limits
from eval.common.report import Row, print_table, run
from eval.common.timing import take_turns, timed_on_copy
from pallas_kernels import thread_count
from specjax.cli.flags import DEFAULT_TARGET
from specjax.doctor.limits import processor, work
from specjax.serving.programs import decode_program
from specjax.serving.state import FlatModules

TOKENS, BATCH_TOKENS = 64, 8  # decoded in each timed call, by a single request or by each of many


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
    limits = Limits(engine.kernels)
    prompt = np.random.default_rng(0).integers(engine.vocab_size, size=cached).tolist()
    options = {"temperature": temperature, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    reply = engine.generate(prompt, max_new_tokens=tokens + 1, eos_token_id=[], seed=0, **options)
    text = jax.device_put(np.array([prompt + reply.tokens], np.int32))
    _, sampler, stop, state, *bounds = prefilled(
        engine, prompt, cached + 2 * tokens, tokens, temperature
    )
    stop = stop._replace(max_new_tokens=np.array([tokens + 1], np.int32))
    request = sampler, stop, state._replace(draft=np.zeros(1, np.int32))
    requests = jax.device_put(jax.tree.map(lambda row: np.repeat(row, batch, axis=0), request))
    needs = {n: work(engine.target, n, cached + (tokens - n) / 2, batch) for n in rows}

    def measure(count: int) -> tuple[float, float, float]:
        """A step's seconds, and the best bandwidth and arithmetic just before and after it."""
        models = FlatModules.of((engine.target, KnownText(text, count - 1)))
        limits.sample()
        seconds, state = timed_on_copy(decode_program, models, *requests, *bounds)
        limits.sample()
        if (steps := int(state.round_count[0])) != -(-tokens // count):
            raise SystemExit(f"A chain of {count} rows was not accepted whole.")
        own_bandwidth = needs[count][0] * steps / seconds
        return seconds / steps, max(*limits.bandwidths[-2:], own_bandwidth), max(limits.peaks[-2:])

    samples = np.array(take_turns(measure, rows, 1 + repeats))[:, 1:]  # The first call compiles.
    _, bandwidth, peak = samples.max(axis=(0, 1))

    def row(count: int, own: np.ndarray) -> Row:
        (size, operations), (seconds, bandwidths, peaks) = needs[count], own.T
        limit, median = max(size / bandwidth, operations / peak), np.median(seconds)
        paired = np.maximum(size / bandwidths, operations / peaks) / seconds
        return {
            "rows": count,
            "roofline ms": f"{limit * 1e3:.2f}",
            "median ms": f"{median * 1e3:.2f}",
            "share of the median": f"{limit / median:.0%}",
            "of the best": f"{limit / seconds.min():.0%}",
            "paired": f"{np.median(paired):.0%}",
        }

    print(f"{processor()}, {thread_count()} threads, {engine.kernels} kernels, {dtype}")
    print(f"Batch {batch}, {cached} tokens cached, temperature {temperature}")
    print(f"Best bandwidth {bandwidth / 1e9:.1f} GB/s, best arithmetic {peak / 1e9:.0f} GFLOP/s")
    print_table(map(row, rows, samples))


if __name__ == "__main__":
    run(main, __doc__)
