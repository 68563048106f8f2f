"""The pre-norm residual layer of targets and drafters."""

from typing import Any, Generic, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, Float

from pallas_kernels import KeyValues, Visibility
from specjax.checkpoints.weights import Weights
from specjax.layers.attention import Attention, AttentionConfig
from specjax.layers.basic import MLP, MLPConfig, RMSNorm
from specjax.layers.block import LayerConfig
from specjax.layers.delta import DeltaAttention, DeltaConfig
from specjax.layers.experts import Experts, ExpertsConfig
from specjax.layers.latent import LatentAttention, LatentConfig
from specjax.layers.rope import Rotation
from specjax.layers.spread import spread

_MODULES: dict[type, Any] = {
    AttentionConfig: Attention,
    LatentConfig: LatentAttention,
    DeltaConfig: DeltaAttention,
    MLPConfig: MLP,
    ExpertsConfig: Experts,
}

_Attention = TypeVar("_Attention", covariant=True)
_MLP = TypeVar("_MLP", covariant=True)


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
        """The layer's output, and what its attention needs in order to commit a path.

        Only `Attention` takes `earlier`.
        """
        return _run_layer(self, x, cache, visibility, rotation, earlier)


class Block(Layer[Attention, MLP]):
    """A layer of ordinary attention and a dense MLP, as in block drafters."""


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
