"""The weights that training starts from, and the scales under which it moves them.

A random block drafter spends its first thousands of steps learning where to look. These weights
already look at the last few positions, and give nearly flat logits.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from specjax.checkpoints.weights import Shape
from specjax.drafters.base import DrafterConfig
from specjax.drafters.block.config import DFlashConfig
from specjax.drafters.kinds import KINDS
from specjax.layers.attention import AttentionConfig
from specjax.targets import Decoder

SAMPLE = 4096
# How many positions back successive heads look at first. None leaves a head to look by content.
_FIRST_OFFSETS, _LATER_OFFSETS = (1, 2, 3), (1, 2, None)
_SLOWEST_PAIR = 0.04  # radians a position; slower pairs cannot tell neighbours apart
_POSITION_GAIN, _HEAD_NORM, _FINAL_NORM, _WRITE_SIZE = 1.5, 1.5, 0.7, 2.5
_HEAD_WRITE_SIZE, _HEAD_STATE_SIZE, _HEAD_SHARPNESS = 0.1, 2.0, 0.65
_HEAD_PENALTY, _LEAST_PENALTY = 0.01, 100.0
_WRITERS = ("o_proj.weight", "down_proj.weight")


class Start(NamedTuple):
    """A weight is its parameter times its fixed scale, if it has one."""

    parameters: dict[str, np.ndarray]
    scales: dict[str, np.ndarray]


class Steps(NamedTuple):
    """Some tokens of answers, with the target's last hidden state before and after each."""

    tokens: Int[np.ndarray, " sample"]
    before: Float[np.ndarray, "sample hidden"]
    after: Float[np.ndarray, "sample hidden"]


