"""Gemma 4's layer, which norms each branch on its way in and again on its way out."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Mixture, Packed, Visibility, mix_experts
from specjax.checkpoints.weights import Weights
from specjax.layers.attention import AttentionConfig, Borrowed
from specjax.layers.basic import Linear, MLPConfig, RMSNorm
from specjax.layers.block import LayerConfig
from specjax.layers.experts import ExpertsConfig, read_routed
from specjax.layers.layer import build_attention, build_mlp
from specjax.layers.rope import Rotation
from specjax.layers.spread import spread, table


@dataclasses.dataclass(frozen=True)
class SandwichConfig(LayerConfig[AttentionConfig, MLPConfig]):
    """`experts` run beside the MLP. With an `input_size`, the layer has a token embedding too."""

    experts: ExpertsConfig | None = None
    input_size: int = 0


class SandwichLayer(nnx.Module):
    def __init__(self, weights: Weights, config: SandwichConfig) -> None:
        hidden, eps = config.hidden_size, config.eps

        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights.at(f"{name}_layernorm"), hidden, eps)

        self.input_layernorm = norm("input")
        self.self_attn = build_attention(weights.at("self_attn"), config.attention, hidden, eps)
        self.post_attention_layernorm = norm("post_attention")
        self.pre_feedforward_layernorm = norm("pre_feedforward")
        self.mlp = build_mlp(weights.at("mlp"), hidden, config.mlp)
        side = functools.partial(_SideExperts, hidden=hidden, eps=eps)
        self.experts = config.experts and spread(side, weights, config.experts)
        self.post_feedforward_layernorm = norm("post_feedforward")
        self.input_gate = _InputGate(weights, config) if config.input_size else None
        self.layer_scalar = nnx.Param(weights.vector("layer_scalar", 1))

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        cache: KeyValues | Packed | Borrowed,
        visibility: Visibility,
        rotation: Rotation,
        own_input: Float[Array, "batch nodes input"] | None = None,
    ) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
        """The layer's output, and the nodes' keys and values."""
        return _run_layer(self, x, cache, visibility, rotation, own_input)


@jax.jit  # Equal layers are then traced once.
def _run_layer(
    layer: SandwichLayer,
    x: Float[Array, "batch nodes hidden"],
    cache: KeyValues | Packed | Borrowed,
    visibility: Visibility,
    rotation: Rotation,
    own_input: Float[Array, "batch nodes input"] | None,
) -> tuple[Float[Array, "batch nodes hidden"], KeyValues]:
    size, attention, mlp = visibility.size, layer.self_attn, layer.mlp
    with jax.named_scope("attention"):
        mixed, new = attention.branch(x, layer.input_layernorm.operand, cache, visibility, rotation)
        x += layer.post_attention_layernorm(mixed)
    with jax.named_scope("mlp"):
        branch = mlp.branch(x, layer.pre_feedforward_layernorm.operand, size)
        if layer.experts:
            branch = layer.experts(x, branch, size)
        x += layer.post_feedforward_layernorm(branch)
    if layer.input_gate and own_input is not None:
        x += layer.input_gate(x, own_input, size)
    return x * layer.layer_scalar.get_value(), new


class _SideExperts(nnx.Module):
    def __init__(self, weights: Weights, config: ExpertsConfig, hidden: int, eps: float) -> None:
        self.before, self.after_mlp, self.after = (
            RMSNorm(weights.at(name), hidden, eps)
            for name in (
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            )
        )
        gate_up, down = read_routed(weights.at("experts"), hidden, config)
        router_norm = weights.tensor("router.scale", (hidden,)).astype(np.float32) * hidden**-0.5
        mixture = Mixture(
            router=weights.matrix(
                {"router.proj.weight": config.count}, hidden, weights.precision.dtype
            ),
            bias=None,
            gate_up=weights.stack(gate_up, (config.width, config.width)),
            down=weights.stack(down, (hidden,)),
            routing=config.routing,
            scales=weights.vector("router.per_expert_scale", config.count),
            router_norm=jax.device_put(router_norm),
            gelu=True,
            adds_input=False,
        )
        self.mixture = nnx.Param(mixture)

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        from_mlp: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"],
    ) -> Float[Array, "batch nodes hidden"]:
        """The sum of the MLP's output and the experts', each after its norm."""
        mixed = mix_experts(x, self.mixture.get_value(), size, norm=self.before.operand)
        return self.after_mlp(from_mlp) + self.after(mixed)


class _InputGate(nnx.Module):
    """Gates the layer's own embedding of the token into the residual stream."""

    def __init__(self, weights: Weights, config: SandwichConfig) -> None:
        hidden, width = config.hidden_size, config.input_size
        self.gate = Linear(weights, {"per_layer_input_gate": width}, hidden)
        self.projection = Linear(weights, {"per_layer_projection": hidden}, width)
        self.norm = RMSNorm(weights.at("post_per_layer_input_norm"), hidden, config.eps)

    def __call__(
        self,
        x: Float[Array, "batch nodes hidden"],
        own_input: Float[Array, "batch nodes input"],
        size: Int[Array, " batch"],
    ) -> Float[Array, "batch nodes hidden"]:
        gated = jax.nn.gelu(self.gate(x, size), approximate=True) * own_input
        return self.norm(self.projection(gated, size))


class LayerInputs(nnx.Module):
    """Each layer's own embedding of a token: a row of a table, and a part of the main embedding."""

    def __init__(self, weights: Weights, config: SandwichConfig, layers: int, vocab: int) -> None:
        self.layers, size = layers, config.input_size
        self.table_scale = rounded(size**0.5, weights.precision.dtype)
        self.table = table(weights, "embed_tokens_per_layer", vocab, layers * size)
        parts = {"per_layer_model_projection": layers * size}
        self.projection = Linear(weights, parts, config.hidden_size)
        self.norm = RMSNorm(weights.at("per_layer_projection_norm"), size, config.eps)

    def __call__(
        self,
        tokens: Int[Array, "batch nodes"],
        embedded: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"],
    ) -> Float[Array, "batch nodes layers input"]:
        shape = (*tokens.shape, self.layers, -1)
        projected = self.projection(embedded, size) * embedded.shape[-1] ** -0.5
        looked_up = self.table.rows(tokens) * self.table_scale
        return (self.norm(projected.reshape(shape)) + looked_up.reshape(shape)) * 0.5**0.5


def rounded(scale: float, dtype: str) -> float:
    """Round an embedding scale to the weights' dtype, as Gemma's training did."""
    return float(jnp.dtype(dtype).type(scale))
