"""Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import (
    DeltaPending,
    DeltaRule,
    DeltaState,
    DeltaWeights,
    Norm,
    Visibility,
    delta_commit,
    delta_verify,
    join,
)
from specjax.checkpoints.weights import GivenWeights, Weights
from specjax.core.tree import Path
from specjax.layers.basic import Linear


@dataclasses.dataclass(frozen=True)
class DeltaConfig(DeltaRule):
    """A rule with `per_channel` decay is stored as Ling stores it, and any other as Qwen does.

    When `interleaved`, the projections are stored in two tensors, by key head, as in Qwen3-Next.
    """

    rope: ClassVar[None] = None
    interleaved: bool = False

    @property
    def state_bytes(self) -> int:
        """For each request, whatever its length. A GPU's deferred node adds a few rows a head."""
        state = jax.eval_shape(lambda: self.empty_state(1))
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(state))


class _Names(NamedTuple):
    """A checkpoint's modules, in the order that `delta_verify` takes them, with their rows."""

    projections: dict[str, int]
    convolutions: dict[str, int]
    norm: str
    output: str


def _stored_names(config: DeltaConfig, weights: Weights) -> _Names:
    if config.per_channel:
        projections = {f"{x}_proj": rows for x, rows in zip("qkvgfb", config.parts, strict=True)}
        convolved = {f"{x}_conv1d": rows for x, rows in zip("qkv", config.parts, strict=False)}
        # In saving, transformers gives the output the name that it has in Ling's other layers.
        output = "dense" if weights.holds("dense.weight") else "o_proj"
        return _Names(projections, convolved, "o_norm", output)
    widths = zip(("qkv", "z", "a", "b"), (config.channels, *config.parts[3:]), strict=True)
    projections = {f"in_proj_{name}": rows for name, rows in widths}
    return _Names(projections, {"conv1d": config.channels}, "norm", "out_proj")


def _untangled(weights: Weights, config: DeltaConfig, hidden: int) -> Weights:
    """The projections under Qwen3.5's names, from tensors that are ordered by key head."""
    rows, found = dict(zip("qkvzab", config.parts, strict=True)), {}
    for fused in ("qkvz", "ba"):
        widths = np.array([rows[part] for part in fused])
        tensor = weights.narrow(f"in_proj_{fused}.weight", (int(widths.sum()), hidden))
        by_head = np.arange(len(tensor)).reshape(config.key_heads, -1)
        runs = np.split(by_head, widths.cumsum()[:-1] // config.key_heads, axis=1)
        found |= {part: tensor[run.ravel()] for part, run in zip(fused, runs, strict=True)}
    found["qkv"] = join([found.pop(part) for part in "qkv"])
    tensors = {f"in_proj_{part}.weight": tensor for part, tensor in found.items()}
    return GivenWeights(weights.precision, tensors)


class DeltaAttention(nnx.Module):
    """Its cache is a state of a fixed size, and it needs no positions."""

    def __init__(self, weights: Weights, config: DeltaConfig, hidden: int, eps: float) -> None:
        self.config = dataclasses.replace(config, eps=eps)
        self.precision = weights.precision
        names, heads = _stored_names(config, weights), config.heads
        source = _untangled(weights, config, hidden) if config.interleaved else weights
        self.in_proj = Linear(source, names.projections, hidden)
        self.out_proj = Linear(weights, {names.output: hidden}, heads * config.value_size)
        kernels = [
            weights.tensor(f"{name}.weight", (rows, 1, config.taps))
            for name, rows in names.convolutions.items()
        ]
        rate = weights.tensor("A_log", (heads,)).astype(np.float32)
        bias = weights.tensor("dt_bias", (heads * config.decays,)).astype(np.float32)
        arrays = np if isinstance(rate, np.ndarray) else jnp
        convolution = arrays.concatenate(kernels).astype(np.float32).reshape(-1, config.taps).T
        self.convolution = nnx.Param(jax.device_put(convolution))
        self.decay_rate = nnx.Param(jax.device_put(arrays.exp(rate)))
        self.decay_bias = nnx.Param(jax.device_put(bias.reshape(-1, config.decays)))
        self.norm = nnx.Param(weights.vector(f"{names.norm}.weight", config.value_size))

    def init_cache(self, batch: int, capacity: int) -> DeltaState:
        return self.config.empty_state(batch, self.precision.implementation)

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm,
        cache: DeltaState,
        visibility: Visibility,
        rotation: None,
    ) -> tuple[Float[Array, "batch nodes hidden"], DeltaPending]:
        """`x + attention(norm(x))`, and each node's update of the state for `commit`."""
        small = self.convolution, self.decay_rate, self.decay_bias, self.norm
        mixed, pending = delta_verify(
            self.in_proj(x, visibility.size, norm=norm),
            DeltaWeights(*(parameter.get_value() for parameter in small)),
            cache,
            visibility,
            rule=self.config,
            dtype=self.precision.dtype,
            implementation=self.precision.implementation,
        )
        return self.out_proj(mixed, visibility.size, residual=x), pending

    def commit(
        self, cache: DeltaState, pending: DeltaPending, length: Int[Array, " batch"], path: Path
    ) -> DeltaState:
        return delta_commit(cache, pending, *path, implementation=self.precision.implementation)
