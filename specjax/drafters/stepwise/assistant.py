"""Gemma 4's assistant: a small Gemma whose layers attend to the target's keys and values.

It keeps no cache. Every pass of a round stands at the anchor's position and sees no draft, so all
that tells two nodes apart is their token and their parent's hidden state.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Matrix, Norm, Packed, Visibility, linear, rms_norm
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Cache, Target
from specjax.drafters.base import HEAD, Layout, check_target
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch, Criterion, Labels, Objective, Terms
from specjax.drafters.search import Search
from specjax.drafters.stepwise.base import StepConfig, Stepwise
from specjax.drafters.stepwise.clustered import ORDERING, ClusteredHead, Clusters, check_ordering
from specjax.drafters.stepwise.descent import Beam
from specjax.layers import gemma
from specjax.layers.attention import Borrowed
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.sandwich import SandwichConfig, SandwichLayer
from specjax.layers.spread import table
from specjax.settings import Settings
from specjax.targets import DecoderConfig

MODEL_TYPE = "gemma4_assistant"
_TABLE = "model.embed_tokens"  # It serves only as the head.

Memory = dict[int, KeyValues | Packed]
"""The target's keys and values, for each layer that the assistant reads."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AssistantConfig(StepConfig):
    clusters: Clusters | None

    @property
    def donors(self) -> list[int]:
        return sorted({layer.attention.donor for layer in self.layers})


