"""DFlash 2: DFlash with short convolutions around each sublayer, and a bigram selector.

As published it drafts one chain, and each step takes the selector's best of a few candidates.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from pallas_kernels import KeyValues, Packed, Visibility
from specjax.checkpoints.weights import Weights
from specjax.drafters.block.config import DFlashConfig, flattened
from specjax.drafters.block.dflash import DFlash
from specjax.drafters.block.paired import Paired
from specjax.drafters.block.selector import MAX_CANDIDATES, Codebook, Selector
from specjax.drafters.head import DraftHead
from specjax.drafters.search import Search
from specjax.layers.basic import Linear
from specjax.layers.layer import Block
from specjax.layers.rope import Rotation
from specjax.settings import Settings
from specjax.targets import DecoderConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlash2Config(DFlashConfig):
    kernel_size: int
    group_size: int
    rank: int
    candidates: int


class Convolutions(nnx.Module):
    """The two causal convolutions of a sublayer, over the slots of one block."""

    def __init__(self, weights: Weights, config: DFlash2Config) -> None:
        size, hidden, self.group_size = config.kernel_size, config.hidden_size, config.group_size
        self.base_kernel = nnx.Param(weights.array("base_kernel", (2, size, hidden)))
        rows = 2 * size * (hidden // self.group_size)
        self.kernel_projection = Linear(weights, {"kernel_projection": rows}, hidden)

    def kernels(
        self, normed: Float[Array, "batch slots hidden"]
    ) -> Float[Array, "2 size batch slots hidden"]:
        """The kernels for the sublayer's input and output, which each slot adjusts by group."""
        base = self.base_kernel.get_value()
        delta = self.kernel_projection(normed).reshape(*normed.shape[:2], *base.shape[:2], -1)
        return (base + jnp.repeat(delta, self.group_size, axis=-1)).transpose(2, 3, 0, 1, 4)


class DFlash2(Paired):
    kind, title, config_type = "dflash2", "DFlash 2", DFlash2Config
    architectures = ("DFlash2DraftModel", *DFlash.architectures)
    draft_keys = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        is_named = cls.architectures[0] in config.sequence("architectures", str)
        return is_named or "conv_kernel_size" in config.section("dflash_config")

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        fields, config = super().read_fields(config, target), flattened(config)
        size, group = config.integer("conv_kernel_size"), config.integer("conv_group_size")
        if size > fields["block_size"]:
            raise config.error(f"conv_kernel_size is {size}; the limit is the block's size.")
        if target.hidden_size % group:
            raise config.error(
                f"conv_group_size {group} must divide {target.hidden_size} channels."
            )
        return fields | {
            "kernel_size": size,
            "group_size": group,
            "rank": config.integer("selector_rank"),
            "candidates": config.integer("selector_top_k", limit=MAX_CANDIDATES),
            "width": 1,
        }

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.count = config.candidates
        layers = range(len(config.layers))
        self.attention_conv, self.mlp_conv = (
            nnx.List(Convolutions(weights.at(f"layers.{i}.{name}"), config) for i in layers)
            for name in ("attention_conv", "mlp_conv")
        )
        own = weights.at("candidate_selector")
        phi, psi = (
            Codebook(own, f"{side}_codebook", config.vocab_size, config.rank)
            for side in ("predecessor", "successor")
        )
        projection = Linear(own, {"hidden_projection": config.rank}, config.hidden_size)
        self.selector = Selector(projection, phi, psi)

    def _layer(
        self,
        index: int,
        x: Float[Array, "batch nodes hidden"],
        context: KeyValues | Packed,
        visibility: Visibility,
        rotation: Rotation,
    ) -> Float[Array, "batch nodes hidden"]:
        parts = self.layers[index], self.attention_conv[index], self.mlp_conv[index]
        return _run_layer(*parts, x, context, visibility, rotation)


@jax.jit  # Equal layers are then traced once.
def _run_layer(
    layer: Block,
    attention_conv: Convolutions,
    mlp_conv: Convolutions,
    x: Float[Array, "batch slots hidden"],
    context: KeyValues | Packed,
    visibility: Visibility,
    rotation: Rotation,
) -> Float[Array, "batch slots hidden"]:
    with jax.named_scope("attention"):
        normed = layer.input_layernorm(x)
        before, after = attention_conv.kernels(normed)
        mixed, _ = layer.self_attn.branch(
            _convolve(normed, before), None, context, visibility, rotation
        )
        x += _convolve(mixed, after)
    with jax.named_scope("mlp"):
        normed = layer.post_attention_layernorm(x)
        before, after = mlp_conv.kernels(normed)
        branch = layer.mlp.branch(_convolve(normed, before), None, visibility.size)
        return x + _convolve(branch, after)


def _convolve(
    x: Float[Array, "batch slots hidden"], kernel: Float[Array, "size batch slots hidden"]
) -> Float[Array, "batch slots hidden"]:
    """Entry `t` of the kernel weighs the slot `t` places back. The block is padded with zeros."""
    slots, backs = x.shape[1], range(len(kernel))
    earlier = jnp.stack([jnp.pad(x, ((0, 0), (back, 0), (0, 0)))[:, :slots] for back in backs])
    return jnp.sum(kernel * earlier, axis=0)
