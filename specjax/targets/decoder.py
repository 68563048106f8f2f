"""The stack of layers that every family of targets shares."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import Norm, Visibility, is_shape_invariant
from specjax.checkpoints.weights import Inventory, Weights
from specjax.core.interfaces import Cache, Features
from specjax.core.tree import Path, Tree
from specjax.layers.attention import AttentionConfig, Borrowed, commit_layers
from specjax.layers.basic import MLPConfig, RMSNorm, soft_cap
from specjax.layers.block import AnyLayerConfig
from specjax.layers.delta import DeltaConfig
from specjax.layers.experts import ExpertsConfig
from specjax.layers.latent import LatentConfig
from specjax.layers.layer import Layer
from specjax.layers.sandwich import LayerInputs, SandwichConfig, SandwichLayer, rounded
from specjax.layers.spread import table

ROOT, HEAD = "model", "lm_head"


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """All tensors but the head are stored under `ROOT`.

    Those whose names start with one of `skipped` belong to parts that decoding does not use.
    """

    vocab_size: int
    layers: tuple[AnyLayerConfig, ...]
    tied_head: bool
    embedding_name: str = "embed_tokens"
    skipped: tuple[str, ...] = ()
    names_end_of_turn: bool = True  # whether `config.json` lists the end-of-turn token
    tokenizer_class: str | None = None  # where the releases declare a wrong one
    logit_cap: float | None = None
    embedding_scale: float = 1.0

    @property
    def embedding(self) -> str:
        return f"{ROOT}.{self.embedding_name}"

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def max_positions(self) -> int:
        ropes = (block.attention.rope for block in self.layers)
        return min(rope.max_positions for rope in ropes if rope)

    @property
    def layer_input_size(self) -> int:
        """The width of the per-layer token embeddings; 0 if there are none."""
        return self.layers[0].input_size if isinstance(self.layers[0], SandwichConfig) else 0

    @property
    def mixtures(self) -> list[ExpertsConfig]:
        """The experts of each layer that has them, in place of an MLP or beside one."""
        found = (b.experts if isinstance(b, SandwichConfig) else b.mlp for b in self.layers)
        return [mixture for mixture in found if isinstance(mixture, ExpertsConfig)]

    def rewinding_layers(self, tokens: int) -> list[bool]:
        """Whether each layer's cache of so many tokens also serves for any prefix of them."""
        return [
            isinstance(own, LatentConfig)
            or (isinstance(own, AttentionConfig) and own.cached_rows(tokens) == tokens)
            for own in (layer.attention for layer in self.layers)
        ]

    def parameter_count(self) -> int:
        return _parameter_count(self)

    def active_parameter_count(self) -> int:
        """The parameters without unpicked experts and without the per-layer embedding tables."""
        idle = sum(mixture.idle_parameter_count(self.hidden_size) for mixture in self.mixtures)
        tables = self.vocab_size * len(self.layers) * self.layer_input_size
        return self.parameter_count() - idle - tables

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        """The size of one request's cache. Sliding windows and recurrent states are bounded."""

        def size(attention: AttentionConfig | LatentConfig | DeltaConfig) -> int:
            if isinstance(attention, DeltaConfig):
                return attention.state_bytes
            rows = (
                attention.cached_rows(tokens) if isinstance(attention, AttentionConfig) else tokens
            )
            return rows * attention.cached_channels * jnp.dtype(dtype).itemsize

        return sum(size(block.attention) for block in self.layers)


