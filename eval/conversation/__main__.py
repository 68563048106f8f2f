"""What a user waits for, on the default device.

python -m eval.conversation turns --prompts FILE ...    # the first token of each turn of a chat
python -m eval.conversation start                       # a short command, with warm caches
python -m eval.conversation schemas --prompts FILE ...  # sampled replies under a JSON schema
"""

import json
import subprocess
import sys
import time
from typing import Any

import numpy as np

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.report import print_table, run
from eval.common.timing import take_turns
from specjax.cli.flags import DEFAULT_TARGET
from specjax.data import read_prompts
from specjax.evaluation.engines import undisturbed
from specjax.machine import device_name

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "topic": {"enum": ["mathematics", "programming", "writing", "other"]},
        "explanation": {"type": "string", "maxLength": 240},
        "difficulty": {"type": "integer", "minimum": 1, "maximum": 10},
        "keywords": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "additionalProperties": False,
}


def turns(
    prompts: str,
    target: str = DEFAULT_TARGET,
    count: int = 5,
    reply_tokens: int = 420,
    repeats: int = 3,
) -> None:
    """Seconds from the call to the first piece of text, with and without the prefix cache.

    The medians are of chats after a first one, in which everything compiles.
    """
    engine, rows = specjax.load(target), read_prompts(prompts)
    fresh, options = undisturbed(engine), {"temperature": 0, "repetition_penalty": 1.1}
    questions = [row.prompt for row, _ in zip(rows, range(count), strict=False)]

    def timed(arm: specjax.Engine, messages: list[Any]) -> tuple[float, specjax.Reply]:
        began = time.perf_counter()
        stream = arm.stream(
            messages, min_new_tokens=reply_tokens, max_new_tokens=reply_tokens, **options
        )
        next(stream, "")
        seconds, _ = time.perf_counter() - began, list(stream)
        assert stream.reply
        return seconds, stream.reply

    def chat(arm: specjax.Engine) -> list[tuple[float, specjax.Reply]]:
        arm.scheduler.prefixes.trim()
        messages, found = [], []
        for question in questions:
            messages += (
                [{"role": "user", "content": question}] if isinstance(question, str) else question
            )
            found.append(timed(arm, messages))
            messages.append({"role": "assistant", "content": found[-1][1].text})
        arm.scheduler.programs.wait()
        return found

    (_, *ours), (_, *whole) = take_turns(chat, [engine, fresh], 1 + repeats)
    print(f"{device_name()}, {engine.kernels} kernels")
    print_table(
        {
            "turn": turn + 1,
            "prompt": reply.prompt_length,
            "cached": reply.cached_tokens,
            "first token s": f"{(own := np.median([each[turn][0] for each in ours])):.3f}",
            "without reuse": f"{(other := np.median([each[turn][0] for each in whole])):.3f}",
            "times sooner": f"{other / own:.1f}",
            "same text": reply.tokens == whole[0][turn][1].tokens,
        }
        for turn, (_, reply) in enumerate(ours[0])
    )


def start(target: str = DEFAULT_TARGET, repeats: int = 7) -> None:
    """The median seconds of `specjax generate` for 8 tokens, and of importing JAX and Flax."""
    generate = ["-m", "specjax.cli", "generate", "Why is the sky blue?", "--target", target]
    commands = {
        "generate": [*generate, "--max-new-tokens", "8"],
        "import jax, flax": ["-c", "import jax, flax"],
        "import jax, flax.nnx": ["-c", "import jax, flax.nnx"],
    }

    def timed(arguments: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
        return time.perf_counter() - began

    seconds = np.median(
        np.array(take_turns(timed, [*commands.values()], 1 + repeats))[:, 1:], axis=1
    )
    print(device_name())
    print_table(
        {"seconds": f"{own:.2f}", "generate / this": f"{seconds[0] / own:.2f}", "command": name}
        for name, own in zip(commands, seconds, strict=True)
    )


def schemas(
    prompts: list[str], target: str = DEFAULT_TARGET, count: int = 200, prose: bool = True
) -> None:
    """Each prompt is sampled under `SCHEMA`, and then freely for at most as many tokens.

    Args:
        prose: Whether the schema has its field for an explanation, which is most of a reply.
    """
    import jsonschema

    fields = {k: v for k, v in SCHEMA["properties"].items() if prose or k != "explanation"}
    schema = SCHEMA | {"properties": fields, "required": list(fields)}
    engine = undisturbed(specjax.load(target))
    bound, free = engine, engine.with_drafter("auto")  # Each has its own memory of acceptance.
    asked, pairs = mixed_prompts(engine, prompts, -(-count // len(prompts)), 512)[:count], []
    for seed, ids in enumerate(asked):
        reply = bound.generate(ids, temperature=1, seed=seed, json_schema=schema)
        pairs.append(
            (reply, free.generate(ids, temperature=1, seed=seed, max_new_tokens=len(reply.tokens)))
        )
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    matching = sum(r.finish_reason == "stop" and is_valid(json.loads(r.text)) for r, _ in pairs)
    print(f"{device_name()}, {engine.kernels} kernels: {matching} of {len(pairs)} replies match")
    totals = np.array(
        [[(sum(r.rounds), len(r.rounds), r.decode_seconds) for r in p] for p in pairs]
    ).sum(0)
    print_table(
        {
            "replies": name,
            "tokens a round": f"{tokens / rounds:.2f}",
            "ms a round": f"{1e3 * seconds / rounds:.1f}",
            "tokens/s": f"{tokens / seconds:.1f}",
            "against free": f"{tokens / seconds * totals[1, 2] / totals[1, 0]:.3f}",
        }
        for name, (tokens, rounds, seconds) in zip(("schema", "free"), totals, strict=True)
    )


if __name__ == "__main__":
    run({"turns": turns, "start": start, "schemas": schemas}, __doc__)
