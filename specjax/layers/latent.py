"""Latent attention with a gate on each head, as in Ling-3.0.

Every head's keys and values are linear in one latent vector per token. So queries are mapped into
the latent space, all heads attend to one cached head, and the results are mapped back out.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Norm, Visibility, append_rows, cache_rows, tree_attention
from specjax.checkpoints.weights import Weights
from specjax.core.tree import Path
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.rope import Rope, Rotation

_LATENT_EPS = 1e-6  # of the two inner norms, whatever `rms_norm_eps` says


@dataclasses.dataclass(frozen=True)
class LatentConfig:
    """A head's key is `plain_size` channels from the latent, and rotary ones that all heads share.

    With a `query_rank`, queries pass through a latent of their own.
    """

    heads: int
    rank: int
    query_rank: int | None
    plain_size: int
    value_size: int
    rope: Rope

    @property
    def turned_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def cached_channels(self) -> int:
        """The values cached for each token. Its one row is both a key and a value."""
        return self.rank + self.turned_size


class LatentAttention(nnx.Module):
    def __init__(self, weights: Weights, config: LatentConfig, hidden: int, eps: float) -> None:
        self.config = config
        self.precision = weights.precision
        heads, rank, query_rank = config.heads, config.rank, config.query_rank
        queries = heads * (config.plain_size + config.turned_size)
        first = {"q_a_proj": query_rank} if query_rank else {"q_proj": queries}
        parts = {**first, "kv_a_proj_with_mqa": rank + config.turned_size, "g_proj": heads}
        self.in_proj = Linear(weights, parts, hidden)
        self.q_a_layernorm = (
            RMSNorm(weights.at("q_a_layernorm"), query_rank, _LATENT_EPS) if query_rank else None
        )
        self.q_b_proj = Linear(weights, {"q_b_proj": queries}, query_rank) if query_rank else None
        self.kv_a_layernorm = RMSNorm(weights.at("kv_a_layernorm"), rank, _LATENT_EPS)
        shape = (heads * (config.plain_size + config.value_size), rank)
        both = weights.tensor("kv_b_proj.weight", shape).astype("float32")
        both = both.reshape(heads, len(both) // heads, both.shape[1])
        self.to_keys = nnx.Param(jax.device_put(both[:, : config.plain_size]))
        self.to_values = nnx.Param(jax.device_put(both[:, config.plain_size :]))
        self.dense = Linear(weights, {"dense": hidden}, heads * config.value_size)

    def init_cache(self, batch: int, capacity: int) -> KeyValues:
        shape = (batch, 1, cache_rows(capacity, self.precision.implementation))
        rows = jnp.zeros((*shape, self.config.cached_channels), self.precision.dtype)
        return KeyValues(rows, rows[..., :0])

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        norm: Norm,
        cache: KeyValues,
        visibility: Visibility,
        rotation: Rotation,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        """`x + attention(norm(x))`, and the nodes' rows for `commit`."""
        config, size, dtype = self.config, visibility.size, self.precision.dtype
        projected = self.in_proj(x, size, norm=norm)
        gates_at = projected.shape[-1] - config.heads
        key_at = gates_at - config.turned_size
        queries, latent, key, gates = jnp.split(
            projected, [key_at - config.rank, key_at, gates_at], axis=-1
        )
        if self.q_b_proj and self.q_a_layernorm:
            queries = self.q_b_proj(queries, size, norm=self.q_a_layernorm.operand)
        plain, turned = jnp.split(
            queries.reshape(*x.shape[:2], config.heads, -1), [config.plain_size], axis=-1
        )
        plain = _by_head("bnhp,hpr->bnhr", plain, self.to_keys.get_value())
        queries = jnp.concatenate([plain, _turn(turned, rotation)], axis=-1).astype(dtype)
        key = _turn(key[:, :, None], rotation)[:, :, 0]
        rows = jnp.concatenate([self.kv_a_layernorm(latent), key], axis=-1).astype(dtype)[:, None]
        new = KeyValues(rows, rows[..., :0])
        mixed = tree_attention(
            queries,
            new,
            cache,
            visibility,
            scale=config.rope.score_gain * (config.plain_size + config.turned_size) ** -0.5,
            implementation=self.precision.implementation,
        )
        values = _by_head("bnhr,hvr->bnhv", mixed[..., : config.rank], self.to_values.get_value())
        values *= jax.nn.sigmoid(gates)[..., None]
        return self.dense(values.reshape(*x.shape[:2], -1), size, residual=x), new

    def commit(
        self, cache: KeyValues, new: KeyValues, length: Int[Array, " batch"], path: Path
    ) -> KeyValues:
        return append_rows(cache, new, length, *path, implementation=self.precision.implementation)


def _turn(
    x: Float[Array, "batch nodes heads turned"], rotation: Rotation
) -> Float[Array, "batch nodes heads turned"]:
    """Interleaved RoPE. It reorders the channels, in the same way for queries and keys."""
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    cos, sin = rotation.cos[:, :, None], rotation.sin[:, :, None]
    return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], axis=-1)


def _by_head(equation: str, x: Array, matrices: Array) -> Array:
    return jnp.einsum(equation, x, matrices, precision=lax.Precision.HIGHEST)
