"""The pre-norm residual block of targets and drafters, and how a configuration describes it."""

import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx
from jaxtyping import Array, Float

from pallas_kernels import KeyValues, Visibility
from specjax.layers.attention import Attention, AttentionConfig
from specjax.layers.basic import MLP, RMSNorm
from specjax.layers.rope import Rotation, read_rope
from specjax.settings import Settings
from specjax.weights import Weights

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_LAYERS = 1024


@dataclasses.dataclass(frozen=True)
class BlockConfig:
    hidden_size: int
    attention: AttentionConfig
    mlp_width: int
    mlp_bias: bool
    eps: float


class Block(nnx.Module):
    def __init__(self, weights: Weights, config: BlockConfig) -> None:
        hidden, eps = config.hidden_size, config.eps
        self.input_layernorm = RMSNorm(weights.at("input_layernorm"), hidden, eps)
        self.self_attn = Attention(weights.at("self_attn"), config.attention, hidden, eps)
        self.post_attention_layernorm = RMSNorm(weights.at("post_attention_layernorm"), hidden, eps)
        self.mlp = MLP(weights.at("mlp"), hidden, config.mlp_width, bias=config.mlp_bias)

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        cache: KeyValues,
        visibility: Visibility,
        rotation: Rotation,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        return _run_block(self, x, cache, visibility, rotation)


@jax.jit  # Equal layers are then traced once.
def _run_block(
    block: Block,
    x: Float[Array, "batch nodes hidden"],
    cache: KeyValues,
    visibility: Visibility,
    rotation: Rotation,
) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
    with jax.named_scope("attention"):
        x, pending = block.self_attn(x, block.input_layernorm.operand, cache, visibility, rotation)
    with jax.named_scope("mlp"):
        return block.mlp(x, block.post_attention_layernorm.operand, visibility.size), pending


def read_layer_types(config: Settings, first_sliding: int | None = None) -> tuple[str, ...]:
    """`layer_types`; without it, full attention below layer `first_sliding` or throughout."""
    count = config.integer("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise config.error(f"num_hidden_layers is {count}; the limit is {_MAX_LAYERS}.")
    full = count if first_sliding is None else min(first_sliding, count)
    types = config.sequence("layer_types", str) or (FULL,) * full + (SLIDING,) * (count - full)
    if len(types) != count:
        raise config.error(f"layer_types has {len(types)} entries for {count} layers.")
    if unknown := set(types) - {FULL, SLIDING}:
        raise config.error(f"layer type {min(unknown)!r} is not supported, only {FULL}, {SLIDING}.")
    return types


def read_blocks(
    config: Settings,
    layer_types: Sequence[str],
    *,
    head_size: int,
    max_positions: int,
    head_norms: bool,
) -> tuple[BlockConfig, ...]:
    """A block for each layer. `head_size` and `max_positions` are the family's defaults."""
    config.require("hidden_act", "silu", "swish")
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", head_size)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} key-value heads.")
    if head_size % 2 or not 2 <= head_size <= 1024:
        raise config.error(f"head_dim must be even and at most 1024, not {head_size}.")
    max_positions = config.integer("max_position_embeddings", max_positions)

    def block(layer_type: str) -> BlockConfig:
        attention = AttentionConfig(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=read_rope(config, layer_type, head_size, max_positions),
            window=config.integer("sliding_window") if layer_type == SLIDING else None,
            head_norms=head_norms,
            bias=config.flag("attention_bias", False),
        )
        return BlockConfig(
            hidden_size=config.integer("hidden_size"),
            attention=attention,
            mlp_width=config.integer("intermediate_size"),
            mlp_bias=config.flag("mlp_bias", False),
            eps=config.number("rms_norm_eps", 1e-6),
        )

    blocks = {layer_type: block(layer_type) for layer_type in set(layer_types)}
    return tuple(blocks[layer_type] for layer_type in layer_types)