class Decoder(nnx.Module):
    """Implements `Target`. Layers are unrolled: they may differ, and each donates its own cache.

    A layer that shares another's keys and values has None as its entry in the cache.
    """

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self.config = config
        self.precision = weights.precision
        vocabulary, hidden = config.vocab_size, config.hidden_size
        # The largest tensors load first, while there is still room for a temporary copy.
        last, root = config.layers[-1], weights.at(ROOT)
        self.layer_inputs = (
            LayerInputs(root, last, len(config.layers), vocabulary)
            if isinstance(last, SandwichConfig) and last.input_size
            else None
        )
        self.embed_tokens = table(weights, config.embedding, vocabulary, hidden)
        self.lm_head = None if config.tied_head else table(weights, HEAD, vocabulary, hidden)
        self.layers = nnx.List(
            _build_layer(root.at(f"layers.{index}"), block)
            for index, block in enumerate(config.layers)
        )
        self.norm = RMSNorm(root.at("norm"), hidden, last.eps, from_one=last.norms_from_one)

    @property
    def is_shape_invariant(self) -> bool:
        """Whether a token's results are the same to the bit in passes of any shape.

        That is guaranteed only for layers of ordinary attention and a dense MLP.
        """
        head_sizes = [
            block.attention.head_size
            for block in self.config.layers
            if isinstance(block.attention, AttentionConfig)
            and not isinstance(block, SandwichConfig)
            and not block.attention.gated
            and isinstance(block.mlp, MLPConfig)
        ]
        is_classic = len(head_sizes) == len(self.layers)
        return is_classic and is_shape_invariant(self.precision.implementation, head_sizes)

    @property
    def bytes_per_weight(self) -> float:
        """On average, as they are held."""
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))
        return size / self.config.parameter_count()

    @property
    def is_narrow(self) -> bool:
        return self.bytes_per_weight < 1.75

    def init_cache(self, batch: int, capacity: int) -> Cache:
        entries = tuple(
            layer.self_attn.init_cache(batch, capacity) if _donor(block) is None else None
            for layer, block in zip(self.layers, self.config.layers, strict=True)
        )
        return Cache(entries, jnp.zeros(batch, jnp.int32))

    def __call__(
        self, tree: Tree, cache: Cache, taps: tuple[int, ...] = ()
    ) -> tuple[Features, tuple[Any, ...]]:
        visibility = Visibility(tree.ancestors(), tree.depths(), tree.size, cache.length)
        positions = cache.length[:, None] + visibility.depths
        rotation = functools.cache(lambda rope: rope and rope(positions))
        x = self.embed(tree.tokens)
        inputs = self.layer_inputs and self.layer_inputs(tree.tokens, x, tree.size)
        streams, pending = [], []
        for index, (layer, entry) in enumerate(zip(self.layers, cache.layers, strict=True)):
            donor, turn = _donor(self.config.layers[index]), rotation(layer.self_attn.config.rope)
            seen = entry if donor is None else Borrowed(cache.layers[donor], pending[donor])
            own = () if inputs is None else (inputs[:, :, index],)
            with jax.named_scope(f"layer_{index}"):
                x, new = layer(x, seen, visibility, turn, *own)
            streams.append(x)
            pending.append(new if donor is None else None)
        tapped = jnp.concatenate([x[..., :0], *(streams[index] for index in taps)], axis=-1)
        return Features(x, tapped), tuple(pending)

    def commit(self, cache: Cache, pending: tuple[Any, ...], path: Path) -> Cache:
        attentions = [layer.self_attn for layer in self.layers]
        entries = commit_layers(attentions, cache.layers, pending, cache.length, path)
        return Cache(entries, cache.length + path.length)

    def embed(
        self, tokens: Int[Array, "batch nodes"], *, scaled: bool = True
    ) -> Float[Array, "batch nodes hidden"]:
        rows, scale = self.embed_tokens.rows(tokens), self.config.embedding_scale
        return rows if scale == 1 or not scaled else rows * rounded(scale, self.precision.dtype)

    def fingerprint(self) -> str:
        """A hash of the final norm. Adapters leave it unchanged, and can share a drafter."""
        return norm_fingerprint(self.norm)

    def head_rows(self, tokens: Int[Array, " draft"]) -> Float[Array, "draft hidden"]:
        return (self.lm_head or self.embed_tokens).rows(tokens)

    def logits(
        self,
        hidden: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"] | None = None,
        norm: Norm | None = None,
        *,
        capped: bool = True,
    ) -> Float[Array, "batch nodes vocabulary"]:
        with jax.named_scope("head"):
            head = self.lm_head or self.embed_tokens
            logits = head(hidden, size, norm=norm or self.norm.operand)
            return soft_cap(logits, self.config.logit_cap if capped else None)


def norm_fingerprint(norm: RMSNorm) -> str:
    return hashlib.sha256(np.asarray(norm.operand.weight, "<f4").tobytes()).hexdigest()


def _build_layer(weights: Weights, config: AnyLayerConfig) -> Any:
    if isinstance(config, SandwichConfig):
        return SandwichLayer(weights, config)
    return Layer(weights, config)


def _donor(config: AnyLayerConfig) -> int | None:
    return config.attention.donor if isinstance(config.attention, AttentionConfig) else None


@functools.cache
def _parameter_count(config: DecoderConfig) -> int:
    wanted = Inventory()
    Decoder(wanted, config)
    return sum(map(math.prod, wanted.shapes.values()))
