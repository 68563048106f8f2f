"""`specjax serve` under load, on Linux.

python -m eval.server speed --prompts FILE ... [--peers COMMAND ...]  # by the number of clients
python -m eval.server soak --prompts FILE ...  # with malformed and abandoned requests
"""

import contextlib
import json
import re
import shlex
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.report import Row, print_table, run
from eval.server.servers import specjax_command, started
from specjax.cli.flags import DEFAULT_TARGET
from specjax.machine import device_name

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_MALFORMED = (
    *(b'{"prompt": ', b"\xff\xfe", {"prompt": []}, {"prompt": [-1]}, {"prompt": "a", "best": 1}),
    *({"prompt": "a", "top_p": 2}, {"prompt": "a", "regex": "("}, {"prompt": "a " * 9000}),
)


def speed(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
    peers: tuple[str, ...] = (),
    clients: tuple[int, ...] = (1, 4, 16),
    limit: int = 8,
    max_new_tokens: int = 128,
) -> None:
    """New tokens a second, prefill included, of greedy streams. The servers take turns.

    Args:
        peers: Other servers' commands, each in quotes, to which `--port N` is added.
        limit: The prompts of each file for each number of clients. No prompt is asked twice.
    """
    engine = specjax.load(target)
    each = mixed_prompts(engine, prompts, limit * (len(clients) + 1), max_new_tokens)
    *parts, warming = (each[start :: len(clients) + 1] for start in range(len(clients) + 1))

    def bodies(some: Sequence[list[int]]) -> list[dict[str, Any]]:
        # To llama.cpp, keeping one token is much quicker than a temperature of 0 alone.
        greedy = {"temperature": 0, "top_k": 1, "max_tokens": max_new_tokens}
        return [{"prompt": ids, **greedy, **_STREAMED} for ids in some]

    def in_process(some: Sequence[list[int]]) -> tuple[int, float]:
        began, options = time.perf_counter(), {"temperature": 0, "max_new_tokens": max_new_tokens}
        tokens = sum(len(engine.generate(ids, **options).tokens) for ids in some)
        return tokens, time.perf_counter() - began

    def row(count: int, asked: list[list[int]]) -> Row:
        arms = {name: lambda x, s=s: s.load(bodies(x), count) for name, s in servers.items()}
        arms |= {"engine": in_process} if count == 1 else {}
        size, totals = len(asked) if count > 4 else 4 * count - 3 * (count == 1), {}
        for arm in arms.values():
            arm(warming[: 2 * count])
        for turn, start in enumerate(range(0, len(asked), size)):
            for name in np.roll(list(arms), turn).tolist():
                totals[name] = np.add(totals.get(name, 0), arms[name](asked[start : start + size]))
        speeds = {name: f"{tokens / seconds:.1f}" for name, (tokens, seconds) in totals.items()}
        return {"clients": count, **{name: speeds.get(name, "-") for name in ("engine", *servers)}}

    commands = {"specjax": specjax_command(target)}
    commands |= {f"peer {number}": shlex.split(peer) for number, peer in enumerate(peers, 1)}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(started(line)) for name, line in commands.items()}
        while psutil.Process(servers["specjax"].process.pid).cpu_percent(1) > 20:
            pass  # It is compiling for wider batches.
        print(f"{device_name()}, {engine.kernels} kernels, {len(parts[0])} prompts a row")
        print_table(map(row, clients, parts))


def soak(
    prompts: list[str],
    target: str = DEFAULT_TARGET,
    requests: int = 2000,
    clients: int = 16,
    max_new_tokens: int = 16,
) -> None:
    """A tenth of the requests are malformed and a tenth abandoned. The rest are checked."""
    plain, random = specjax.load(target, None, prefix_cache_gb=0), np.random.default_rng(0)
    texts = [ids[:96] for ids in mixed_prompts(plain, prompts, 40, max_new_tokens)]
    cases = [{"temperature": float(n % 2), "seed": n} for n in range(len(texts))]
    wanted = plain.generate_many(texts, per_prompt=cases, max_new_tokens=max_new_tokens)
    chosen = random.integers(len(texts), size=requests).tolist()

    def is_right(number: int) -> bool:
        index, is_streamed = chosen[number], number % 20 < 10
        body = {"prompt": texts[index], "max_tokens": max_new_tokens, **cases[index]}
        if number % 10 == 3:
            return server.ask(_MALFORMED[number // 10 % len(_MALFORMED)])[0] == 400
        if number % 10 == 7:
            endless = {"max_tokens": 800, "ignore_eos": True, "stream": is_streamed}
            with contextlib.closing(server.send(body | endless)) as connection:
                return (
                    bool(connection.getresponse().readline())
                    if is_streamed
                    else not time.sleep(0.2)
                )
        _, content = server.ask(body | {"stream": is_streamed})
        events = re.findall(rb"^data: (\{.*)", content, re.M) if is_streamed else [content]
        return "".join(json.loads(e)["choices"][0]["text"] for e in events) == wanted[index].text

    def row(start: int) -> Row:
        right = sum(pool.map(is_right, numbers := range(start, min(start + step, requests))))
        time.sleep(0.5)
        metrics = dict(re.findall(rb"^(\w+) (.*)", server.ask(None, "/metrics")[1], re.M))
        return {
            "requests": numbers.stop,
            "wrong": len(numbers) - right,
            "still open": int(float(metrics[b"specjax_open_requests"])),
            "prefixes MB": f"{float(metrics[b'specjax_prefix_cache_bytes']) / 1e6:.0f}",
            "process MB": f"{psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f}",
        }

    with started(specjax_command(target)) as server, ThreadPoolExecutor(clients) as pool:
        print(f"{device_name()}, {plain.kernels} kernels")
        print_table(map(row, range(0, requests, step := max(requests // 10, 1))))


if __name__ == "__main__":
    run({"speed": speed, "soak": soak}, __doc__)
