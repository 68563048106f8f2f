"""The pre-norm residual layer of targets and drafters, and how a configuration describes it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Generic, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Float

from pallas_kernels import KeyValues, Visibility
from specjax.layers.attention import Attention, AttentionConfig
from specjax.layers.basic import MLP, MLPConfig, RMSNorm
from specjax.layers.delta import DeltaAttention, DeltaConfig
from specjax.layers.experts import Experts, ExpertsConfig
from specjax.layers.latent import LatentAttention, LatentConfig
from specjax.layers.rope import Rotation, read_rope, read_rotated_share
from specjax.layers.spread import spread
from specjax.settings import Settings
from specjax.weights import Weights

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MAX_LAYERS = 1024
_MODULES: dict[type, Any] = {
    AttentionConfig: Attention,
    LatentConfig: LatentAttention,
    DeltaConfig: DeltaAttention,
    MLPConfig: MLP,
    ExpertsConfig: Experts,
}

_Attention = TypeVar("_Attention", covariant=True)
_MLP = TypeVar("_MLP", covariant=True)


@dataclasses.dataclass(frozen=True)
class LayerConfig(Generic[_Attention, _MLP]):
    """The attention's tensors are stored under `attention_name`."""

    hidden_size: int
    attention: _Attention
    mlp: _MLP
    eps: float
    attention_name: str = "self_attn"
    norms_from_one: bool = False


class Layer(nnx.Module, Generic[_Attention, _MLP]):
    """Attention of any kind, which owns the layer's cache, and then an MLP or experts."""

    def __init__(self, weights: Weights, config: LayerConfig) -> None:
        hidden, eps, attention = config.hidden_size, config.eps, config.attention
        self.input_layernorm, self.post_attention_layernorm = (
            RMSNorm(weights.at(name), hidden, eps, from_one=config.norms_from_one)
            for name in ("input_layernorm", "post_attention_layernorm")
        )
        own = weights.at(config.attention_name)
        self.self_attn: _Attention = build_attention(own, attention, hidden, eps)
        self.mlp: _MLP = build_mlp(weights.at("mlp"), hidden, config.mlp)

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        cache: Any,
        visibility: Visibility,
        rotation: Rotation | None,
        earlier: KeyValues | None = None,
    ) -> tuple[Float[Array, "batch nodes hidden"], Any]:
        """The stream after the layer, and what its attention needs in order to commit a path.

        Only `Attention` takes `earlier`.
        """
        return _run_layer(self, x, cache, visibility, rotation, earlier)


AnyLayerConfig = LayerConfig[
    AttentionConfig | LatentConfig | DeltaConfig, MLPConfig | ExpertsConfig
]
BlockConfig = LayerConfig[AttentionConfig, MLPConfig]


class Block(Layer[Attention, MLP]):
    """The classic layer, of which drafters consist."""


def build_attention(weights: Weights, config: Any, hidden: int, eps: float) -> Any:
    return spread(lambda own, part: _MODULES[type(part)](own, part, hidden, eps), weights, config)


def build_mlp(weights: Weights, hidden: int, config: Any) -> Any:
    return spread(lambda own, part: _MODULES[type(part)](own, hidden, part), weights, config)


@jax.jit  # Equal layers are then traced once.
def _run_layer(
    layer: Layer,
    x: Float[Array, "batch nodes hidden"],
    cache: Any,
    visibility: Visibility,
    rotation: Rotation | None,
    earlier: KeyValues | None,
) -> tuple[Float[Array, "batch nodes hidden"], Any]:
    norm, rest = layer.input_layernorm.operand, () if earlier is None else (earlier,)
    with jax.named_scope("attention"):
        x, pending = layer.self_attn(x, norm, cache, visibility, rotation, *rest)
    with jax.named_scope("mlp"):
        return layer.mlp(x, layer.post_attention_layernorm.operand, visibility.size), pending


def read_layer_count(config: Settings) -> int:
    count = config.integer("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise config.error(f"num_hidden_layers is {count}; the limit is {_MAX_LAYERS}.")
    return count


def read_kinds(
    config: Settings, key: str, default: Sequence[str], supported: Collection[str]
) -> tuple[str, ...]:
    """A list that names a kind for each layer."""
    kinds, count = config.sequence(key, str) or tuple(default), len(default)
    if len(kinds) != count:
        raise config.error(f"{key} has {len(kinds)} entries for {count} layers.")
    if unknown := set(kinds) - set(supported):
        choices = ", ".join(supported)
        raise config.error(f"layer type {min(unknown)!r} is not supported, only {choices}.")
    return kinds


def read_layer_types(config: Settings, first_sliding: int | None = None) -> tuple[str, ...]:
    """`layer_types`; without it, full attention below layer `first_sliding` or throughout."""
    count = read_layer_count(config)
    full = count if first_sliding is None else min(first_sliding, count)
    default = (FULL,) * full + (SLIDING,) * (count - full)
    return read_kinds(config, "layer_types", default, (FULL, SLIDING))


def read_hybrid_types(config: Settings, period: int) -> tuple[str, ...]:
    """`layer_types`; without it, linear attention but for the last layer of every `period`."""
    default = [LINEAR if (i + 1) % period else FULL for i in range(read_layer_count(config))]
    types = read_kinds(config, "layer_types", default, (FULL, LINEAR))
    if FULL not in types:
        raise config.error(f"a model without any {FULL} layer is not supported.")
    return types


def read_attention(
    config: Settings,
    layer_type: str,
    *,
    head_size: int,
    max_positions: int,
    head_norms: bool,
    rotated_share: float | None = None,
) -> AttentionConfig:
    """The numbers are the family's defaults. Without a `rotated_share`, whole heads must turn."""
    heads = config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head_size = config.integer("head_dim", head_size)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} key-value heads.")
    if head_size % 2 or not 2 <= head_size <= 1024:
        raise config.error(f"head_dim must be even and at most 1024, not {head_size}.")
    share = read_rotated_share(config, layer_type, rotated_share) if rotated_share else 1
    turned = int(min(share, 2) * head_size)
    if turned % 2 or not 2 <= turned <= head_size:
        raise config.error(
            f"partial_rotary_factor = {share} must leave an even part of {head_size} channels."
        )
    max_positions = config.integer("max_position_embeddings", max_positions)
    return AttentionConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rope=read_rope(config, layer_type, turned, max_positions, share=share),
        window=config.integer("sliding_window") if layer_type == SLIDING else None,
        head_norms=head_norms,
        bias=config.flag("attention_bias", False),
    )


def read_mlp(config: Settings) -> MLPConfig:
    return MLPConfig(config.integer("intermediate_size"), config.flag("mlp_bias", False))


def read_layer(
    config: Settings, attention: _Attention, mlp: _MLP, **particulars: Any
) -> LayerConfig[_Attention, _MLP]:
    config.require("hidden_act", "silu", "swish")
    hidden, eps = config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6)
    return LayerConfig(hidden, attention, mlp, eps, **particulars)


def read_blocks(
    config: Settings,
    layer_types: Sequence[str],
    *,
    head_size: int,
    max_positions: int,
    head_norms: bool,
) -> tuple[BlockConfig, ...]:
    """A block for each layer. `head_size` and `max_positions` are the family's defaults."""

    def block(kind: str) -> BlockConfig:
        attention = read_attention(
            config, kind, head_size=head_size, max_positions=max_positions, head_norms=head_norms
        )
        return read_layer(config, attention, read_mlp(config))

    blocks = {layer_type: block(layer_type) for layer_type in set(layer_types)}
    return tuple(blocks[layer_type] for layer_type in layer_types)
