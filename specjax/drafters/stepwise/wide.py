"""EAGLE-3's attention, which reads a token's embedding and a hidden state side by side."""

from specjax.checkpoints.weights import Weights
from specjax.layers.attention import Attention, AttentionConfig
from specjax.layers.basic import Linear, RMSNorm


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
