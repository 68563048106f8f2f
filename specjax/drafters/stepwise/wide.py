"""EAGLE-3's attention, which reads a token's embedding and a hidden state side by side."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Visibility, tree_attention
from specjax.checkpoints.weights import Weights
from specjax.layers.attention import Attention, AttentionConfig
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.rope import Rotation


class WideAttention(Attention):
    """Its input is twice as wide as its output, and comes normed, each half by itself."""

    def __init__(self, weights: Weights, config: AttentionConfig, hidden: int, eps: float) -> None:
        self.config, self.eps, self.precision = config, eps, weights.precision
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv_proj = Linear(weights, parts, 2 * hidden, bias=config.bias)
        self.o_proj = Linear(weights, {"o_proj": hidden}, queries, bias=config.bias)
        self.q_norm, self.k_norm = (
            RMSNorm(weights.at(name), config.head_size, eps) if config.head_norms else None
            for name in ("q_norm", "k_norm")
        )

    def attend(
        self,
        x: Float[Array, "batch nodes joined"],
        residual: Float[Array, "batch nodes hidden"],
        cache: KeyValues,
        visibility: Visibility,
        rotation: Rotation,
        earlier: KeyValues,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        """`residual + attention(x)`, and the new rows in front of the `earlier` ones.

        As many rows drop off the end, and `visibility` describes those that remain.
        """
        queries, new, _ = self._heads(x, None, visibility.size, rotation)
        count = earlier.keys.shape[2]
        rows = jax.tree.map(lambda *both: jnp.concatenate(both, 2)[:, :, :count], new, earlier)
        mixed = tree_attention(
            queries,
            rows,
            cache,
            visibility,
            scale=self.config.head_size**-0.5,
            window=self.config.window,
            implementation=self.precision.implementation,
        )
        flat = mixed.reshape(*x.shape[:2], -1)
        return self.o_proj(flat, visibility.size, residual=residual), rows

    def cache_rows(
        self, x: Float[Array, "batch nodes joined"], size: Int[Array, " batch"], rotation: Rotation
    ) -> KeyValues:
        """The keys and values of committed tokens, which are attended to and never attend."""
        return self._heads(x, None, size, rotation, queries=False)[1]