def choose_mask_token(target: Decoder) -> int:
    """A rare token whose embedding, read as a hidden state, favours no other token much."""
    size = target.config.vocab_size
    candidates = _spread(np.arange(size // 2, size))
    embeddings = _unit_rms(_embed(target, candidates))
    spread = _head_covariance(target, np.arange(size))
    return int(candidates[np.argmin(np.sum(embeddings @ spread * embeddings, axis=1))])


def fresh_start(
    config: DFlashConfig,
    shapes: Mapping[str, Shape],
    target: Decoder,
    vocabulary: np.ndarray,
    taps: Float[np.ndarray, "sample tapped"],
    seed: int,
) -> Start:
    """`taps` is a sample of the features of answers.

    Under the scales every matrix meets inputs and outputs of size 1, so that one learning rate
    suits all: a target's channels differ greatly in size, and its embeddings are small.
    """
    parameters = {name: _draw(name, shape, seed) for name, shape in shapes.items()}
    parameters["norm.weight"] *= _FINAL_NORM
    embeddings = _embed(target, _spread(vocabulary))
    tap_size = _size(taps)
    scales = {"fc.weight": 1 / tap_size}

    damping = _damping(target, vocabulary)
    for name in (name for name in shapes if name.endswith(_WRITERS)):
        parameters[name] = damping @ parameters[name]
        scales[name] = _WRITE_SIZE * np.sqrt(np.mean(embeddings**2))

    # The layout has no biases, so find a reading that is about 1 for the mask and every embedding,
    # and have `fc` give the context that reading too. It then serves as a bias's input.
    mask = _unit_rms(_embed(target, np.array([config.mask_token_id])))
    inputs = np.concatenate([_unit_rms(embeddings) * len(embeddings) ** -0.5, mask])
    wanted = np.append(np.full(len(embeddings), len(embeddings) ** -0.5), 1)
    reading = _ridge(inputs, wanted, 1.0)
    one = reading / max(reading @ reading, 2 / len(reading))
    one /= np.sqrt(1 - np.mean(one**2))  # The norm after `fc` shrinks it by this much.
    constant = _ridge(taps / tap_size, np.ones(len(taps)), 0.1 * len(taps))
    parameters["fc.weight"] += np.outer(one, constant)
    for index, block in enumerate(config.layers):
        prefix, attention = f"layers.{index}.self_attn.", block.attention
        offsets = _LATER_OFFSETS if index else _FIRST_OFFSETS
        queries = [_looking(attention, offsets[h % len(offsets)]) for h in range(attention.heads)]
        keys = [_looking(attention, 0)] * attention.kv_heads
        for kind, bias in (("q", queries), ("k", keys)):
            parameters[f"{prefix}{kind}_proj.weight"] += np.outer(np.concatenate(bias), reading)
            parameters[f"{prefix}{kind}_norm.weight"] *= _HEAD_NORM
    return _in_float32(parameters, scales)


def fresh_head(
    shapes: Mapping[str, Shape], target: Decoder, vocabulary: np.ndarray, steps: Steps, seed: int
) -> Start:
    """An MTP head whose `fc` is the least-squares fit of the target's next state.

    That alone accepts more than minutes of training from random weights do. The head's norms store
    their difference from 1.
    """
    parameters = {
        name: _draw(name, shape, seed) - (len(shape) == 1) for name, shape in shapes.items()
    }
    final = np.asarray(target.norm.operand.weight)
    normed = _unit_rms(_unit_rms(steps.before) * final)
    evening = np.minimum(1 / _size(normed), 8)
    inputs = np.concatenate([_unit_rms(_embed(target, steps.tokens)), normed * evening], axis=1)
    penalty = max(_HEAD_PENALTY * len(inputs), _LEAST_PENALTY)
    gram = inputs.T @ inputs + penalty * np.eye(inputs.shape[1], dtype=np.float32)
    fit = np.linalg.solve(gram, inputs.T @ _unit_rms(steps.after))
    parameters["mtp.fc.weight"] = _HEAD_STATE_SIZE * fit.T
    parameters["mtp.pre_fc_norm_hidden.weight"] = evening - 1
    parameters["mtp.norm.weight"] = _HEAD_SHARPNESS * final - 1
    damping, writers = _damping(target, vocabulary), [n for n in shapes if n.endswith(_WRITERS)]
    for name in writers:
        parameters[name] = _HEAD_WRITE_SIZE * damping @ parameters[name]
    return _in_float32(parameters, dict.fromkeys(writers, 1))


def warm_start(
    tensors: Mapping[str, np.ndarray], taps: Float[np.ndarray, "sample tapped"]
) -> Start:
    """The same weights, under scales that give each matrix the size of a fresh one."""
    parameters = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    scales = {}
    for name, weight in parameters.items():
        if weight.ndim > 1:
            by_input = 1 / _size(taps) if name == "fc.weight" else np.float32(1)
            size = np.sqrt(np.mean((weight / by_input) ** 2) * weight.shape[-1])
            scales[name] = np.asarray(by_input * (size or 1), np.float32)
            weight /= scales[name]
    return Start(parameters, scales)


def added_start(
    config: DrafterConfig, shapes: Mapping[str, Shape], target: Decoder, seed: int
) -> Start:
    """First weights for the tensors of `shapes` that the drafter's kind adds to DFlash."""
    size = float(np.sqrt(np.mean(_embed(target, _spread(np.arange(config.vocab_size))) ** 2)))
    sizes = KINDS[config.kind].first_sizes(config, size)
    if isinstance(config, DFlashConfig) and config.modes > 1:  # Modes join the block's embeddings.
        size *= config.embedding_scale / target.config.embedding_scale
        sizes["mode_embed"] = KINDS[config.kind].first_sizes(config, size)["mode_embed"]
    names = [name for name in shapes if name in sizes]
    return Start(
        {name: np.float32(sizes[name][0]) * _draw(name, shapes[name], seed) for name in names},
        {name: np.asarray(sizes[name][1], np.float32) for name in names if len(shapes[name]) == 2},
    )


def scale_shapes(
    config: DrafterConfig, shapes: Mapping[str, Shape], *, warm: bool
) -> dict[str, Shape]:
    added = KINDS[config.kind].first_sizes(config, 1.0)
    names = [
        name
        for name, shape in shapes.items()
        if len(shape) > 1 and (warm or name in added or name.endswith(_WRITERS))
    ]
    by_input = {name: shapes[name][1:] for name in ("fc.weight",) if name in shapes}
    return dict.fromkeys(names, ()) | by_input


def _in_float32(*parts: Mapping[str, Any]) -> Start:
    return Start(*({k: np.asarray(v, np.float32) for k, v in part.items()} for part in parts))


def _damping(target: Decoder, vocabulary: np.ndarray) -> Float[np.ndarray, "hidden hidden"]:
    """A few directions of a head move the logits far more than the rest. This shrinks those."""
    variances, axes = np.linalg.eigh(_head_covariance(target, vocabulary))
    kept = np.minimum(1, 1.3 * np.sqrt(np.abs(np.median(variances) / (variances + 1e-20))))
    return axes * kept @ axes.T


def _size(taps: Float[np.ndarray, "sample tapped"]) -> Float[np.ndarray, " tapped"]:
    return np.sqrt(np.mean(taps**2, axis=0)) + 1e-6


def _looking(attention: AttentionConfig, offset: int | None) -> Float[np.ndarray, " head_size"]:
    """After the rope, this matches the vector of offset 0 best at `offset` positions back."""
    frequencies = np.array(attention.rope.frequencies)
    fast = frequencies >= min(_SLOWEST_PAIR, frequencies.max())
    size = fast * _POSITION_GAIN * np.sqrt(attention.head_size / fast.sum()) * (offset is not None)
    angles = -frequencies * (offset or 0)
    return np.concatenate([size * np.cos(angles), size * np.sin(angles)])


def _draw(name: str, shape: Shape, seed: int) -> np.ndarray:
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return random.standard_normal(shape, np.float32) * shape[1] ** -0.5


def _ridge(inputs: np.ndarray, wanted: np.ndarray, penalty: float) -> np.ndarray:
    """The small weights that best map each row of `inputs` to its entry of `wanted`."""
    gram = (inputs @ inputs.T).astype(np.float64) + penalty * np.eye(len(inputs))
    return inputs.T @ np.linalg.solve(gram, wanted).astype(np.float32)


def _spread(tokens: np.ndarray) -> np.ndarray:
    return tokens[:: -(-len(tokens) // SAMPLE)]


def _embed(target: Decoder, tokens: np.ndarray) -> Float[np.ndarray, "tokens hidden"]:
    return np.asarray(target.embed(jnp.asarray(tokens[None], jnp.int32)))[0]


def _head_covariance(target: Decoder, tokens: np.ndarray) -> Float[np.ndarray, "hidden hidden"]:
    rows = np.asarray(target.head_rows(jnp.asarray(_spread(tokens), jnp.int32)))
    rows = rows - rows.mean(axis=0)
    return rows.T @ rows / len(rows)


def _unit_rms(rows: np.ndarray) -> np.ndarray:
    return rows / np.sqrt(np.mean(rows**2, axis=1, keepdims=True) + 1e-12)
