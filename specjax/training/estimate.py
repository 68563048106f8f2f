"""The memory and the disk that a plan needs, from shapes alone."""

import dataclasses
import logging
import math
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from specjax import cache
from specjax.drafters.kinds import tensor_shapes
from specjax.errors import SpecjaxError
from specjax.machine import shown
from specjax.sharding.mesh import DATA, read_sizes
from specjax.targets import DecoderConfig
from specjax.training.dataset.packing import row_room
from specjax.training.dataset.prefills import SORTED_PREFILLS, prefill_depth
from specjax.training.plan import Plan

logger = logging.getLogger(__name__)


def drafter_size(plan: Plan, target: DecoderConfig) -> int:
    return sum(map(math.prod, tensor_shapes(plan.drafter(target)).values()))


def feature_bytes(plan: Plan, target: DecoderConfig, dtype: str) -> int:
    """The bytes of one token's features."""
    return (len(plan.drafter(target).taps) + 1) * target.hidden_size * jnp.dtype(dtype).itemsize


def memory_needs(
    plan: Plan, target: DecoderConfig, dtype: str, mesh: Any = None, weights: int = 0
) -> dict[str, int]:
    """Bytes on a device, for the longest sequences. Answers are written before training."""
    axes = read_sizes(mesh or {DATA: 1})
    devices, replicas = math.prod(axes.values()), axes[DATA]
    group, batch = devices // replicas, plan.at_once(devices) // devices
    drafter, word = plan.drafter(target), jnp.dtype(dtype).itemsize
    block, length = drafter.layers[0], plan.max_prompt_tokens + plan.max_new_tokens
    vocabulary = plan.draft_vocabulary or target.vocab_size
    slots = batch * plan.anchors * (plan.unroll or drafter.block_size)
    tilt = 8 * slots * vocabulary * (drafter.modes > 1 and plan.labels == "soft")
    slots *= -(-drafter.modes // 3)  # Modes compete without a gradient.
    room, depth = row_room(plan.anchors, length).tokens, prefill_depth(plan, devices)
    # The MLP and any attention scores that exist whole, each with its gradient and a copy.
    width = block.mlp.width * getattr(block.mlp, "count", 1)  # Every expert sees every row.
    scores = min(slots * block.attention.heads * room, plan.chunk_logits)
    layer = 12 * (scores + slots * (2 * width + target.hidden_size))
    cached = target.cache_bytes(length, dtype)
    features = feature_bytes(plan, target, dtype)
    # A selector's table for every draft token: itself, a pass's gradient, and their sum.
    tables = 12 * vocabulary * getattr(drafter, "rank", 0)
    return {
        "target": (weights or target.parameter_count() * word) // group,
        # The summed gradient, a pass's, the working copy; and a slice of the checkpoint's arrays.
        "drafter and optimiser": 12 * drafter_size(plan, target)
        + _state_bytes(plan, target) // devices
        + tables
        + vocabulary * target.hidden_size * jnp.dtype(plan.precision).itemsize,
        "a training pass": layer * (1 if plan.remat else len(drafter.layers))
        + 12 * min(plan.chunk_logits, slots * vocabulary)
        + tilt
        + batch * (2 + SORTED_PREFILLS * depth * group) * room * features
        + batch * depth * (group * length * features + cached),
        "writing answers": math.ceil(plan.answer_batch / replicas)
        * (
            cached
            + 2 * length * features * (plan.feature_cache is not False)
            + 16 * target.vocab_size
        ),
    }


def memory_total(needs: dict[str, int]) -> int:
    target, drafter, training, answering = needs.values()
    return target + max(drafter + training, answering)


def check_memory(
    plan: Plan, target: DecoderConfig, dtype: str, mesh: Any = None, weights: int = 0
) -> None:
    """`weights` are the target's bytes, which are fewer if it is quantised."""
    needs = memory_needs(plan, target, dtype, mesh, weights)
    total = memory_total(needs)
    statistics = jax.local_devices()[0].memory_stats() or {}
    limit = statistics.get("bytes_limit") or psutil.virtual_memory().total
    parts = ", ".join(f"{name} {shown(size)}" for name, size in needs.items())
    logger.info("Memory: about %s of %s (%s)", shown(total), shown(limit), parts)
    advice = "Lower anchors, batch, answer_batch or the token limits, or set remat."
    if total > 1.5 * limit:  # Below that, the estimate may be what is wrong.
        raise SpecjaxError(
            f"This needs about {shown(total)}, and there is {shown(limit)}. {advice}"
        )
    if total > limit:
        logger.warning("This may not fit. %s", advice)


def check_disk(
    plan: Plan, target: DecoderConfig, dtype: str, tokens: int, held: int, store: Path, out: Path
) -> Plan:
    """Decide on the feature cache, for at most `tokens` tokens, of which it has `held` bytes."""
    free = _free(store)
    features = tokens * feature_bytes(plan, target, dtype)
    if plan.feature_cache is None:
        fits = features - held <= free / 2 and features <= cache.limit()
        plan = dataclasses.replace(plan, feature_cache=fits)
    # Two checkpoints while one is replaced, and the drafter twice over likewise.
    run = 2 * _state_bytes(plan, target) + 4 * drafter_size(plan, target)
    cached = (
        f"at most {shown(features)}" if plan.feature_cache else f"off ({shown(features)} if on)"
    )
    logger.info(
        "Disk: %s in %s; in %s, answers at most %s, feature cache %s; %s free",
        *(shown(run), out, store, shown(4 * tokens), cached, shown(free)),
    )
    if plan.feature_cache and features - held > free:
        raise SpecjaxError(
            f"The feature cache may take {shown(features)}, and {store} has {shown(free)} free. "
            "Turn feature_cache off, lower examples, or choose another store."
        )
    if run > _free(out) + sum(path.stat().st_size for path in out.rglob("*") if path.is_file()):
        raise SpecjaxError(
            f"The run needs {shown(run)} in {out}, which has {shown(_free(out))} free."
        )
    return plan


def _state_bytes(plan: Plan, target: DecoderConfig) -> int:
    """The parameters, and one moment or two."""
    return drafter_size(plan, target) * (8 if plan.optimizer == "muon" else 12)


def _free(path: Path) -> int:
    path = path.absolute()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
