"""Qwen3.5's multi-token-prediction head, which is also the layout of heads trained from scratch.

It is one layer with a cache of its own. Row `t` joins the target's hidden state at `t` with token
`t + 1`, and predicts token `t + 2`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues, Packed
from specjax.checkpoints.files import Checkpoint, Tensor
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Accepted, Target
from specjax.core.tree import Path, Tree
from specjax.drafters.base import Layout, check_target, check_vocabulary
from specjax.drafters.head import DraftHead
from specjax.drafters.losses import Batch
from specjax.drafters.search import Search
from specjax.drafters.sidecars import Origin
from specjax.drafters.stepwise.base import OWN_SETTINGS, StepConfig, Stepwise
from specjax.drafters.stepwise.descent import Beam
from specjax.drafters.stepwise.trail import Trail
from specjax.layers.attention import Attention
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.block import read_gated_attention, read_layer, read_mlp
from specjax.layers.experts import ExpertsConfig
from specjax.layers.layer import Layer
from specjax.settings import Settings
from specjax.targets import DecoderConfig

MODEL_TYPE, ROOT = "qwen3_5_mtp", "mtp"
DECLARED = "mtp_num_hidden_layers"
_EXPERTS = f"{ROOT}.layers.0.mlp.experts"
_PARTS = ("gate", "up", "down")
_SEPARATE = f"{_EXPERTS}.0.down_proj.weight"  # stored only if each expert has its own tensors
_HEAD_FILE = "model_mtp.safetensors"  # where some quantisers leave the head


class MTP(Stepwise):
    kind, title = "mtp", "MTP"

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return config.get("model_type") == MODEL_TYPE

    @staticmethod
    def translate(
        config: Settings, target: DecoderConfig, origin: Origin | None, sliding: str | None
    ) -> Settings:
        """A target's own settings get the names that vLLM gives to its head alone."""
        if MTP.recognises(config):
            return config
        is_sparse = "num_experts" in config or "num_experts" in config.section("text_config")
        architecture = "Qwen3_5MoeMTP" if is_sparse else "Qwen3_5MTP"
        return config.with_values({"model_type": MODEL_TYPE, "architectures": [architecture]})

    @staticmethod
    def read_layout(checkpoint: Checkpoint, config: Settings, target: DecoderConfig) -> Layout:
        stored = checkpoint.tensors()
        if not MTP.recognises(checkpoint.config):  # The checkpoint is the target's.
            stored = _of_head(stored)
            if not stored and checkpoint.find(_HEAD_FILE):
                stored = _of_head(checkpoint.tensors(_HEAD_FILE))
        if _SEPARATE in stored:
            own = {**config.section(OWN_SETTINGS).values, "separate_experts": True}
            config = config.with_values({OWN_SETTINGS: own})
        return Layout(config.without("quantization_config"), stored)

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        fields, own = super().read_fields(config, target), config.section(OWN_SETTINGS)
        text = config.section("text_config") if "text_config" in config else config
        text.require(DECLARED, 1)
        text.require("mtp_use_dedicated_embeddings", False)
        check_target(text, hidden_size=target.hidden_size)
        check_vocabulary(text, target.vocab_size)
        has_experts = "num_experts" in text
        attention = read_gated_attention(text, has_experts=has_experts)
        window = own.integer("sliding_window") if "sliding_window" in own else None
        attention = dataclasses.replace(attention, window=window)
        mlp = target.layers[-1].mlp if has_experts else read_mlp(text)
        if has_experts:
            check_target(text, num_experts=mlp.count if isinstance(mlp, ExpertsConfig) else 0)
        return fields | {"layers": (read_layer(text, attention, mlp, norms_from_one=True),)}

    @classmethod
    def trainable(cls, tensors: dict[str, Any]) -> dict[str, Any]:
        """Stack separate experts into two tensors, since training is faster with few."""
        if _SEPARATE not in tensors:
            return tensors
        rest = {name: x for name, x in tensors.items() if not name.startswith(f"{_EXPERTS}.")}
        experts = range((len(tensors) - len(rest)) // len(_PARTS))
        gate, up, down = (
            np.stack([tensors[f"{_EXPERTS}.{expert}.{part}_proj.weight"] for expert in experts])
            for part in _PARTS
        )
        joined = np.concatenate([gate, up], axis=1)
        return rest | {f"{_EXPERTS}.gate_up_proj": joined, f"{_EXPERTS}.down_proj": down}

    @classmethod
    def stored(cls, config: Mapping[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
        if not config[OWN_SETTINGS].get("separate_experts"):
            return tensors
        rest = dict(tensors)
        joined, down = rest.pop(f"{_EXPERTS}.gate_up_proj"), rest.pop(f"{_EXPERTS}.down_proj")
        return rest | {
            f"{_EXPERTS}.{expert}.{part}_proj.weight": np.ascontiguousarray(matrix)
            for part, stack in zip(_PARTS, (*np.split(joined, 2, 1), down), strict=True)
            for expert, matrix in enumerate(stack)
        }

    @classmethod
    def weights_per_pass(cls, config: Any, parameters: int, columns: int) -> float:
        mlp, hidden = config.layers[0].mlp, config.hidden_size
        idle = mlp.idle_parameter_count(hidden) if isinstance(mlp, ExpertsConfig) else 0
        return parameters - idle + columns * hidden

    def __init__(
        self, weights: Weights, config: StepConfig, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        weights, layer, hidden = weights.at(ROOT), config.layers[0], config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            RMSNorm(weights.at(name), hidden, layer.eps, from_one=True)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.fc = Linear(weights, {"fc": hidden}, 2 * hidden)
        self.layer: Layer[Attention, Any] = Layer(weights.at("layers.0"), layer)

    def _init_context(self, batch: int, capacity: int) -> KeyValues:
        return self.layer.self_attn.init_cache(batch, capacity)

    def _extend(self, context: KeyValues, target: Target, accepted: Accepted) -> KeyValues:
        _, successors, features, start, size = accepted
        steps = Tree.chain(successors).parents + 1
        new = self._rows(target, successors, features.hidden, start[:, None] + steps, size)
        return self.layer.self_attn.commit(context, new, start, Path(steps, size))

    def _recall(self, target: Target, batch: Batch) -> KeyValues:
        successors = jnp.roll(batch.tokens, -1, axis=1)
        return self._rows(target, successors, batch.features.hidden, batch.steps, batch.length)

    def _init_trail(self, batch: int, beam: int, steps: int) -> Trail:
        return Trail.empty(self._init_context(batch, 1), beam, steps)

    def _pass(
        self,
        target: Target,
        memory: KeyValues | Packed,
        length: Int[Array, " batch"],
        trail: Trail,
        beam: Beam,
        hidden: Float[Array, "batch beam hidden"],
    ) -> tuple[Float[Array, "batch beam hidden"], Float[Array, "batch beam hidden"], Trail]:
        visibility, positions = trail.view(beam, length)
        x = self._join(target, beam.tokens, hidden, beam.size)
        rotation = self.config.layers[0].attention.rope(positions)
        x, kept = self.layer(x, memory, visibility, rotation, trail.rows)
        return x, self.norm(x), trail.after(kept, visibility)

    def _join(
        self,
        target: Target,
        tokens: Int[Array, "batch nodes"],
        hidden: Float[Array, "batch nodes hidden"],
        size: Int[Array, " batch"],
    ) -> Float[Array, "batch nodes hidden"]:
        parts = self.pre_fc_norm_embedding(target.embed(tokens)), self.pre_fc_norm_hidden(hidden)
        return self.fc(jnp.concatenate(parts, axis=-1), size)

    def _rows(
        self,
        target: Target,
        successors: Int[Array, "batch nodes"],
        hidden: Float[Array, "batch nodes hidden"],
        positions: Int[Array, "batch nodes"],
        size: Int[Array, " batch"],
    ) -> KeyValues:
        """The keys and values of committed tokens. `hidden` is before the target's final norm."""
        attention, norm = self.layer.self_attn, self.layer.input_layernorm.operand
        x = self._join(target, successors, self.target_norm(hidden), size)
        return attention.keys_and_values(x, norm, size, attention.config.rope(positions))


def declares_head(target: Checkpoint) -> bool:
    config = target.config
    return bool(config.get(DECLARED) or config.section("text_config").get(DECLARED))


def _of_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name.startswith(f"{ROOT}.")}
