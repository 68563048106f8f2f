"""Full and sliding attention over a tree, with its cache."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import (
    HeadLayout,
    Heads,
    KeyValues,
    Norm,
    Packed,
    Visibility,
    append_rows,
    cache_rows,
    project_heads,
    tree_attention,
)
from specjax.checkpoints.weights import Weights
from specjax.core.tree import Path
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.rope import Rope, Rotation


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """When `gated`, `q_proj` follows each query head with a gate for that head's output.

    `value_norm` is a norm without a weight. With `keys_as_values`, `k_proj` also serves as
    `v_proj`. A layer with a `donor` has only queries, and attends to that layer's keys and values.
    """

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None
    head_norms: bool
    bias: bool
    gated: bool = False
    norms_from_one: bool = False
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_size)
    value_norm: bool = False
    keys_as_values: bool = False
    donor: int | None = None
    output_bias: bool = True  # whether `bias` also holds for `o_proj`

    @property
    def cached_channels(self) -> int:
        """The values that the cache holds for each token."""
        return 2 * self.kv_heads * self.head_size if self.donor is None else 0

    def cached_rows(self, tokens: int) -> int:
        """A sliding layer keeps the latest window, in a ring."""
        return min(tokens, self.window or tokens)


class Borrowed(NamedTuple):
    """The cache of a layer that shares keys and values: its donor's cache and new rows."""

    cache: KeyValues | Packed
    new: KeyValues


class Attention(nnx.Module):
    def __init__(self, weights: Weights, config: AttentionConfig, hidden: int, eps: float) -> None:
        self.config, self.eps = config, eps
        self.precision = weights.precision
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        parts = {"q_proj": queries * (1 + config.gated)}
        if config.donor is None:
            parts |= {"k_proj": keys} if config.keys_as_values else {"k_proj": keys, "v_proj": keys}
        self.qkv_proj = Linear(weights, parts, hidden, bias=config.bias)
        output_bias = config.bias and config.output_bias
        self.o_proj = Linear(weights, {"o_proj": hidden}, queries, bias=output_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(
                weights.at(f"{part}_norm"), config.head_size, eps, from_one=config.norms_from_one
            )
            if config.head_norms and f"{part}_proj" in parts
            else None
            for part in "qk"
        )

    def init_cache(self, batch: int, capacity: int) -> KeyValues:
        config, rows = self.config, cache_rows(capacity, self.precision.implementation)
        shape = (batch, config.kv_heads, config.cached_rows(rows), config.head_size)
        return KeyValues(*(jnp.zeros(shape, self.precision.dtype) for _ in range(2)))

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm,
        cache: KeyValues | Packed,
        visibility: Visibility,
        rotation: Rotation,
        earlier: KeyValues | None = None,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        """`x + attention(norm(x))`, and the nodes' keys and values for `commit`.

        Given `earlier` rows, the new rows go in front of them and as many drop off the end.
        `visibility` then describes the combined rows, which are also what is returned.
        """
        return self.branch(x, norm, cache, visibility, rotation, earlier, residual=x)

    def branch(
        self,
        x: Float[Array, "batch nodes inputs"],
        norm: Norm | None,
        cache: KeyValues | Packed | Borrowed,
        visibility: Visibility,
        rotation: Rotation,
        earlier: KeyValues | None = None,
        residual: Float[Array, "batch nodes hidden"] | None = None,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        """`residual + attention(norm(x))`, and the nodes' keys and values."""
        queries, new, gates = self._heads(x, norm, visibility.size, rotation)
        if isinstance(cache, Borrowed):
            cache, new = cache
        if earlier is not None:
            rows = earlier.keys.shape[2]
            new = jax.tree.map(lambda *both: jnp.concatenate(both, 2)[:, :, :rows], new, earlier)
        mixed = tree_attention(
            queries,
            new,
            cache,
            visibility,
            scale=self.config.scale or self.config.head_size**-0.5,
            window=self.config.window,
            implementation=self.precision.implementation,
        )
        if gates is not None:
            mixed *= jax.nn.sigmoid(gates)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1), visibility.size, residual=residual), new

    def keys_and_values(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm | None,
        size: Int[Array, " batch"],
        rotation: Rotation,
    ) -> KeyValues:
        """The keys and values of `norm(x)`, for rows that are attended to and never attend."""
        return self._heads(x, norm, size, rotation, queries=False)[1]

    def is_ring(self, cache: KeyValues) -> bool:
        """A cache shorter than the window never wraps, so zeros at its end make it a longer one."""
        return cache.keys.shape[2] == self.config.window

    def commit(
        self, cache: KeyValues, new: KeyValues, length: Int[Array, " batch"], path: Path
    ) -> KeyValues:
        ring, kernels = self.is_ring(cache), self.precision.implementation
        return append_rows(cache, new, length, *path, ring=ring, implementation=kernels)

    def _heads(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm | None,
        size: Int[Array, " batch"],
        rotation: Rotation,
        *,
        queries: bool = True,
    ) -> Heads:
        config, projection = self.config, self.qkv_proj
        kv_heads = config.kv_heads if config.donor is None else 0
        plain = Norm(jnp.ones(config.head_size, jnp.float32), self.eps)
        return project_heads(
            x,
            projection.weight.get_value(),
            size,
            *rotation,
            HeadLayout(
                config.heads * queries,
                kv_heads,
                config.head_size,
                config.gated,
                config.keys_as_values,
            ),
            norm=norm,
            bias=None if projection.bias is None else projection.bias.get_value(),
            head_norms=(
                self.q_norm and self.q_norm.operand,
                self.k_norm and self.k_norm.operand,
                plain if config.value_norm else None,
            ),
        )


def commit_layers(
    attentions: Sequence[Any],
    caches: Sequence[Any],
    pending: Sequence[Any],
    length: Int[Array, " batch"],
    path: Path,
) -> tuple[Any, ...]:
    """Each layer's `commit`. Those of `Attention` are written together, which saves launches."""
    entries, together = list(caches), collections.defaultdict(list)
    for index, (attention, cache) in enumerate(zip(attentions, caches, strict=True)):
        if cache is not None and isinstance(attention, Attention):
            together[attention.is_ring(cache), attention.precision.implementation].append(index)
        elif cache is not None:
            entries[index] = attention.commit(cache, pending[index], length, path)
    for (ring, kernels), indices in together.items():
        old, new = ([each[index] for index in indices] for each in (caches, pending))
        written = append_rows(old, new, length, *path, ring=ring, implementation=kernels)
        for index, entry in zip(indices, written, strict=True):
            entries[index] = entry
    return tuple(entries)