class Assistant(Stepwise):
    kind, title = "assistant", "Gemma 4 assistant"
    config_type = AssistantConfig
    foreign_settings = (*Stepwise.foreign_settings, "draft_vocabulary")
    # Fine-tuning sees few of its tokens, and would spoil the table's rows for the others.
    fixed_tensors = (ORDERING, f"{_TABLE}.weight")
    index_tensors = (ORDERING,)
    reads_cache = True

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return config.get("model_type") == MODEL_TYPE

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        lenders = [layer for layer in target.layers if isinstance(layer, SandwichConfig)]
        if not lenders:
            raise config.error(
                "an assistant reads a Gemma 4's cache, and the target is no Gemma 4."
            )
        fields, text = super().read_fields(config, target), config.section("text_config")
        config = config.with_defaults({"backbone_hidden_size": 1536})
        check_target(config, backbone_hidden_size=target.hidden_size)
        check_target(text.with_defaults(gemma.DEFAULTS), vocab_size=target.vocab_size)
        config.require("tie_word_embeddings", True)
        layers = _read_layers(text, lenders)
        # Training computes the donors' keys and values again, from the streams that enter them.
        taps = sorted({layer.attention.donor - 1 for layer in layers if layer.attention.donor})
        clusters = _read_clusters(config, target.vocab_size)
        own = {"layers": layers, "clusters": clusters, "taps": tuple(taps) or fields["taps"]}
        return fields | own

    @staticmethod
    def read_layout(checkpoint: Checkpoint, config: Settings, target: DecoderConfig) -> Layout:
        stored = checkpoint.tensors()
        if ORDERING in stored and stored[ORDERING].dtype in ("I32", "I64"):
            check_ordering(stored[ORDERING].read())
        table, head = stored.get(f"{_TABLE}.weight"), stored.get(HEAD)
        if table and head and table.equals(head):
            del stored[HEAD]
        return Layout(config.without("quantization_config"), stored)

    @classmethod
    def weights_per_pass(cls, config: Any, parameters: int, columns: int) -> float:
        share = config.clusters.active / config.clusters.count if config.clusters else 1
        return parameters - (1 - share) * config.vocab_size * config.hidden_size

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        self.precision = weights.precision
        hidden, outer, vocabulary = config.hidden_size, config.target_size, config.vocab_size
        self.output: Any = (
            ClusteredHead(weights, f"{_TABLE}.weight", (vocabulary, hidden), config.clusters)
            if config.clusters
            else table(weights, _TABLE, vocabulary, hidden)
        )
        self.pre_projection = Linear(weights, {"pre_projection": hidden}, 2 * outer)
        self.layers = nnx.List(
            SandwichLayer(weights.at(f"model.layers.{index}"), layer)
            for index, layer in enumerate(config.layers)
        )
        self.norm = RMSNorm(weights.at("model.norm"), hidden, config.layers[0].eps)
        self.post_projection = Linear(weights, {"post_projection": outer}, hidden)

    def _memory(self, context: None, cache: Cache) -> Memory:
        return {donor: cache.layers[donor] for donor in self.config.donors}

    def _recall(self, target: Any, batch: Batch) -> Memory:
        taps = self.config.taps
        streams = dict(zip(taps, jnp.split(batch.features.taps, len(taps), axis=-1), strict=True))
        positions = batch.steps

        def rows(donor: int) -> KeyValues:
            layer = target.layers[donor]
            x = streams[donor - 1] if donor else target.embed(batch.tokens)
            norm, rotation = layer.input_layernorm.operand, layer.self_attn.config.rope(positions)
            found = layer.self_attn.keys_and_values(x, norm, batch.length, rotation)
            return KeyValues(*(part.astype(self.precision.dtype) for part in found))

        return {donor: rows(donor) for donor in self.config.donors}

    def _pass(
        self,
        target: Target,
        memory: Memory,
        length: Int[Array, " batch"],
        trail: None,
        beam: Beam,
        hidden: Float[Array, "batch beam hidden"],
    ) -> tuple[Float[Array, "batch beam own"], Float[Array, "batch beam hidden"], None]:
        batch, width = beam.tokens.shape
        depths = jnp.zeros_like(beam.tokens)
        visibility = Visibility(jnp.zeros((batch, width, width), bool), depths, beam.size, length)
        rotation = functools.cache(lambda rope: rope(length[:, None] + depths))
        x = self.pre_projection(jnp.concatenate([target.embed(beam.tokens), hidden], -1), beam.size)
        for layer, config in zip(self.layers, self.config.layers, strict=True):
            cache = memory[config.attention.donor]
            _, heads, _, head_size = cache.keys.shape
            unseen = jnp.zeros((batch, heads, width, head_size), cache.keys.dtype)
            lent = Borrowed(cache, KeyValues(unseen, unseen))
            x, _ = layer(x, lent, visibility, rotation(config.attention.rope))
        return x, self.post_projection(x, beam.size, norm=self.norm.operand), None

    def _score(
        self, target: Target, x: Float[Array, "batch beam own"], size: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch beam scored"], Int[Array, "batch beam scored"] | None]:
        """Its logits have no soft cap, whatever the target's have."""
        if isinstance(self.output, ClusteredHead):
            return self.output(self.norm(x), size)
        return self.output(x, size, norm=self.norm.operand), None

    def _criterion(self, head: DraftHead) -> Criterion:
        output, eps, dtype = self.output, self.norm.eps, jnp.dtype(self.precision.dtype)

        def project(name: str, shared: Mapping[str, Array], x: Array) -> Array:
            table = shared[name]
            matrix = Matrix(table.astype(dtype), (len(table),), table.shape[1], dtype, "xla")
            normed = rms_norm(x, Norm(shared["norm"], eps)).reshape(1, -1, x.shape[-1])
            return linear(normed, matrix).reshape(*x.shape[:-1], -1)

        logits = functools.partial(project, "table")
        if not isinstance(output, ClusteredHead):
            table = output.weight.get_value().data
            return Criterion({"table": table.astype(jnp.float32)}, logits=logits)

        def terms(shared: Any, rows: Any, scores: Array, labels: Labels, goal: Objective) -> Terms:
            return output.terms(project("centroids", shared, rows["hidden"]), scores, labels, goal)

        tables = {name: table.astype(jnp.float32) for name, table in output.tables().items()}
        return Criterion(tables, terms=terms, logits=logits)


def _read_layers(text: Settings, lenders: list[SandwichConfig]) -> tuple[SandwichConfig, ...]:
    text = text.with_defaults({"hidden_size_per_layer_input": 0})
    text.require("hidden_size_per_layer_input", 0)
    text.require("enable_moe_block", False)
    text.require("use_double_wide_mlp", False)
    layers, donors = gemma.read_layers(text), gemma.donors(lenders)
    text.require("num_kv_shared_layers", 0, len(layers))

    def borrowing(layer: SandwichConfig) -> SandwichConfig:
        if (window := layer.attention.window) not in donors:
            raise text.error(
                f"this assistant is for another target: its sliding_window is {window}, which no "
                "layer of the target has. Use the assistant of this target, or lookup."
            )
        layer = gemma.borrow(text, layer, lenders, donors[window])
        # Its own position has no key, so a whole window of keys reaches one position further.
        attention = dataclasses.replace(layer.attention, window=window and window + 1)
        return dataclasses.replace(layer, attention=attention)

    return tuple(map(borrowing, layers))


def _read_clusters(config: Settings, vocab_size: int) -> Clusters | None:
    if not config.flag("use_ordered_embeddings", False):
        return None
    count = config.integer("num_centroids", 2048)
    active = config.integer("centroid_intermediate_top_k", 32)
    if vocab_size % count or active > count:
        raise config.error(
            f"{vocab_size} tokens cannot form {count} equal clusters, of which {active} are "
            "scored. Check num_centroids and centroid_intermediate_top_k."
        )
    return Clusters(count, active)
