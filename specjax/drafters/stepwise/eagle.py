"""EAGLE-3 (arXiv 2503.01840), and the norms that EAGLE-3.1 adds to it.

It is one layer with a cache of its own. A projection fuses the target's tapped states into one, and
in later passes the layer's own output takes that place. Attention reads this state and the next
token's embedding side by side, and only the state enters the residual stream.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pallas_kernels import KeyValues
from specjax.checkpoints.weights import Weights
from specjax.core.interfaces import Accepted, Target
from specjax.core.tree import Path, Tree
from specjax.drafters.head import DraftHead
from specjax.drafters.search import Search
from specjax.drafters.stepwise.base import StepState, Stepwise
from specjax.drafters.stepwise.descent import Beam
from specjax.drafters.stepwise.eagle_layouts import (
    LAYER,
    EagleConfig,
    is_eagle,
    read_eagle_fields,
    read_eagle_layout,
)
from specjax.drafters.stepwise.trail import Trail
from specjax.drafters.stepwise.wide import WideAttention
from specjax.errors import SpecjaxError
from specjax.layers.basic import Linear, RMSNorm
from specjax.layers.layer import build_mlp
from specjax.layers.spread import spread, table
from specjax.settings import Settings
from specjax.targets import DecoderConfig


class Eagle3(Stepwise):
    """Its state's `hidden` is the fused state of the last committed token."""

    kind, title = "eagle3", "EAGLE-3"
    config_type = EagleConfig

    read_layout = staticmethod(read_eagle_layout)

    @classmethod
    def recognises(cls, config: Settings) -> bool:
        return is_eagle(config)

    @classmethod
    def read_fields(cls, config: Settings, target: DecoderConfig) -> dict[str, Any]:
        return super().read_fields(config, target) | read_eagle_fields(config, target)

    @classmethod
    def configure(cls, config: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        raise SpecjaxError(
            "init is an EAGLE-3 drafter, which specjax runs and does not train. "
            "Start from another drafter, or from none."
        )

    @classmethod
    def weights_per_pass(cls, config: Any, parameters: int, columns: int) -> float:
        """The taps are fused once a round, however many passes it takes."""
        return parameters + (columns - len(config.taps) * config.target_size) * config.hidden_size

    def __init__(
        self, weights: Weights, config: Any, search: Search, head: DraftHead | None = None
    ) -> None:
        super().__init__(weights, config, search, head)
        layer, hidden, inner = config.layers[0], config.hidden_size, weights.at(LAYER)
        taps, eps = len(config.taps), layer.eps
        tapped = taps * config.target_size
        self.embed_tokens = (
            table(weights, "embed_tokens", config.vocab_size, hidden)
            if config.own_embedding
            else None
        )
        self.input_norm = (
            RMSNorm(weights.at("input_norm"), tapped, eps) if config.norm_before_fc else None
        )
        self.fc_norm = nnx.List(
            RMSNorm(weights.at(f"fc_norm.{index}"), config.target_size, eps)
            for index in range(taps if config.fc_norm else 0)
        )
        self.fc = Linear(weights, {"fc": hidden}, tapped)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            RMSNorm(inner.at(name), hidden, eps)
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self.self_attn = spread(
            lambda own, part: WideAttention(own, part, hidden, eps),
            inner.at("self_attn"),
            layer.attention,
        )
        self.mlp = build_mlp(inner.at("mlp"), hidden, layer.mlp)
        self.norm = RMSNorm(weights.at("norm"), hidden, eps)

    def init_state(self, batch: int, capacity: int) -> StepState:
        hidden = jnp.zeros((batch, self.config.hidden_size), jnp.float32)
        return StepState(self._init_context(batch, capacity), hidden)

    def observe(self, state: StepState, target: Target, accepted: Accepted) -> StepState:
        fused = self._fuse(accepted.features.taps, accepted.length)
        features = accepted.features._replace(hidden=fused)
        return super().observe(state, target, accepted._replace(features=features))

    def _init_context(self, batch: int, capacity: int) -> KeyValues:
        return self.self_attn.init_cache(batch, capacity)

    def _extend(self, context: KeyValues, target: Target, accepted: Accepted) -> KeyValues:
        _, successors, features, start, size = accepted
        x, _ = self._join(target, successors, features.hidden)
        steps = Tree.chain(successors).parents + 1
        rotation = self.self_attn.config.rope(start[:, None] + steps)
        new = self.self_attn.keys_and_values(x, None, size, rotation)
        return self.self_attn.commit(context, new, start, Path(steps, size))

    def _first_hidden(
        self, hidden: Float[Array, "batch 1 hidden"]
    ) -> Float[Array, "batch 1 hidden"]:
        return hidden

    def _init_trail(self, batch: int, beam: int, steps: int) -> Trail:
        return Trail.empty(self._init_context(batch, 1), beam, steps)

    def _pass(
        self,
        target: Target,
        memory: KeyValues,
        length: Int[Array, " batch"],
        trail: Trail,
        beam: Beam,
        hidden: Float[Array, "batch beam hidden"],
    ) -> tuple[Float[Array, "batch beam hidden"], Float[Array, "batch beam hidden"], Trail]:
        visibility, positions = trail.view(beam, length)
        x, residual = self._join(target, beam.tokens, hidden)
        rotation = self.self_attn.config.rope(positions)
        x, kept = self.self_attn.branch(x, None, memory, visibility, rotation, trail.rows, residual)
        x = self.mlp(x, self.post_attention_layernorm.operand, beam.size)
        return x, self.norm(x) if self.config.norm_output else x, trail.after(kept, visibility)

    def _score(
        self, target: Target, x: Float[Array, "batch beam own"], size: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch beam scored"], None]:
        """Its logits have no soft cap, whatever the target's have."""
        head = target.logits if self.head is None else self.head
        return head(x, size=size, norm=self.norm.operand, capped=False), None

    def _fuse(
        self, taps: Float[Array, "batch nodes tapped"], size: Int[Array, " batch"]
    ) -> Float[Array, "batch nodes hidden"]:
        if self.config.fc_norm:
            parts = zip(self.fc_norm, jnp.split(taps, len(self.taps), axis=-1), strict=True)
            taps = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(taps, size, norm=self.input_norm and self.input_norm.operand)

    def _join(
        self,
        target: Target,
        tokens: Int[Array, "batch nodes"],
        hidden: Float[Array, "batch nodes hidden"],
    ) -> tuple[Float[Array, "batch nodes joined"], Float[Array, "batch nodes hidden"]]:
        """Attention's input, and the residual stream that its output is added to."""
        own, normed = self.embed_tokens, self.hidden_norm(hidden)
        embedded = target.embed(tokens, scaled=False) if own is None else own.rows(tokens)
        joined = jnp.concatenate([self.input_layernorm(embedded), normed], axis=-1)
        return joined, normed if self.config.norm_before_residual else hidden
