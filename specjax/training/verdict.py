"""Whether a run was worth it: its drafter's speed against that of "auto" and of plain decoding."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from specjax.engine import Engine
from specjax.evaluation.api import evaluate
from specjax.targets import DecoderConfig
from specjax.training.acceptance import quietly

FEWEST_PROMPTS = 6
_CPU_TOKENS, _TOKENS = 48, 128
_COMPILING, _CPU_BYTES_PER_SECOND = 15.0, 2.5e10


def expected_seconds(target: DecoderConfig, prompts: int) -> float:
    """What a run sets aside for its verdict."""
    if jax.default_backend() != "cpu":
        return 4 * _COMPILING
    read = 2 * target.active_parameter_count() * 3 * prompts * _CPU_TOKENS
    return _COMPILING + read / _CPU_BYTES_PER_SECOND


@quietly("specjax")
def measure(
    plain: Engine, drafter: Path, prompts: Sequence[list[int]], most: int, **options: Any
) -> dict[str, Any]:
    """The speed-ups of both over plain decoding, and the gain of the new one, with intervals."""
    if len(prompts) < FEWEST_PROMPTS:
        return {"prompts": len(prompts)}
    engines = {"auto": plain.with_drafter("auto"), "new": plain.with_drafter([drafter, "lookup"])}
    for engine in engines.values():
        engine.origin = None  # The prompts are in the drafter's template mode already.
    tokens = min(most, _CPU_TOKENS if jax.default_backend() == "cpu" else _TOKENS)
    auto, new = evaluate(None, engines, prompts, max_new_tokens=tokens, limit=0, **options).cells
    if not (auto["speedup_interval"] and new["speedup_interval"] and new["speed_gain_interval"]):
        return {"prompts": 0}
    return {
        "prompts": len(prompts),
        **{
            name: [c["speedup"], *c["speedup_interval"]]
            for name, c in (("auto", auto), ("new", new))
        },
        "gain": [new["speed_gain"], *new["speed_gain_interval"]],
    }


def sentence(speeds: Mapping[str, Any], folder: str) -> str:
    """Which to use, and how. Each figure of `speeds` is followed by its 95% interval."""
    flags = shlex.join(["--drafter", folder, "--also", "lookup"])
    if "gain" not in speeds:
        return (
            f"No verdict, which needs replies to {FEWEST_PROMPTS} held-out prompts. Compare "
            f"{flags} with the default in specjax eval."
        )
    (new, new_low, _), (auto, _, auto_high), (_, low, high) = (
        speeds[name] for name in ("new", "auto", "gain")
    )
    figures = (
        f"on {speeds['prompts']} held-out prompts, the new drafter gave {new:.2f} times plain "
        f"decoding's speed, and auto {auto:.2f}"
    )
    if low > 0 and new_low > 1:
        return f"Use {flags}: {figures}."
    if auto_high < 1 and new < 1:
        return f"Use --drafter none, or train for longer: {figures}."
    reason = "is slower" if high < 0 else "is not shown to be faster"
    return f"Keep the default, auto, or train for longer, as {flags} {reason}: {figures}."
