"""The stack of layers that every family of targets shares."""

import dataclasses
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Norm, Visibility
from specjax.interfaces import Cache, Features
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.block import Block, BlockConfig
from specjax.tree import Path, Tree
from specjax.weights import Weights

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    blocks: tuple[BlockConfig, ...]
    tied_head: bool

    @property
    def hidden_size(self) -> int:
        return self.blocks[0].hidden_size

    @property
    def max_positions(self) -> int:
        return min(block.attention.rope.max_positions for block in self.blocks)


class Decoder(nnx.Module):
    """Implements `Target`. Layers are unrolled: they may differ, and each donates its own cache."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self.config = config
        self.precision = weights.precision
        vocabulary, hidden = config.vocab_size, config.hidden_size
        # The largest tensors load first, while a passing second copy still fits under the total.
        self.embed_tokens = Linear(weights, {EMBEDDING: vocabulary}, hidden)
        self.lm_head = None if config.tied_head else Linear(weights, {HEAD: vocabulary}, hidden)
        self.layers = nnx.List(
            Block(weights.at(f"model.layers.{index}"), block)
            for index, block in enumerate(config.blocks)
        )
        self.norm = RMSNorm(weights.at("model.norm"), hidden, config.blocks[-1].eps)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        entries = tuple(layer.self_attn.init_cache(batch, capacity) for layer in self.layers)
        return Cache(entries, jnp.zeros(batch, jnp.int32))

    def __call__(
        self, tree: Tree, cache: Cache, taps: tuple[int, ...] = ()
    ) -> tuple[Features, tuple[Any, ...]]:
        visibility = Visibility(tree.ancestors(), tree.depths(), tree.size, cache.length)
        rotation = functools.cache(lambda rope: rope(cache.length[:, None] + visibility.depths))
        x = self.embed(tree.tokens)
        streams, pending = [], []
        for index, (layer, entry) in enumerate(zip(self.layers, cache.layers, strict=True)):
            with jax.named_scope(f"layer_{index}"):
                x, new = layer(x, entry, visibility, rotation(layer.self_attn.config.rope))
            streams.append(x)
            pending.append(new)
        tapped = jnp.concatenate([x[..., :0], *(streams[index] for index in taps)], axis=-1)
        return Features(x, tapped), tuple(pending)

    def commit(self, cache: Cache, pending: tuple[Any, ...], path: Path) -> Cache:
        entries = tuple(
            layer.self_attn.commit(entry, new, cache.length, path)
            for layer, entry, new in zip(self.layers, cache.layers, pending, strict=True)
        )
        return Cache(entries, cache.length + path.length)

    def embed(self, tokens: Int[Array, "batch nodes"]) -> Float[Array, "batch nodes hidden"]:
        return self.embed_tokens.rows(tokens)

    def fingerprint(self) -> str:
        """Tells models apart by their final norm, which nearly any training moves."""
        return hashlib.sha256(np.asarray(self.norm.operand.weight, "<f4").tobytes()).hexdigest()

    def head_rows(self, tokens: Int[Array, " draft"]) -> Float[Array, "draft hidden"]:
        return (self.lm_head or self.embed_tokens).rows(tokens)

    def logits(
        self,
        hidden: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"] | None = None,
        norm: Norm | None = None,
    ) -> Float[Array, "batch nodes vocabulary"]:
        with jax.named_scope("head"):
            return (self.lm_head or self.embed_tokens)(hidden, size, norm=norm or self.norm.operand)
